import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import assert_same_checkpoint, find_checkpoint, get_recipe_args
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.model_summary import ModelSummary
from safetensors.torch import load_file

import clipmini
from clipmini.backbones.auto import AutoImageBackbone, AutoTextBackbone
from clipmini.backbones.base_model import BaseModel
from clipmini.checkpoint.checkpoint import Checkpoint
from clipmini.data.readers.shapes import draw_shape
from clipmini.errors import ClipminiError
from clipmini.inference import image_gallery

SMALL = ["--data.image_size=56", "--data.batch_size=8", "--trainer.max_steps=8", "--trainer.accelerator=cpu"]
SMALL += ["--model.image.width=12", "--model.text.width=12", "--pictures=false"]


@pytest.fixture
def frozen_args(image_directory, encoders):
    copies = {
        modality: shutil.copytree(encoders[modality], Path(modality).absolute()) for modality in ("image", "text")
    }
    return ["fit", *get_recipe_args("flickr8k_pretrained", image_directory, copies), *SMALL]


def test_features_are_cached_and_resume_is_exact(run_cli, frozen_args, monkeypatch):
    checkpoint_callback = {"class_path": f"{ModelCheckpoint.__module__}.ModelCheckpoint"}
    checkpoint_callback["init_args"] = {
        "dirpath": "saved",
        "filename": "{step}",
        "every_n_train_steps": 3,
        "save_top_k": -1,
    }
    run_cli(
        *frozen_args, "--trainer.default_root_dir=straight", f"--trainer.callbacks={json.dumps([checkpoint_callback])}"
    )
    for encoder in (AutoImageBackbone, AutoTextBackbone):
        monkeypatch.setattr(encoder, "extract_features", None)
    with pytest.warns(UserWarning, match="callbacks"):
        run_cli("fit", "--ckpt_path=saved/step=3.ckpt", "--trainer.accelerator=cpu")
    assert_same_checkpoint(find_checkpoint("."), find_checkpoint("straight"))


def test_commands_share_the_feature_cache(run_cli, frozen_args, image_directory, monkeypatch):
    run_cli(*frozen_args)
    run_cli("test", "--ckpt_path=last")
    grown = shutil.copytree(image_directory, Path("grown"))
    draw_shape("red", "circle", "top").resize((50, 50)).save(grown / "new.png")
    with (grown / "captions.csv").open("a") as table:
        table.write("new.png,a circle in the red\n")
    seen = []
    for kind in (AutoImageBackbone, AutoTextBackbone):
        spy = lambda self, items, call=kind.extract_features: seen.append(len(items)) or call(self, items)  # noqa: E731
        monkeypatch.setattr(kind, "extract_features", spy)
    model = clipmini.load(find_checkpoint("."), "cpu")
    gallery = image_gallery(model, grown)
    assert seen == [1]
    for split in ("train", "val", "test"):
        run_cli("predict", "--ckpt_path=last", "--data.source=grown", f"--split={split}")
    assert seen == [1, 1]
    torch.testing.assert_close(gallery.embeddings, model.encode_images(gallery.items), atol=2e-3, rtol=0)


def test_interrupted_extraction_keeps_features_and_creates_no_run(run_cli, run_failing, frozen_args, monkeypatch):
    batches, call = [], AutoImageBackbone.extract_features

    def interrupt_once(self, images):
        batches.append(len(images))
        if batches == [1, 16, 16]:  # the first measures the width
            raise KeyboardInterrupt
        return call(self, images)

    monkeypatch.setenv("CLIPMINI_CACHE", "cache")
    monkeypatch.setattr(AutoImageBackbone, "extract_features", interrupt_once)
    run_failing(*frozen_args)
    assert not Path("lightning_logs").exists()
    run_cli(*frozen_args)
    assert batches[3:] == [16, 16, 4]  # 32 of the 48 training images, then the validation split


@pytest.mark.parametrize("options", [[], ["--model.text.pretrained=null"], ["--model.image.pretrained=null"]])
def test_loaded_model_matches_predict(run_cli, frozen_args, image_directory, options):
    run_cli(*frozen_args, *options)
    run_cli("predict", "--ckpt_path=last", "--trainer.accelerator=cpu")
    written, model = np.load("embeddings.npz"), clipmini.load(find_checkpoint("."), "cpu")
    images = model.encode_images([image_directory / name for name in written["image_ids"]])
    texts = torch.cat([model.encode_texts([caption]) for caption in written["captions"].tolist()])
    np.testing.assert_allclose(images, written["image_embeddings"], atol=2e-3)
    np.testing.assert_allclose(texts, written["text_embeddings"], atol=2e-3)
    assert model.find_unknown_words("red zebra") == ["zebra"]
    torch.testing.assert_close(*model.encode_texts(["red circle", "red zebra circle"]))


def test_checkpoint_stores_backbone_hash_not_weights(run_cli, frozen_args):
    run_cli(*frozen_args)
    state = Checkpoint.read(find_checkpoint(".")).contents
    assert state["clipmini"]["model"]["backbones"]["text"]["id"].endswith("text")
    assert not any("backbone" in name for name in state["state_dict"])
    weights = Path("text/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    with pytest.raises(ClipminiError, match="not the one"):
        clipmini.load(find_checkpoint(".")).encode_texts(["red"])


def test_resume_accepts_moved_backbone_and_rejects_another(run_cli, run_failing, frozen_args):
    run_cli(*frozen_args)
    Path("text").rename("moved")
    resume = ["fit", "--ckpt_path=last", "--trainer.max_steps=9"]
    shutil.copy("image/model.safetensors", shutil.copytree("moved", "other"))
    assert "not the one" in run_failing(*resume, "--model.text.pretrained=other")
    run_cli(*resume, "--model.text.pretrained=moved")
    assert clipmini.load(find_checkpoint(".")).checkpoint.architecture.text.pretrained == str(Path("moved").absolute())


def test_backbone_normalization_is_applied(encoders, monkeypatch):
    encoder, seen = AutoImageBackbone(BaseModel(str(encoders["image"]), ("image",)), 56), []
    encoder.module.register_forward_pre_hook(lambda _, __, named: seen.append(named["pixel_values"]), with_kwargs=True)
    encoder.extract_features(torch.full((1, 56, 56, 3), 255, dtype=torch.uint8))
    torch.testing.assert_close(seen[0][0, :, 0, 0], torch.tensor([0.6 / 0.2, 0.5 / 0.3, 0.4 / 0.4]))


def test_missing_extra_error_gives_install_command(run_failing, frozen_args, monkeypatch):
    monkeypatch.setenv("CLIPMINI_CACHE", "cache")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert 'pip install -e ".[pretrained]"' in run_failing(*frozen_args)


@pytest.mark.parametrize("recipe", [[], ["--config=custom"]])
def test_checkpoint_with_backbones_initializes_a_run(run_cli, frozen_args, image_directory, recipe):
    run_cli(*frozen_args)
    start = find_checkpoint(".")
    run_cli(
        "fit",
        *recipe,
        "--init_from",
        start,
        f"--data.source={image_directory}",
        "--trainer.max_steps=2",
        "--pictures=false",
    )
    [path] = Path().glob("lightning_logs/custom/*/checkpoints/last.ckpt")
    tuned = Checkpoint.read(path)
    assert tuned.architecture.backbones == Checkpoint.read(start).architecture.backbones
    groups = tuned.contents["optimizer_states"][0]["param_groups"]
    assert [
        group["lr_scale"] for group in groups if "clip.text_tower.token_embedding.weight" in group["param_names"]
    ] == [1]


def test_missing_tokenizer_raises(run_failing, frozen_args):
    for path in Path("text").glob("tokenizer*"):
        path.unlink()
    assert "lacks its tokenizer's files" in run_failing(*frozen_args)


@pytest.mark.parametrize("change", [{"num_hidden_layers": 2}, {"intermediate_size": 32}, {"num_hidden_layers": 0}])
def test_mismatched_weights_raise(run_failing, frozen_args, change):
    config = Path("text/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert "do not match its architecture" in run_failing(*frozen_args)


def test_extra_files_do_not_affect_backbone_hash(run_cli, frozen_args):
    run_cli(*frozen_args)
    before = clipmini.load(find_checkpoint(".")).encode_texts(["red"])
    for name in ("notes.txt", "modules.json"):
        Path("text", name).write_text("{}")
    assert torch.equal(clipmini.load(find_checkpoint(".")).encode_texts(["red"]), before)


def test_incomplete_hub_snapshot_is_downloaded(run_cli, frozen_args, encoders, monkeypatch):
    cached = Path("hub/0123").absolute()
    shutil.copytree(encoders["text"], cached, ignore=shutil.ignore_patterns("tokenizer*"))

    def download(name, dry_run=False, **_):
        if dry_run:
            files = encoders["text"].iterdir()
            return [
                SimpleNamespace(filename=file.name, file_size=2e6, will_download="token" in file.name) for file in files
            ]
        return shutil.copytree(encoders["text"], cached, dirs_exist_ok=True)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert "Downloading someone/text: 4 MB" in run_cli(*frozen_args, "--model.text.pretrained=someone/text").err
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    assert clipmini.load(find_checkpoint(".")).find_unknown_words("red zebra") == ["zebra"]


def test_truncation_rate_is_reported(run_cli, frozen_args):
    assert "% of captions truncated" in (message := run_cli(*frozen_args, "--model.text.context_length=5").err)
    assert " 0.0% of captions truncated" not in message


def test_model_summary_counts_frozen_parameters(image_directory, encoders):
    encoders = {modality: encoders[modality] for modality in ("image", "text")}
    settings = {f"model.{modality}.pretrained": directory for modality, directory in encoders.items()}
    settings |= {"data.source": image_directory, "data.image_size": 56, "trainer.max_steps": 1, "pictures": False}
    module, data, trainer = clipmini.recipe("flickr8k_pretrained", settings)
    trainer.fit(module, data)
    summary = ModelSummary(module, max_depth=3)
    frozen_count = sum(
        x.numel() for directory in encoders.values() for x in load_file(directory / "model.safetensors").values()
    )
    assert summary.total_parameters - summary.trainable_parameters == frozen_count + 1  # and the fixed temperature
    assert {"AutoImageBackbone", "AutoTextBackbone"} <= set(summary.layer_types)
