"""Device selection, and every choice that depends on the device."""

import ctypes
import platform

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from clipmini.errors import ClipminiError

CPU_CAPABILITIES = torch.cpu.get_capabilities()
USES_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"  # ATEN_CPU_CAPABILITY can disable it
IS_AMD_AVX512 = "AMD" in CPU_CAPABILITIES.get("cpu_name", "") and USES_AVX512


def select_device(name: str = "auto") -> torch.device:
    """Return the device `name` or, for `auto`, the first of CUDA, MPS and CPU that can allocate a tensor."""
    if name in ("auto", "gpu"):
        availability = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
        for device_type, is_available in availability.items():
            if is_available and _can_allocate(device_type):
                return torch.device(device_type)
    if name == "auto":
        return torch.device("cpu")
    if not _can_allocate(name):
        raise ClipminiError(f"The device '{name}' is not available. Use auto, cpu, mps or cuda.")
    return torch.device(name)


def _can_allocate(name: str) -> bool:
    try:
        return torch.ones(1, device=name).item() == 1  # virtual Macs report MPS and then fail to allocate
    except RuntimeError, AssertionError, ImportError:
        return False


def has_fast_bfloat16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 hardware. Emulation is up to 140 times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and USES_AVX512 and bool(CPU_CAPABILITIES.get("avx512_bf16"))


def prefers_convolution(x: torch.Tensor) -> bool:
    """Return whether a linear layer on `x` is faster as a convolution. Autocast and the compiler have faster paths."""
    return IS_AMD_AVX512 and x.is_cpu and not torch.is_autocast_enabled("cpu") and not torch.compiler.is_compiling()


def needs_separate_bias(device: torch.device) -> bool:
    """Return whether to add a linear layer's bias separately. The fused kernel is wrong on some Apple chips."""
    return device.type == "mps"


def get_memory_format(device: torch.device) -> torch.memory_format:
    """Return the image layout. Channels-last is faster, but BatchNorm's backward pass mishandles it on MPS."""
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def move_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy `tensor` to `device`, asynchronously only on CUDA. Asynchronous copies corrupt data on MPS."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def move_in_one_copy[Collection](collection: Collection, device: torch.device) -> Collection:
    """Move the CPU tensors of a nested `collection` as one buffer, since each copy to MPS waits for all queued work."""
    tensors = [leaf for leaf in tree_leaves(collection) if isinstance(leaf, torch.Tensor)]
    tensors.sort(key=torch.Tensor.element_size, reverse=True)  # keeps each one aligned
    parts = [tensor.contiguous().flatten().view(torch.uint8) for tensor in tensors]
    moved = dict(zip(tensors, move_to_device(torch.cat(parts), device).split(list(map(len, parts))), strict=True))
    return tree_map_only(torch.Tensor, lambda x: moved[x].view(x.dtype).view(x.shape), collection)


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the CPU and `device`. `torch.manual_seed` visits every backend, which is slow for a small step."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def is_asynchronous(device: torch.device) -> bool:
    """Return whether `device` queues its work, so that reading a result blocks the CPU."""
    return device.type != "cpu"


def get_device_name(device: torch.device) -> str:
    """Return the chip's name. On a Mac, the GPU is part of the CPU's chip."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return CPU_CAPABILITIES.get("cpu_name") or platform.machine()


def retain_freed_memory() -> None:
    """Keep glibc from returning each step's large tensors to the kernel, which costs page faults in the next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 1 << 30)
