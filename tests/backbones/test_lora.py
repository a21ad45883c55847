import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import assert_same_run, find_checkpoint, read_curve

import clipmini
from clipmini.checkpoint.checkpoint import Checkpoint
from clipmini.inference import image_gallery

AUGMENTATION = ["--data.augment.flip=true", "--data.augment.min_crop=0.5", "--data.augment.resolutions=[0.5,1.0]"]


@pytest.fixture
def finetune(image_directory, encoders):
    options = ["--trainer.max_steps=8", "--data.batch_size=16", "--data.image_size=32", "--pictures=false"]
    options += ["--trainer.accelerator=cpu", "--trainer.precision=32-true", "--trainer.log_every_n_steps=1"]
    options += [f"--data.source={image_directory}", f"--model.pretrained={encoders['siglip']}", "--model.lora_rank=2"]
    return ["fit", "--config=finetune_text", *options, "--model.optimizer.lora_lr_scale=100"]


def read_adapter_gradients(root):
    """Recover the first step's gradients from Adam's first moment, which is a tenth of them."""
    optimizer_state = Checkpoint.read(find_checkpoint(root)).contents["optimizer_states"][0]
    [group] = [group for group in optimizer_state["param_groups"] if group["name"] == "adapter"]
    return torch.cat([10 * optimizer_state["state"][index]["exp_avg"].flatten() for index in group["params"]])


@pytest.mark.parametrize("family", ["clip", "siglip"])
def test_training_starts_from_base_model_and_changes_image_embeddings(run_cli, finetune, encoders, gallery, family):
    base = f"--model.pretrained={encoders[family]}"
    base_embeddings = image_gallery(clipmini.load(pretrained=encoders[family]), gallery).embeddings
    run_cli(*finetune, base, "--model.lora_rank=0", "--trainer.default_root_dir=frozen")
    run_cli(*finetune, base, *AUGMENTATION)
    frozen_curve, adapted_curve = (read_curve(find_checkpoint(root), "val/loss") for root in ("frozen", "."))
    assert adapted_curve[0] == pytest.approx(frozen_curve[0], abs=1e-5)
    # The base model's cached index must not be reused.
    assert (image_gallery(clipmini.load("last"), gallery).embeddings - base_embeddings).abs().max() > 1e-3


def test_resume_is_exact_and_checkpoint_stores_only_adapted_blocks(run_cli, run_interrupted, finetune):
    args = [*finetune, *AUGMENTATION, "--model.lora_depth=1"]
    run_cli(*args, "--trainer.default_root_dir=straight")
    run_interrupted(5, *args)
    run_cli("fit", "--ckpt_path=last", "--trainer.accelerator=cpu")
    assert_same_run(".", "straight")
    weights = Checkpoint.read(find_checkpoint(".")).weights
    shapes = {name: tuple(tensor.shape) for name, tensor in weights.items() if name.startswith("image_tower.")}
    assert sorted(shapes.values()) == [(2, 32)] * 4 + [(32, 2)] * 4
    assert all("_layers_1_" in name for name in shapes)


def test_micro_batches_and_ddp_match_full_batch_gradients(run_cli, finetune):
    args = [*finetune, "--trainer.max_steps=1"]
    run_cli(*args, "--trainer.default_root_dir=whole")
    run_cli(*args, "--trainer.default_root_dir=micro", "--model.micro_batch_size=5")
    ddp = ["--trainer.devices=2", "--trainer.strategy=ddp", "--model.micro_batch_size=3"]
    subprocess.run([sys.executable, "-m", "clipmini", *args, *ddp], check=True, timeout=200)
    expected = read_adapter_gradients("whole")
    assert expected.abs().max() > 1e-3
    for root in ("micro", "."):
        torch.testing.assert_close(read_adapter_gradients(root), expected, atol=1e-5, rtol=1e-4)


def test_adapter_export_loads_and_initializes_new_run(run_cli, finetune, encoders, image_directory, gallery):
    run_cli(*finetune)
    run_cli("export", "--ckpt_path=last", "--format=adapter", "--output=adapter")
    paths = sorted(Path(gallery).rglob("*.png"))
    expected = clipmini.load("last").encode_images(paths)
    assert torch.equal(clipmini.load("adapter", pretrained=encoders["siglip"]).encode_images(paths), expected)
    options = [f"--data.source={image_directory}", "--trainer.max_steps=1", "--model.lr=0", "--data.augment.flip=true"]
    run_cli("fit", "--init_from=last", *options)
    assert torch.equal(clipmini.load("last").encode_images(paths), expected)


def test_invalid_options_are_named(run_failing, finetune, tiny):
    assert "--model.lora_depth is 3" in run_failing(*finetune, "--model.lora_depth=3")
    assert "needs --model.lora_rank" in run_failing(*finetune, "--model.lora_rank=0", "--model.lora_depth=1")
    assert "needs --model.pretrained" in run_failing(*tiny, "--model.lora_rank=2")
