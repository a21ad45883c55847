"""The CPU simulates a faulty device: a fault is injected into the second of the check's two passes."""

import itertools
import shlex
from pathlib import Path

import pytest
import torch
import yaml
from helpers import RECIPES, assert_same_checkpoint, find_checkpoint, get_recipe_args

from clipmini import devices
from clipmini.cli import doctor
from clipmini.data import resampling
from clipmini.model import ops
from clipmini.model.clip import CLIP
from clipmini.model.transformer import Transformer
from clipmini.training import device_check, muon


def drop_bias(patch):
    patch.setattr(ops, "apply_linear", lambda x, weight, bias: torch.nn.functional.linear(x, weight))


def drop_causal_mask(patch):
    attention = ops.compute_attention
    patch.setattr(ops, "compute_attention", lambda query, key, value, mask: attention(query, key, value, None))


def pool_wrong_token(patch):
    position = Transformer.get_pooled_positions
    patch.setattr(Transformer, "get_pooled_positions", lambda *args: position(*args).clamp(min=1))


def scale_gradient(patch):
    gelu = torch.nn.functional.gelu
    patch.setattr(torch.nn.functional, "gelu", lambda x, **_: 1.3 * gelu(x) - 0.3 * gelu(x).detach())


def skip_orthogonalization(patch):
    patch.setattr(muon, "orthogonalize_matrices", lambda matrices: matrices / matrices.norm())


def skip_adamw(patch):
    patch.setattr(torch.optim.AdamW, "step", lambda self: None)


def ignore_eval_mode(patch):
    patch.setattr(CLIP, "eval", lambda self: self)


def skip_state_loading(patch):
    patch.setattr(CLIP, "load_state_dict", lambda *_: None)


def use_mps_kernels(patch):
    """Use the kernels and layouts of MPS, which differ only in rounding."""
    patch.setattr(devices, "IS_AMD_AVX512", False)
    patch.setattr(devices, "get_memory_format", lambda _: torch.contiguous_format)
    patch.setattr(devices, "is_asynchronous", lambda _: True)
    patch.setattr(devices, "needs_separate_bias", lambda _: True)
    patch.setattr(ops, "compute_attention", torch.nn.functional.scaled_dot_product_attention)
    patch.setattr(devices, "has_fast_bfloat16", lambda _: False)


FAULTS = {
    "shapes": (skip_adamw, "optimizer step"),
    "shapes_cnn": (scale_gradient, "gradients"),
    "shapes_scenes": (drop_causal_mask, "forward pass"),
    "custom": (skip_state_loading, "save and reload"),
    "flickr8k": (ignore_eval_mode, "evaluation"),
    "flickr8k_quick": (skip_orthogonalization, "optimizer step"),
    "flickr8k_baseline": (pool_wrong_token, "forward pass"),
    "flickr8k_pretrained": (scale_gradient, "gradients"),
    "finetune": (drop_bias, "gradients"),
    "finetune_text": (drop_bias, "gradients"),
}


def inject_fault(fault, monkeypatch):
    collect_outputs, passes = device_check.collect_outputs, itertools.count()

    def collect_with_fault(*args):
        with monkeypatch.context() as patch:
            if next(passes) % 2:
                fault(patch)
            return collect_outputs(*args)

    monkeypatch.setattr(device_check, "collect_outputs", collect_with_fault)


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipe_passes_and_injected_fault_is_detected(recipe, image_directory, encoders, monkeypatch, capsys):
    options = dict(
        option[2:].split("=")
        for option in get_recipe_args(recipe, image_directory, encoders)
        if "pretrained=" in option
    )
    Path("small.yaml").write_text(yaml.safe_dump({"seed_everything": 0, **options}))
    device = devices.select_device()
    with monkeypatch.context() as patch:
        inject_fault(use_mps_kernels, patch)
        assert doctor._check_recipe([recipe, "small.yaml"], device)
    fault, failed_check = FAULTS[recipe]
    inject_fault(fault, monkeypatch)
    assert not doctor._check_recipe([recipe, "small.yaml"], device)
    assert failed_check in capsys.readouterr().out.split("FAILED")[1]


def break_under(is_affected):
    """Return a fault that negates GELU for the inputs that `is_affected` selects."""
    gelu = torch.nn.functional.gelu
    return lambda patch: patch.setattr(
        torch.nn.functional, "gelu", lambda x, **_: -gelu(x) if is_affected(x) else gelu(x)
    )


def break_mixup(patch):
    patch.setattr(torch.Tensor, "lerp", lambda start, end, weight: end)


def break_resizing(patch):
    resize = resampling.resize_by_matrices
    patch.setattr(resampling, "resize_by_matrices", lambda pixels, crops: resize(pixels.roll(1, 1), crops))


@pytest.mark.parametrize(
    ("fault", "failed_check"),
    [
        (break_resizing, "augmentation"),
        (break_under(lambda x: x.dtype == torch.bfloat16), "mixed precision"),
        (break_under(lambda x: x.shape[1:] == (8, 4, 4)), "forward pass"),  # only the lower resolution has this shape
        (break_mixup, "forward pass"),
    ],
)
def test_check_runs_the_recipes_own_step(run_cli, run_failing, tiny, monkeypatch, fault, failed_check):
    args = [*tiny, "--trainer.max_steps=1", "--trainer.precision=bf16-mixed"]
    monkeypatch.setenv("CLIPMINI_CACHE", "cache")
    monkeypatch.setattr(devices, "is_asynchronous", lambda _: True)
    with monkeypatch.context() as patch:
        inject_fault(fault, patch)
        assert failed_check in run_failing(*args)
    run_cli(*args)


def test_out_of_mps_memory_gives_advice(run_failing, tiny, monkeypatch):
    def fail_allocation(*_):
        raise RuntimeError("MPS backend out of memory (MPS allocated: 9.01 GiB, other allocations: 1.2 MiB)")

    monkeypatch.setattr(CLIP, "encode_images", fail_allocation)
    assert "--model.micro_batch_size" in run_failing(*tiny)


def test_doctor_passes_correct_device_and_fails_faulty_one(run_cli, run_failing, monkeypatch):
    monkeypatch.setattr(doctor, "SHAPES_OPTIONS", [*doctor.SHAPES_OPTIONS, "--data.batch_size=8"])
    output = run_cli("doctor", "--config=shapes").out
    assert output.count("\nok ") == 2
    assert "ms on cpu" in output
    inject_fault(skip_adamw, monkeypatch)
    assert "wrong results" in run_failing("doctor", "--config=shapes")


def test_fit_caches_device_check_and_prints_cpu_command(run_cli, run_failing, tiny, monkeypatch):
    args = [*tiny, "--trainer.max_steps=3"]
    monkeypatch.setenv("CLIPMINI_CACHE", "cache")
    monkeypatch.setattr(devices, "is_asynchronous", lambda _: True)
    with monkeypatch.context() as patch:
        patch.setattr("clipmini.training.module.verify_device_numerics", lambda *_: None)
        run_cli(*args, "--trainer.default_root_dir=unchecked")
    with monkeypatch.context() as patch:
        inject_fault(scale_gradient, patch)
        assert shlex.join(["clipmini", *map(str, args), "--trainer.accelerator", "cpu"]) in run_failing(*args)
    assert not Path("lightning_logs").exists()
    assert "Checking" in run_cli(*args).err
    assert_same_checkpoint(find_checkpoint("."), find_checkpoint("unchecked"))
    assert "Checking" not in run_cli(*args).err
    assert "Checking" in run_cli(*args, "--model.image.pooling=cls").err
