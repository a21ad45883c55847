"""Every release must open and resume what earlier ones stored. Never regenerate these files: add a migration."""

import fnmatch
import inspect
import json
import re
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from helpers import find_checkpoint, read_curve

import clipmini
from clipmini.checkpoint.checkpoint import BATCH_SETTINGS, Checkpoint
from clipmini.checkpoint.mutability import RULES
from clipmini.config.parser import get_default_settings
from clipmini.data.batches import get_permutation
from clipmini.data.datamodule import ClipData
from clipmini.data.readers.options import ReadOptions
from clipmini.data.readers.shapes import draw_shape
from clipmini.data.splitting import hash_to_unit_interval

FORMAT_1, FORMAT_2, EXPORT_1 = (Path(__file__).parents[1] / name for name in ("format_1", "format_2", "export_1"))
STORED_DIRECTORY = "/tmp/clipmini"  # the directory that the stored paths name


def assert_same_embeddings(path, directory, text):
    expected, model = json.loads((directory / "expected.json").read_text()), clipmini.load(path, "cpu")
    images, texts = model.encode_images([draw_shape("red", "circle", "top")]), model.encode_texts([text])
    tolerance = 2e-2 if model.checkpoint.architecture.backbones else 1e-4  # a backbone may run in bfloat16
    torch.testing.assert_close(images[0], torch.tensor(expected["image"]), atol=tolerance, rtol=0)
    torch.testing.assert_close(texts[0], torch.tensor(expected["text"]), atol=tolerance, rtol=0)


def assert_same_losses(last, directory):
    assert Checkpoint.read(last).step == 8
    steps, losses = zip(*read_curve(last, "train/loss"), strict=True)
    assert steps == (6, 7, 8)
    expected = json.loads((directory / "expected.json").read_text())["losses"]
    assert losses == pytest.approx(expected, abs=0.02)  # Muon rounds differently from one CPU to another


@pytest.mark.parametrize("text", ["red circles top", "red circles on top"])
def test_format_1_embeddings_are_unchanged(text):
    assert_same_embeddings(FORMAT_1 / "tiny.ckpt", FORMAT_1, text)


def test_format_1_resumes_with_same_losses(run_cli):
    run_cli("fit", "--ckpt_path", shutil.copy(FORMAT_1 / "tiny.ckpt", "."), "--trainer.accelerator=cpu")
    assert_same_losses(find_checkpoint("."), FORMAT_1)


def test_format_1_run_directory_is_listed_and_resumes_after_a_move(run_cli):
    run = shutil.copytree(FORMAT_1 / "cnn", Path("lightning_logs/shapes_cnn/version_0").absolute())
    assert_same_embeddings(run / "checkpoints/last.ckpt", run, "red circle top")
    assert "5 of 8" in run_cli("runs").out
    run_cli("fit", "--ckpt_path=last", f"--data.source={run}/photos", "--trainer.accelerator=cpu")
    assert_same_losses(run / "checkpoints/last.ckpt", run)


def test_format_1_checkpoint_does_not_claim_a_foreign_directory(run_cli):
    project = shutil.copytree(FORMAT_1 / "cnn", Path("project"))
    (project / "config.yaml").write_text("mine: true")
    run_cli("fit", "--ckpt_path=project/checkpoints/last.ckpt", "--data.source=project/photos")
    assert (project / "config.yaml").read_text() == "mine: true"
    assert (project / "checkpoints/best.ckpt").read_bytes() == (FORMAT_1 / "cnn/checkpoints/best.ckpt").read_bytes()


def test_format_1_with_backbones_loads_and_resumes_with_extra_files(run_cli):
    pytest.importorskip("transformers")
    run = shutil.copytree(FORMAT_1 / "frozen", Path("run").absolute())
    (run / "text_encoder/notes.txt").write_text("stray")
    last = run / "checkpoints/last.ckpt"
    contents = torch.load(last, weights_only=True)
    for modality in ("image", "text"):  # as if the run had been made here
        for settings in (contents["clipmini"]["model"], contents["hyper_parameters"]):
            settings[modality]["pretrained"] = settings[modality]["pretrained"].replace(STORED_DIRECTORY, str(run))
    torch.save(contents, last)
    assert_same_embeddings(last, run, "red circle top")
    run_cli("fit", "--ckpt_path", last, "--trainer.accelerator=cpu")
    assert_same_losses(last, run)


def test_format_2_loads_and_resumes(run_cli):
    assert_same_embeddings(FORMAT_2 / "tiny.ckpt", FORMAT_2, "red circle top")
    run_cli("fit", "--ckpt_path", shutil.copy(FORMAT_2 / "tiny.ckpt", "."), "--trainer.accelerator=cpu")
    assert_same_losses(find_checkpoint("."), FORMAT_2)


def test_format_2_cca_embeddings_are_unchanged():
    assert_same_embeddings(FORMAT_2 / "cca/tiny.ckpt", FORMAT_2 / "cca", "red circle top")


def test_export_version_1_loads_and_initializes_a_run(run_cli):
    assert_same_embeddings(EXPORT_1, FORMAT_2, "red circle top")
    assert len(clipmini.load(EXPORT_1).checkpoint.provenance.train_hashes) == 194
    assert "Best checkpoint" in run_cli("fit", "--init_from", EXPORT_1, "--trainer.max_steps=100").out


@pytest.fixture
def copy_checkpoint():
    """Return a function that copies a format 2 checkpoint, and points it at copies of its base models."""
    pytest.importorskip("transformers")
    for name in ("image_encoder", "text_encoder"):
        shutil.copytree(FORMAT_1 / "frozen" / name, name)
    shutil.copytree(FORMAT_2 / "finetune/export/base_model", "siglip")

    def copy(name):
        contents = torch.load(FORMAT_2 / name / "last.ckpt", weights_only=True)
        for settings in (contents["clipmini"]["model"], contents["hyper_parameters"]):
            for group in (settings, settings["image"], settings["text"]):
                group["pretrained"] = group["pretrained"] and group["pretrained"].replace(
                    STORED_DIRECTORY, str(Path.cwd())
                )
        torch.save(contents, "last.ckpt")
        return "last.ckpt"

    return copy


def assert_final_embeddings(path, directory, tolerance):
    expected, model = json.loads((directory / "expected.json").read_text())["final"], clipmini.load(path, "cpu")
    actual = {
        "image": model.encode_images([draw_shape("red", "circle", "top")]),
        "text": model.encode_texts(["red circle top"]),
    }
    for modality, [embedding] in actual.items():
        torch.testing.assert_close(embedding, torch.tensor(expected[modality]), atol=tolerance, rtol=0)


@pytest.mark.parametrize("name", ["scratch", "frozen", "finetune"])
def test_format_2_run_loads_and_resumes_with_its_optimizer_state(run_cli, copy_checkpoint, name):
    path = copy_checkpoint(name)
    assert_same_embeddings(path, FORMAT_2 / name, "red circle top")
    run_cli("fit", "--ckpt_path", path, "--trainer.accelerator=cpu")
    assert_same_losses(find_checkpoint("."), FORMAT_2 / name)
    states = Checkpoint.read(find_checkpoint(".")).contents["optimizer_states"][0]["state"].values()
    assert {int(state["step"]) for state in states if "exp_avg" in state} == {8}  # a reset state would have 3


def test_format_2_finetune_run_ignores_the_new_recipe_of_that_name(run_cli, copy_checkpoint):
    run_cli("fit", "--config=finetune", "--ckpt_path", copy_checkpoint("finetune"), "--trainer.accelerator=cpu")
    assert_same_losses(find_checkpoint("."), FORMAT_2 / "finetune")


def test_format_2_labeled_run_keeps_its_splits_batch_order_and_selection_metric(run_cli):
    directory = FORMAT_2 / "labeled"
    run_cli(
        "fit", "--ckpt_path", directory / "last.ckpt", f"--data.source={directory}/images", "--trainer.accelerator=cpu"
    )
    assert_same_losses(find_checkpoint("."), directory)
    assert Checkpoint.read(find_checkpoint(".")).run.selection_metric == "rsum"


def test_format_2_finished_run_keeps_its_cca_projection():
    assert_final_embeddings(FORMAT_2 / "scratch/finished.ckpt", FORMAT_2 / "scratch", tolerance=1e-4)


def test_export_version_1_of_a_fine_tuned_model_loads():
    pytest.importorskip("transformers")
    assert_final_embeddings(FORMAT_2 / "finetune/export", FORMAT_2 / "finetune", tolerance=2e-3)  # stored in float16


def rename_key(mapping, old_name):
    mapping["renamed"] = mapping.pop(old_name)


RENAMES = {
    "model setting": lambda contents: rename_key(contents["hyper_parameters"], "pull"),
    "optimizer setting": lambda contents: rename_key(contents["hyper_parameters"]["optimizer"], "warmup"),
    "data setting": lambda contents: rename_key(contents["datamodule_hyper_parameters"], "skip_bad"),
    "run setting": lambda contents: rename_key(contents["clipmini_run"]["settings"], "validations"),
    "run metadata": lambda contents: rename_key(contents["clipmini_run"], "best"),
    "tower setting": lambda contents: rename_key(contents["clipmini"]["model"]["image"], "residual_stem"),
    "parameter": lambda contents: contents["state_dict"].update({"clip.renamed": torch.zeros(1)}),
    "optimizer parameter": lambda contents: contents["optimizer_states"][0]["param_groups"][0][
        "param_names"
    ].__setitem__(0, "renamed"),
}


@pytest.mark.parametrize("kind", RENAMES)
def test_unknown_stored_name_raises_on_resume(run_failing, kind):
    contents = Checkpoint.read(FORMAT_2 / "scratch/last.ckpt").contents
    RENAMES[kind](contents)
    torch.save(contents, "last.ckpt")
    assert re.search("unknown .*renamed", run_failing("fit", "--ckpt_path=last.ckpt"))


def test_no_class_name_is_a_stored_key(run_cli, tiny):
    run_cli(*tiny, "--early_stopping=9", "--model.refit=true")
    contents = Checkpoint.read(find_checkpoint(".")).contents
    source = "".join(path.read_text() for path in Path(clipmini.__file__).parent.rglob("*.py"))
    stored_keys = " ".join([*contents, *contents["callbacks"], *contents["state_dict"]])
    assert [name for name in re.findall(r"^class (\w+)", source, re.MULTILINE) if name in stored_keys] == []


def test_mutability_patterns_and_data_settings_match_the_options():
    options = get_default_settings("fit")
    assert [
        pattern for _, patterns in RULES for pattern in patterns.split() if not fnmatch.filter(options, pattern)
    ] == []
    data_settings = {*BATCH_SETTINGS.split(), *asdict(ReadOptions())}
    assert data_settings == set(inspect.signature(ClipData).parameters)


def test_hashes_that_determine_splits_and_batch_order_are_unchanged():
    assert hash_to_unit_interval("0123456789abcdef") == pytest.approx(0.6011005000379548, abs=1e-12)
    assert get_permutation(3, 1, 8).tolist() == [4, 3, 1, 6, 0, 2, 5, 7]
