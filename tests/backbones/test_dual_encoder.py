import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_run, find_checkpoint, read_curve
from PIL import Image
from pretrained_models import embed_with_transformers

import clipmini
from clipmini import devices
from clipmini.backbones.dual_encoder import DualEncoderImageBackbone
from clipmini.backbones.prompts import generate_regularization_prompts
from clipmini.checkpoint.checkpoint import Checkpoint
from clipmini.errors import ClipminiError
from clipmini.evaluation.baseline import compute_paired_standard_error
from clipmini.evaluation.retrieval import Retrieval
from clipmini.inference import image_gallery

TEXTS = ["A Red CIRCLE", "blue", "", "green square top-left " * 9]


@pytest.fixture
def finetune(image_directory, encoders):
    options = ["--trainer.max_steps=12", "--data.batch_size=16", "--model.lr=0.003", "--data.image_size=32"]
    options += [
        "--pictures=false",
        "--trainer.accelerator=cpu",
        "--trainer.precision=32-true",
        "--trainer.log_every_n_steps=1",
    ]
    return [
        "fit",
        "--config=finetune_text",
        f"--data.source={image_directory}",
        f"--model.pretrained={encoders['siglip']}",
        *options,
    ]


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_embeddings_match_transformers(encoders, family, monkeypatch):
    noise = np.random.default_rng(0)
    images = [
        Image.fromarray(noise.integers(256, size=(h, w, 3), dtype=np.uint8))
        for h, w in ((40, 95), (91, 33), (300, 700))
    ]
    expected_images, expected_texts = embed_with_transformers(encoders[family], images, TEXTS)
    monkeypatch.setattr(devices, "has_fast_bfloat16", lambda _: True)
    model = clipmini.load(pretrained=encoders[family], device="cpu")
    torch.testing.assert_close(model.encode_images(images), expected_images, atol=1e-4, rtol=0)
    torch.testing.assert_close(model.encode_texts(TEXTS), expected_texts, atol=1e-4, rtol=0)
    fast = clipmini.load(pretrained=encoders[family], device="cpu", precision="fast").encode_texts(TEXTS)
    assert 0 < (fast - expected_texts).abs().max() < 0.05


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_pretrained_model_works_in_every_command(run_cli, encoders, image_directory, gallery, family):
    zero_shot, source = f"--model.pretrained={encoders[family]}", f"--data.source={image_directory}"
    model = clipmini.load(pretrained=encoders[family])
    actual = run_cli("search", zero_shot, "--images", gallery, "--text=red circle", "--json")
    assert "zero-shot" in actual.err
    [best, *_] = json.loads(actual.out)
    score = model.encode_images([best["image"]]) @ model.encode_texts(["red circle"]).T
    assert best["score"] == pytest.approx(score.item(), abs=0.03)
    assert "on 9 images" in run_cli("classify", zero_shot, "--images", gallery).out
    assert "val/rsum" in run_cli("validate", zero_shot, source).out
    assert "test/rsum" in run_cli("test", "--config=flickr8k", zero_shot, source).out
    run_cli("predict", zero_shot, source, "--trainer.precision=32-true")
    written = np.load("embeddings.npz")
    images = model.encode_images([image_directory / name for name in written["image_ids"]])
    np.testing.assert_allclose(images, written["image_embeddings"], atol=1e-4)


def test_base_model_is_best_checkpoint_if_training_harms(run_cli, finetune, encoders, image_directory, monkeypatch):
    zero_shot_output = run_cli(
        "validate",
        f"--model.pretrained={encoders['siglip']}",
        f"--data.source={image_directory}",
        "--trainer.precision=32-true",
    ).out
    scores, penalties = Retrieval.compute_metrics, iter([0, 9, 9, 9, 9])
    with monkeypatch.context() as patch:
        patch.setattr(
            Retrieval,
            "compute_metrics",
            lambda *args: scores(*args) | {"rsum": scores(*args)["rsum"] - next(penalties)},
        )
        output = run_cli(*finetune).out
    step, loss = read_curve(find_checkpoint("."), "val/loss")[0]
    assert (step, f"val/loss {loss:.4f}" in zero_shot_output) == (0, True)
    assert "(step 0 of 12)" in output
    assert "Did training help? No" in output
    best, zero_shot = clipmini.load("best"), clipmini.load(pretrained=encoders["siglip"])
    assert torch.equal(best.encode_texts(TEXTS), zero_shot.encode_texts(TEXTS))


def test_fine_tuning_resumes_exactly_and_stores_only_trained_weights(run_cli, run_interrupted, finetune):
    run_cli(*finetune, "--trainer.default_root_dir=straight")
    run_interrupted(5, *finetune)
    run_cli("fit", "--ckpt_path=last", "--trainer.accelerator=cpu")
    assert_same_run(".", "straight")
    stored = Checkpoint.read(find_checkpoint("."))
    assert {name.partition(".backbone.head.")[0] for name in stored.weights} == {"logit_scale", "text_tower"}
    assert stored.weights["logit_scale"].item() == pytest.approx(3)


def test_fine_tuning_learns_new_labels_and_reports_improvement(run_cli, finetune):
    noise = np.random.default_rng(0)
    for index in range(200):
        name, color = [("florp", (200, 0, 0)), ("zindle", (0, 200, 0)), ("mervo", (0, 0, 200)), ("tak", 0)][index % 4]
        Path("classes", name).mkdir(parents=True, exist_ok=True)
        Image.fromarray((noise.integers(50, size=(32, 32, 3)) + color).astype(np.uint8)).save(
            f"classes/{name}/{index}.png"
        )
    output = run_cli(
        *finetune, "--data.source=classes", "--data.caption_template={}", "--trainer.max_steps=80", "--model.pull=0"
    ).out
    [sentence] = re.findall(r"Did training help\? Yes: on \d+ test images.* to 100.0%\.", output)
    run_cli("report", "--ckpt_path=best", "--output=out")
    assert json.loads(Path("out/metrics.json").read_text())["runs"][0]["verdict"]["answer"] == "yes"
    assert sentence[:30] in Path("out/report.html").read_text()


def test_distillation_limits_embedding_change(run_cli, finetune, encoders):
    zero_shot, distances = (
        clipmini.load(pretrained=encoders["siglip"]).encode_texts(generate_regularization_prompts()),
        [],
    )
    for pull in (0, 100):
        run_cli(*finetune, f"--model.pull={pull}")
        distances.append(
            1
            - F.cosine_similarity(
                clipmini.load("last").encode_texts(generate_regularization_prompts()), zero_shot
            ).mean()
        )
    assert distances[1] < distances[0] / 4


def test_fine_tuned_model_shares_base_image_cache(run_cli, finetune, encoders, gallery, monkeypatch):
    before = image_gallery(clipmini.load(pretrained=encoders["siglip"]), gallery)
    run_cli(*finetune)
    monkeypatch.setattr(DualEncoderImageBackbone, "forward_frozen", None)
    assert torch.equal(image_gallery(clipmini.load("last"), gallery).embeddings, before.embeddings)


def test_base_model_is_identified_by_hash(run_cli, finetune, encoders):
    run_cli(*finetune, f"--model.pretrained={shutil.copytree(encoders['siglip'], 'base')}")
    before = clipmini.load("last").encode_texts(TEXTS)
    Path("base").rename("moved")
    assert torch.equal(clipmini.load("last", pretrained="moved").encode_texts(TEXTS), before)
    run_cli("fit", "--init_from=last", "--model.pretrained=moved", "--trainer.max_steps=1")
    with pytest.raises(ClipminiError, match="not the one"):
        clipmini.load("last", pretrained=encoders["clip"])


def test_invalid_options_are_named(run_failing, encoders, image_directory):
    source = f"--data.source={image_directory}"
    assert "--data.source" in run_failing("fit", "--config=finetune_text")
    assert "--config finetune" in run_failing(
        "fit", "--config=custom", source, f"--model.pretrained={encoders['clip']}"
    )
    assert "tokenizer" in run_failing("test", source, f"--model.pretrained={encoders['image']}")
    assert "--model.pretrained" in run_failing("search", "--images=.", "--text=red")


def test_small_dataset_warning_gives_finetune_command(run_cli, tiny, image_directory, shapes_run):
    assert (
        f"clipmini fit --config finetune --data.source {image_directory}\n"
        in run_cli(*tiny, "--trainer.max_steps=1").err
    )
    assert "finetune" not in shapes_run[1].stderr


def test_paired_standard_error_matches_simulation():
    torch.manual_seed(0)
    caption_to_image_index, changes, errors = torch.arange(100).repeat_interleave(3), [], []
    for _ in range(150):
        images = F.normalize(torch.randn(100, 16))
        texts = F.normalize(images[caption_to_image_index] + 0.4 * torch.randn(300, 16))
        pair = [
            Retrieval(images, x, caption_to_image_index, torch.arange(100), torch.arange(300))
            for x in (texts, F.normalize(texts + 0.1 * images[caption_to_image_index]))
        ]
        changes.append(pair[1].compute_recall_sum() - pair[0].compute_recall_sum())
        errors.append(compute_paired_standard_error(*pair))
    assert np.mean(errors) == pytest.approx(np.std(changes), rel=0.25)


@pytest.mark.parametrize("is_learned", ["false", "true"])
def test_pretrained_scale_above_100_is_not_clamped(run_cli, finetune, encoders, is_learned):
    run_cli(*finetune, f"--model.pretrained={encoders['siglip2']}", f"--model.learn_temperature={is_learned}")
    run_cli("export", "--ckpt_path=last", "--output=out", "--format=transformers")
    scale = clipmini.load(pretrained="out").clip.scale.item()
    assert scale == pytest.approx(112.67, abs=5 if is_learned == "true" else 0.01)
