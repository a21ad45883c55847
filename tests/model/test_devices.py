"""MPS compatibility checks that run on a CPU, and tests that need an accelerator."""

from collections import defaultdict
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import pytest
import torch
import torchgen
import yaml
from helpers import RECIPES, find_checkpoint, get_recipe_args, read_curve
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import clipmini
from clipmini import devices
from clipmini.checkpoint.checkpoint import Checkpoint
from clipmini.config.resolve import resolve_config
from clipmini.data import loaders
from clipmini.data.batches import Step
from clipmini.model import ops
from clipmini.model.image_towers import ConvNet
from clipmini.training import muon
from clipmini.training.builder import build_run
from clipmini.training.cca import embed_pairs, fit_projections

MPS = torch.device("mps")
TOKEN_RECIPES = [recipe for recipe in RECIPES if "finetune" not in recipe]  # those have one feature vector per text


@cache
def read_native_functions():
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    return {entry["func"].split("(")[0]: entry for entry in yaml.load(table.read_text(), yaml.CSafeLoader)}


def has_mps_route(name):
    entry = read_native_functions()[name]
    backends = {key.strip() for keys in entry.get("dispatch", {}) for key in keys.split(",")}
    if "MPS" in backends or any(key.startswith("Composite") for key in backends):
        return True
    if "structured_delegate" in entry:
        return has_mps_route(entry["structured_delegate"])
    return not backends or torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "MPS")


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.faults, self.copy_count, self.device_call_count = set(), set(), 0, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        name = operator.name().removeprefix("aten::")
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if operator.namespace == "aten":
            self.operators.add(name)
            if not has_mps_route(name):
                self.faults.add(f"no MPS route for {name}")
        if any(getattr(leaf, "dtype", None) == torch.float64 for leaf in [*inputs, *tree_leaves(result)]):
            self.faults.add(f"float64 in {name}")
        if any(getattr(leaf, "is_meta", False) for leaf in [*inputs, *tree_leaves(result)]):
            self.copy_count += name == "_to_copy" and inputs[0].is_cpu
            self.device_call_count += not (operator.is_view or name == "_unsafe_view")
        if name == "addmm":
            self.faults.add("a linear layer adds its bias in the same kernel")
        if len({tensor.device for tensor in inputs if tensor.ndim}) > 1:
            self.faults.add(f"two devices in {name}")
        if "batch_norm" in name and inputs[0].ndim == 4 and not inputs[0].is_contiguous() and "backward" not in name:
            self.faults.add("channels_last in BatchNorm")
        return result


@pytest.fixture
def set_up_recipe(image_directory, encoders, monkeypatch):
    """Return a function that builds a recipe's module and data with the kernels and layouts of MPS."""
    layout = devices.get_memory_format(MPS)
    monkeypatch.setattr(devices, "get_memory_format", lambda _: layout)
    monkeypatch.setattr(devices, "IS_AMD_AVX512", False)
    is_apart = devices.needs_separate_bias(MPS)
    monkeypatch.setattr(devices, "needs_separate_bias", lambda _: is_apart)
    monkeypatch.setattr(ops, "compute_attention", torch.nn.functional.scaled_dot_product_attention)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # unsupported on the meta device
    uses_bfloat16 = devices.has_fast_bfloat16(MPS)
    monkeypatch.setattr(devices, "has_fast_bfloat16", lambda _: uses_bfloat16)

    def prepare(recipe, *options):
        plan = resolve_config(
            "fit", [*get_recipe_args(recipe, image_directory, encoders), "--trainer.accelerator=cpu", *options]
        )
        module, data, trainer = build_run(plan)
        trainer.strategy.connect(module)
        trainer._data_connector.attach_data(module, datamodule=data)
        module.setup("fit")
        return module, data

    return prepare


def record_steps(module, data, device="cpu"):
    train, val = data.build_train_batches()[Step(0, 1)], next(iter(data.val_dataloader()))
    module.clip.text_tower.compute_distillation_loss()  # caches the prompts' features
    optimizer = module.to(device).configure_optimizers()
    with sdpa_kernel(SDPBackend.MATH), OperatorRecorder() as recorder:
        train = module.transfer_batch_to_device(train._replace(mixup_lambda=0.3), torch.device(device), 0)
        module.compute_loss(train)[0].backward()
        if device == "cpu":  # the fused optimizer has no meta kernel
            optimizer.step()
        module.clip.clamp_logit_scale()
        module.eval().clip.encode_images(val.images)
        module.clip.encode_texts(val.texts)
    return recorder


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_operators_are_mps_compatible_and_on_one_device(set_up_recipe, recipe, device):
    recorder = record_steps(*set_up_recipe(recipe, "--data.batch_size=4"), device)
    assert "native_layer_norm_backward" in recorder.operators
    assert recorder.faults == set()


@pytest.mark.parametrize("images_fit", [True, False])
@pytest.mark.parametrize("recipe", RECIPES)
def test_step_makes_one_copy_to_the_device(set_up_recipe, recipe, images_fit, monkeypatch):
    monkeypatch.setattr(loaders, "MAX_DEVICE_BYTES", loaders.MAX_DEVICE_BYTES * images_fit)
    module, data = set_up_recipe(recipe, "--data.batch_size=4", "--data.augment.mixup=1")
    device = torch.device("meta")
    batches = loaders.build_train_loader(data.build_train_batches(), None, 0, device, data.trim_texts).dataset
    assert isinstance(batches, loaders.DeviceBatches) == images_fit
    module.clip.text_tower.compute_distillation_loss()
    optimizer = module.to(device).configure_optimizers()
    for _ in range(2):  # the first step also moves constants, and creates the optimizer's state
        optimizer.zero_grad()
        prefetched = None if images_fit else batches.batches[Step(0, 1)]
        with sdpa_kernel(SDPBackend.MATH), OperatorRecorder() as recorder:
            batch = module.transfer_batch_to_device(prefetched or batches[Step(0, 1)], device, 0)
            module.compute_loss(batch)[0].backward()
            for group in filter(lambda group: group["muon"], optimizer.param_groups):
                muon.apply_muon_step(group["params"], optimizer.state, 0.01, 0.1)
    assert recorder.copy_count == 1
    assert recorder.faults == set()
    assert recipe != "flickr8k" or 0 < recorder.device_call_count <= 595


def test_tensors_survive_a_packed_copy():
    tensors = [torch.tensor([True, False, True]), torch.randn(3, 5).T, torch.arange(7).half(), torch.tensor([[-1]])]
    torch.testing.assert_close(devices.move_in_one_copy(tensors, torch.device("cpu")), tensors, rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_cca_projection_is_mps_compatible(set_up_recipe, device):
    module, data = set_up_recipe("flickr8k_quick", "--data.batch_size=4")
    clip, batch = module.clip.eval(), next(iter(data.val_dataloader()))
    pairs = embed_pairs(clip, data.get_inputs("train"), data.splits.train.pairs)
    clip.cca = fit_projections(pairs, len(clip.text_tower.tokenizer))[-1]
    clip.to(device)
    with sdpa_kernel(SDPBackend.MATH), OperatorRecorder() as recorder:
        clip(batch.images, batch.texts)
    assert "logsumexp" in recorder.operators
    assert recorder.faults == set()


@pytest.mark.parametrize(
    ("fault", "device", "expected"),
    [
        (lambda x: x + torch.eye(2).mode().values.sum(), "cpu", "no MPS route"),
        (lambda x: x + torch.nn.Linear(2, 2)(torch.eye(2)).sum(), "cpu", "bias"),
        (lambda x: x.double().float(), "cpu", "float64"),
        (lambda x: x.contiguous(memory_format=torch.channels_last), "cpu", "channels_last"),
        (lambda x: x.index_select(0, torch.arange(len(x))), "meta", "two devices"),
    ],
)
def test_injected_faults_are_detected(set_up_recipe, monkeypatch, fault, device, expected):
    forward = ConvNet.forward
    monkeypatch.setattr(ConvNet, "forward", lambda self, pixels: forward(self, fault(pixels)))
    assert any(expected in message for message in record_steps(*set_up_recipe("shapes_cnn"), device).faults)


@pytest.mark.parametrize("recipe", ["flickr8k_pretrained", "finetune"])
def test_backbones_are_mps_compatible(set_up_recipe, recipe):
    clip = set_up_recipe(recipe)[0].clip
    pixels = torch.zeros(2, *[clip.image_tower.preprocessing.size] * 2, 3, dtype=torch.uint8)
    for recorder in (nullcontext(), OperatorRecorder()):  # the first pass loads the backbones
        with sdpa_kernel(SDPBackend.MATH), recorder:
            clip.image_tower.prepare(pixels)
            clip.text_tower.prepare(["a red circle"])
    assert "native_layer_norm" in recorder.operators
    assert recorder.faults == set()


def count_batch_shapes(module, data):
    """Return the maximum number of distinct input shapes over 40 batches with captions of all lengths."""
    seen, loader = defaultdict(set), data.build_train_batches()
    random = torch.Generator().manual_seed(0)
    for step in range(40):
        batch = loader[Step(step, 40)]
        seen["images"].add(batch.images.shape)
        lengths = torch.randint(1, min(batch.texts.shape[1], 2 + step) + 1, (len(batch.texts),), generator=random)
        seen["texts"] |= {(len(rows), length) for rows, length in ops.bucket_by_length(lengths)}
    return max(map(len, seen.values()))


@pytest.mark.parametrize("recipe", TOKEN_RECIPES)
def test_batch_shape_count_is_bounded(set_up_recipe, recipe, monkeypatch):
    module, data = set_up_recipe(recipe, "--data.batch_size=8")
    limit = max(4, module.text_config.context_length // 4)
    assert count_batch_shapes(module, data) <= limit
    monkeypatch.setattr(ops, "LENGTH_MULTIPLE", 1)
    assert count_batch_shapes(module, data) > limit


def test_device_that_cannot_allocate_is_skipped(monkeypatch):
    if devices.select_device().type != "cpu":
        pytest.skip("this machine's accelerator works")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert devices.select_device().type == "cpu"


@pytest.mark.accelerator
@pytest.mark.parametrize("order", [("auto", "cpu"), ("cpu", "auto")])
def test_checkpoint_resumes_on_another_device(run_cli, tiny, image_directory, order):
    run_cli(*tiny, "--trainer.max_steps=6", f"--trainer.accelerator={order[0]}")
    run_cli("fit", "--ckpt_path=last", "--trainer.max_steps=12", f"--trainer.accelerator={order[1]}")
    assert Checkpoint.read(find_checkpoint(".")).step == 12
    embeddings = [
        clipmini.load(find_checkpoint("."), device).encode_images([image_directory / "000.png"]) for device in order
    ]
    torch.testing.assert_close(*embeddings, atol=5e-3, rtol=0)


@pytest.mark.accelerator
@pytest.mark.parametrize("recipe", RECIPES)
def test_recipe_trains_on_accelerator(run_cli, recipe, image_directory, encoders):
    output = run_cli("fit", *get_recipe_args(recipe, image_directory, encoders), "--trainer.max_steps=5")
    assert f"Training on {devices.select_device().type}" in output.err
    assert "best.ckpt" in output.out


@pytest.mark.accelerator
@pytest.mark.slow
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_cuda_matches_cpu_with_compile_micro_batches_and_mixed_precision(run_cli, tiny, precision):
    args = [*tiny, "--trainer.max_steps=3", "--model.micro_batch_size=6"]
    run_cli(*args, "--trainer.precision=32-true", "--trainer.default_root_dir=cpu")
    run_cli(*args, "--trainer.accelerator=cuda", f"--trainer.precision={precision}", "--model.compile=true")
    expected, actual = ([loss for _, loss in read_curve(find_checkpoint(root), "train/loss")] for root in ("cpu", "."))
    assert actual == pytest.approx(expected, rel=0.05)
