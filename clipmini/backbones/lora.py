"""Low-rank adaptation (LoRA, Hu et al. 2021) of linear layers in a frozen model.

The base model is outside the module tree, so the adapters are kept apart from it and attached for each forward pass.
"""

import hashlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from clipmini.model.ops import Linear

_ATTACHMENT_LOCK = threading.Lock()  # two threads' hooks on one model would apply each adapter twice


class LoraAdapter(nn.Module):
    """Adds `up(down(x))` to a linear layer's output. `up` starts at zero, so training starts from the base model."""

    def __init__(self, out_features: int, in_features: int, rank: int) -> None:
        super().__init__()
        self.down, self.up = Linear(in_features, rank, bias=False), Linear(rank, out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def add_to_output(self, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        """A forward hook for the adapted layer."""
        return output + self.up(self.down(*inputs))


class LoraAdapters(nn.ModuleDict):
    """One adapter for each linear layer in `weight_shapes`, which is keyed by the layer's name in the base model."""

    def __init__(self, weight_shapes: Mapping[str, Sequence[int]], rank: int) -> None:
        super().__init__()
        self.layer_names = list(weight_shapes)
        for name, (out_features, in_features) in weight_shapes.items():
            self[name.replace(".", "_")] = LoraAdapter(out_features, in_features, rank)

    def get_fingerprint(self) -> list[str]:
        """Return a hash of the weights, or nothing while they leave the base model's outputs unchanged."""
        if not any(weight.any() for name, weight in self.named_parameters() if name.endswith("up.weight")):
            return []
        weights = nn.utils.parameters_to_vector(self.parameters()).detach().cpu()
        return [*self.layer_names, hashlib.sha256(weights.numpy().tobytes()).hexdigest()]

    @contextmanager
    def attach_to(self, model: nn.Module) -> Iterator[None]:
        """Apply the adapters to the layers of `model` within the context."""
        with _ATTACHMENT_LOCK, ExitStack() as stack:
            for layer, adapter in self._pair_with_layers(model):
                stack.enter_context(layer.register_forward_hook(adapter.add_to_output))
            yield

    @torch.no_grad()
    def merge_into(self, model: nn.Module) -> None:
        """Add the low-rank updates to the weights of `model`, which then needs no adapters."""
        for layer, adapter in self._pair_with_layers(model):
            update = adapter.up.weight @ adapter.down.weight
            layer.weight = nn.Parameter(layer.weight + update.to(layer.weight), requires_grad=False)

    def _pair_with_layers(self, model: nn.Module) -> Iterator[tuple[Any, Any]]:
        return zip(map(model.get_submodule, self.layer_names), self.values(), strict=True)
