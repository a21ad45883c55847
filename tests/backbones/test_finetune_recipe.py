"""The `finetune` recipe: the probe, negatives beyond the batch, and augmentations that validation enables."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_run, find_checkpoint, read_curve, write_class_directories
from PIL import Image
from safetensors.torch import load_file, save_file

import clipmini
from clipmini.checkpoint.checkpoint import Checkpoint
from clipmini.data.augmentation import RANDOM_VALUES_PER_IMAGE, Augmentation
from clipmini.data.batches import Step
from clipmini.data.datamodule import ClipData
from clipmini.evaluation.classification import Classification
from clipmini.training import probe
from clipmini.training.callbacks import probe as probe_callback

COLORS = {"red": (200, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 200)}


@pytest.fixture
def finetune(encoders):
    """Arguments that train on three colors with noise, which no orientation changes."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 8), ("val", 10), ("test", 4)):
        for name, color in COLORS.items():
            Path("classes", split, name).mkdir(parents=True)
            for index in range(count):
                pixels = (rng.integers(-30, 30, (8, 8, 3)) + color).astype(np.uint8)
                Image.fromarray(pixels).resize((32, 32)).save(f"classes/{split}/{name}/{index}.png")
    options = ["--trainer.max_steps=4", "--data.image_size=32", "--pictures=false", "--model.lr=0.003"]
    options += ["--trainer.accelerator=cpu", "--trainer.precision=32-true", "--trainer.log_every_n_steps=1"]
    options += ["--data.source=classes", f"--model.pretrained={encoders['siglip']}", "--data.caption_template={}"]
    return ["fit", "--config=finetune", *options, "--model.probe_steps=60", "--model.pull=0"]


@pytest.fixture
def never_solved(monkeypatch):
    monkeypatch.setattr(probe_callback, "MIN_CONCLUSIVE_IMAGES", 1000)


def test_perfect_probe_skips_adapters_until_resumed(run_cli, finetune, encoders, gallery):
    output = run_cli(*finetune).out
    assert "the image tower is unchanged" in output
    assert "to 100.0%" in output
    paths = sorted(Path(gallery).rglob("*.png"))
    expected = clipmini.load(pretrained=encoders["siglip"]).encode_images(paths)
    assert torch.equal(clipmini.load("best").encode_images(paths), expected)
    assert "Fitting the text head" not in run_cli("fit", "--ckpt_path=last", "--trainer.accelerator=cpu").err
    assert Checkpoint.read(find_checkpoint(".")).step == 4
    assert not torch.allclose(clipmini.load("last").encode_images(paths), expected)


def test_symmetries_are_enabled_and_resume_is_exact(run_cli, run_interrupted, finetune, never_solved):
    assert "will flip and rotate" in run_cli(*finetune, "--trainer.default_root_dir=straight").err
    run_interrupted(2, *finetune)
    run_cli("fit", "--ckpt_path=last", "--trainer.accelerator=cpu")
    assert_same_run(".", "straight")
    run_cli(*finetune, "--trainer.default_root_dir=off", "--data.augment.flip=false", "--data.augment.rotate=false")
    assert read_curve(find_checkpoint("off"), "train/loss") != read_curve(find_checkpoint("."), "train/loss")


def test_noisy_distillation_resumes_exactly(run_cli, run_interrupted, finetune, never_solved):
    run_cli(*finetune, "--model.pull=1", "--trainer.default_root_dir=straight")
    run_interrupted(2, *finetune, "--model.pull=1")
    run_cli("fit", "--ckpt_path=last", "--trainer.accelerator=cpu")
    assert_same_run(".", "straight")


def test_class_labels_barely_change_other_texts(run_cli, finetune, encoders):
    texts = ["a small circle at the top", "a large square on the left", "a triangle in the center", "two shapes"]
    base_embeddings, distances = clipmini.load(pretrained=encoders["siglip"]).encode_texts(texts), []
    for weight in (0, 1):
        run_cli(*finetune, f"--model.pull={weight}")
        distances.append(1 - (clipmini.load("last").encode_texts(texts) * base_embeddings).sum(1).mean())
    assert distances[1] < distances[0] / 200  # captioned data's loss gives 1/60


def test_flip_is_not_enabled_if_it_changes_classes(run_cli, finetune, never_solved, monkeypatch):
    monkeypatch.setitem(probe.SYMMETRIES, "flip", lambda images: images.flip(3))  # swaps red and blue
    run_cli(*finetune)
    assert Checkpoint.read(find_checkpoint(".")).data_state["symmetries"] == ["rotate"]


def test_one_orientation_dependent_class_among_many_disables_symmetry():
    targets = torch.eye(50, dtype=torch.bool).repeat(2, 1)
    similarities = targets.float()
    original = Classification([], similarities, targets)
    one_image, one_class = similarities.clone(), similarities.clone()
    one_image[0], one_class[::50] = similarities[1], similarities[1]
    assert probe.preserves_classes(original, replace(original, similarities=one_image))
    assert not probe.preserves_classes(original, replace(original, similarities=one_class))
    assert not probe.preserves_classes(original, replace(original, similarities=0.9 * similarities))


def test_harmful_probe_is_discarded(run_cli, finetune, image_directory, encoders, monkeypatch):
    scores = iter([(1.0, 0)] + [(0.5, 0)] * 10)
    monkeypatch.setattr(probe, "score_validation", lambda *_: next(scores))
    run_cli(*finetune)
    expected = clipmini.load(pretrained=encoders["siglip"]).encode_texts(["red"])
    assert torch.equal(clipmini.load("last").encode_texts(["red"]), expected)


def test_cached_embeddings_follow_the_adapters(run_cli, finetune, never_solved):
    run_cli(*finetune, "--data.batch_size=12", "--validations=2")
    assert len({loss for _, loss in read_curve(find_checkpoint("."), "val/loss")}) == 3
    model = clipmini.load("last")
    paths = sorted(Path("classes/val").rglob("*.png"))
    torch.testing.assert_close(model.encode_pixels(model.decode_images(paths)), model.encode_images(paths))


def test_transformers_export_keeps_siglip_threshold_under_class_temperature(run_cli, finetune, encoders):
    base = shutil.copytree(encoders["siglip"], Path("base"))
    weights = load_file(base / "model.safetensors") | {"logit_bias": torch.tensor([-3.0])}
    save_file({name: tensor.clone() for name, tensor in weights.items()}, base / "model.safetensors")
    run_cli(*finetune, f"--model.pretrained={base}")
    run_cli("export", "--ckpt_path=best", "--format=transformers", "--output=merged")
    exported = load_file("merged/model.safetensors")
    assert exported["logit_scale"].exp().item() == pytest.approx(1 / 0.03)
    expected, actual = (state["logit_bias"] / state["logit_scale"].exp() for state in (weights, exported))
    torch.testing.assert_close(actual, expected)


def test_ddp_matches_single_process(run_cli, finetune, image_directory):
    args = [*finetune, f"--data.source={image_directory}", "--data.caption_template=null", "--model.probe_steps=5"]
    run_cli(*args, "--trainer.default_root_dir=one")
    ddp = ["--trainer.devices=2", "--trainer.strategy=ddp", "--model.micro_batch_size=3"]
    subprocess.run([sys.executable, "-m", "clipmini", *args, *ddp], check=True, timeout=200)
    expected, actual = ([loss for _, loss in read_curve(find_checkpoint(root), "train/loss")] for root in ("one", "."))
    assert actual == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("text_batch_size", "expected_count"), [(4, 4), (100, 6)])
def test_text_batch_has_distinct_captions_and_negatives(text_batch_size, expected_count):
    data = ClipData(
        str(write_class_directories("many", list("abcdef"), 60)), batch_size=2, text_batch_size=text_batch_size
    )
    batch = data.build_train_batches()[Step(0, 1)]
    assert len(set(batch.texts)) == len(batch.texts) == expected_count
    expected = [data.splits.train.records[index].captions for index in batch.image_ids]
    assert [list(batch.texts[row.numpy()]) for row in batch.positive_mask[0]] == list(map(list, expected))


def test_automatic_augmentation_leaves_captioned_images_unchanged(finetune, image_directory):
    automatic = Augmentation(flip="auto", min_crop="auto", rotate="auto")
    assert ClipData(str(image_directory), augment=automatic).build_train_batches().augment == Augmentation()
    assert ClipData("classes", augment=automatic).build_train_batches().augment == Augmentation(min_crop=0.6)


def test_flip_and_rotate_give_all_eight_orientations():
    pixels = torch.arange(12, dtype=torch.uint8).view(1, 2, 2, 3).repeat(200, 1, 1, 1)
    random_values = np.random.default_rng(0).random((200, RANDOM_VALUES_PER_IMAGE))
    for setting, expected_count in ((True, 8), ("auto", 1)):
        augmented = (
            Augmentation(flip=setting, rotate=setting)
            .sample_transforms(random_values, 0, 0, pixels.shape[1])
            .apply(pixels)
        )
        assert len(augmented.unique(dim=0)) == expected_count
