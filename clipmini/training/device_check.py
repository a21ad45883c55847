"""Comparing an accelerator with the CPU. Some accelerators silently give wrong results for some layers."""

import copy
import io
import logging
import platform
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from clipmini import devices
from clipmini.data.augmentation import RANDOM_VALUES_PER_IMAGE, Augmentation
from clipmini.data.datamodule import ClipData
from clipmini.data.transforms import Transforms
from clipmini.errors import ClipminiError
from clipmini.factory import get_backbones, set_backbone_precision
from clipmini.io import cache
from clipmini.model.clip import CLIP
from clipmini.model.config import Architecture
from clipmini.model.losses import LOSSES, build_mixup_targets, build_positive_mask
from clipmini.model.tokenizer import get_example_words
from clipmini.training.optimizer import MuonAdamW, OptimizerConfig, build_parameter_groups

log = logging.getLogger(__name__)
CPU = torch.device("cpu")
BATCH_SIZE, BACKBONE_BATCH_SIZE = 16, 4

# Maximum relative errors. Rounding errors stay well below them, and faults do not.
TOLERANCES = {
    "augmentation": 0.02,
    "forward pass": 0.02,
    "gradients": 0.1,
    "optimizer step": 0.15,
    "evaluation": 0.02,
    "save and reload": 0.02,
    "mixed precision": 0.25,  # of all gradients together, since one small layer's can be mostly rounding error
}
AUTOCAST_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class StepSettings(NamedTuple):
    """The settings of a run that select the kernels of its step."""

    resolutions: tuple[float, ...] = (1.0,)
    uses_mixup: bool = False
    precision: str = "32-true"


def get_step_settings(trainer: Trainer, data: ClipData | None) -> StepSettings:
    if not data:
        return StepSettings(precision=trainer.precision)
    return StepSettings(tuple(sorted(set(data.augment.resolutions))), data.augment.mixup > 0, trainer.precision)


class CpuRandomNumbers(TorchFunctionMode):
    """Makes dropout masks equal on both devices. All rows share one, since only the CPU sorts texts into buckets."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.rand and kwargs and "device" in kwargs:
            values = function(*args, **kwargs | {"device": CPU, "generator": torch.Generator().manual_seed(0)})
            return values[:1].expand_as(values).to(kwargs["device"])
        return function(*args, **kwargs or {})


class CheckResult(NamedTuple):
    name: str
    relative_error: float

    @property
    def passed(self) -> bool:
        return self.relative_error <= TOLERANCES[self.name]


class DeviceMismatchError(ClipminiError):
    """The CLI appends the command that uses the CPU instead."""


def verify_device_numerics(
    device: torch.device,
    clip: CLIP,
    architecture: Architecture,
    optimizer_config: OptimizerConfig,
    step: StepSettings = StepSettings(),
) -> None:
    """Raise if `device` differs from the CPU. A pass is cached per device, torch release and architecture."""
    if not devices.is_asynchronous(device):
        return
    machine = device.type, devices.get_device_name(device), platform.platform(), torch.__version__
    uses_muon = bool(optimizer_config.muon_lr_scale)
    cache_key = cache.hash_values(machine, asdict(replace(architecture, vocabulary=[])), uses_muon, step)
    if not architecture.custom_components and cache.get_value("device checks", cache_key):  # custom code may change
        return
    log.info(f"Checking that {device.type} agrees with the CPU on this model.")
    failures = [
        f"{result.name} (relative error {result.relative_error:.2g} exceeds {TOLERANCES[result.name]})"
        for result in compare_with_cpu(device, clip, architecture, optimizer_config, step)
        if not result.passed
    ]
    if failures:
        raise DeviceMismatchError(
            f"{device.type} differs from the CPU on this model's {' and '.join(failures)}, so it would train badly. "
            "Try another release of torch, or train on the CPU."
        )
    cache.set_value("device checks", cache_key, True)


def compare_with_cpu(
    device: torch.device,
    clip: CLIP,
    architecture: Architecture,
    optimizer_config: OptimizerConfig,
    step: StepSettings = StepSettings(),
) -> list[CheckResult]:
    """Run copies of `clip` on `device` and on the CPU. The original and the caller's RNG are unchanged."""
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # TF32 is too coarse for this comparison
        expected = collect_outputs(CPU, clip, architecture, optimizer_config, step._replace(precision="32-true"))
        actual = collect_outputs(device, clip, architecture, optimizer_config, step)
    if "mixed precision" in actual:
        actual["mixed precision"] = [_concatenate_tensors(actual["mixed precision"])]
        expected["mixed precision"] = [_concatenate_tensors(expected["gradients"])]
    return [
        CheckResult(name, compute_max_relative_error(actual[name], expected[name]))
        for name in TOLERANCES
        if name in actual
    ]


def _concatenate_tensors(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def compute_max_relative_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    """Compare per tensor, so that a small layer counts. A near-zero tensor is judged against the mean norm."""
    norms = torch.stack([tensor.norm() for tensor in expected])
    errors = torch.stack([(a.cpu() - b).norm() for a, b in zip(actual, expected, strict=True)])
    return (errors / (norms + 0.05 * norms.mean())).nan_to_num(torch.inf).max().item()


def collect_outputs(
    device: torch.device,
    original: CLIP,
    architecture: Architecture,
    optimizer_config: OptimizerConfig,
    step: StepSettings,
) -> dict[str, list[Tensor]]:
    """Return the tensors of each check in `TOLERANCES`, from a perturbed copy of `original` on `device`."""
    clip = copy.deepcopy(original).to(CPU)  # base models are shared, not copied
    set_backbone_precision(clip, allow_bfloat16=False)
    with torch.random.fork_rng(devices=[]), CpuRandomNumbers():
        torch.default_generator.manual_seed(0)
        for parameter in _get_trainable_parameters(clip):  # a zero-initialized block would hide its faults
            parameter.data += 0.01 * torch.randn(parameter.shape)
        # A custom tower may use the device's RNG, which no seed makes equal to the CPU's.
        clip.to(device).train(not {"image_tower", "text_tower"}.intersection(architecture.custom_components))
        images, texts = _make_random_inputs(clip, architecture)

        def compute_embeddings() -> list[Tensor]:
            return [clip.encode_images(images), clip.encode_texts(texts)]

        outputs = {"augmentation": [_augment_random_images(device)]}
        if dtype := AUTOCAST_DTYPES.get(step.precision):
            with torch.random.fork_rng(devices=[]):  # the float32 steps use the same dropout masks
                _, outputs["mixed precision"] = _run_steps(
                    copy.deepcopy(clip), images, texts, architecture, step, dtype
                )
        outputs["forward pass"], outputs["gradients"] = _run_steps(clip, images, texts, architecture, step)
        with torch.no_grad():
            clip.eval()
            outputs["evaluation"] = compute_embeddings()
            buffer = io.BytesIO()
            torch.save(clip.state_dict(), buffer)
            outputs["optimizer step"] = _compute_optimizer_updates(clip, optimizer_config)
            clip.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True))
            outputs["save and reload"] = compute_embeddings()
    return outputs


def _augment_random_images(device: torch.device) -> Tensor:
    augmentation = Augmentation(flip=True, rotate=True, min_crop=0.3, shrink=0.2, jitter=0.2, resolutions=[0.5])
    rng = np.random.default_rng(0)
    pixels = torch.from_numpy(rng.integers(256, size=(BATCH_SIZE, 48, 48, 3), dtype=np.uint8))
    transforms = augmentation.sample_transforms(rng.random((BATCH_SIZE, RANDOM_VALUES_PER_IMAGE)), 0, 0.25, 48)
    pixels, indices, transforms = devices.move_in_one_copy((pixels, torch.randperm(BATCH_SIZE), transforms), device)
    return transforms.apply(pixels[indices]) - 127.5


def _run_steps(
    clip: CLIP,
    images: Tensor,
    texts: Tensor,
    architecture: Architecture,
    step: StepSettings,
    dtype: torch.dtype | None = None,
) -> tuple[list[Tensor], list[Tensor]]:
    """Run a forward and a backward pass at each training resolution. Return the embeddings and the summed gradients."""
    device, embeddings, mixup_lambda = clip.logit_scale.device, [], 0.25 * step.uses_mixup
    for resolution in step.resolutions:
        size = round(images.shape[1] * resolution)
        batch = images[:, :size, :size] if resolution < 1 else images
        if mixup_lambda:  # mixup consumes one extra image at the start
            batch = Transforms(mixup_lambda=mixup_lambda).apply(torch.cat([batch[-1:], batch]))
        batch, text_batch, ids = devices.move_in_one_copy([batch, texts, torch.arange(len(texts))], device)
        with torch.autocast(device.type, dtype, enabled=dtype is not None):
            embeddings += [clip.encode_images(batch), clip.encode_texts(text_batch)]
        targets = build_mixup_targets(build_positive_mask(ids, ids[None])[0], mixup_lambda)
        LOSSES[architecture.loss](clip.compute_logits(*embeddings[-2:]), targets).backward()
    return embeddings, [torch.zeros_like(p) if p.grad is None else p.grad for p in _get_trainable_parameters(clip)]


def _get_trainable_parameters(clip: CLIP) -> list[nn.Parameter]:
    return [parameter for parameter in clip.parameters() if parameter.requires_grad]


def _compute_optimizer_updates(clip: CLIP, config: OptimizerConfig) -> list[Tensor]:
    """Step on random gradients, since AdamW would amplify the rounding error of real near-zero ones."""
    parameters = _get_trainable_parameters(clip)
    initial_values = [parameter.clone() for parameter in parameters]
    for parameter in parameters:
        parameter.grad = torch.empty_like(parameter).copy_(torch.randn(parameter.shape))
    MuonAdamW(build_parameter_groups(clip, clip, config), lr=0.01).step()
    return [parameter - initial for parameter, initial in zip(parameters, initial_values, strict=True)]


def _make_random_inputs(clip: CLIP, architecture: Architecture) -> tuple[Tensor, Tensor]:
    batch_size = BACKBONE_BATCH_SIZE if get_backbones(clip) else BATCH_SIZE
    size, words = clip.image_tower.preprocessing.size, get_example_words(architecture.vocabulary)
    pixels = F.interpolate(255 * torch.rand(batch_size, 3, 6, 6), size, mode="bilinear").permute(0, 2, 3, 1).byte()
    texts = [" ".join(words[i] for i in torch.randint(len(words), (2 + index,))) for index in range(batch_size)]
    return clip.image_tower.prepare(pixels), clip.text_tower.prepare(texts)
