"""The optimizer: its settings, learning rate schedule and parameter groups."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import nn

from clipmini.checkpoint.settings import require_known_names
from clipmini.errors import require, require_range
from clipmini.model.clip import CLIP
from clipmini.model.tower import ParameterRole, get_default_role
from clipmini.training.muon import apply_muon_step

LINEAR_DECAY_FRACTION = 0.7


@dataclass
class OptimizerConfig:
    """The optimizer's settings, other than the learning rate.

    Args:
        weight_decay: AdamW's weight decay. Biases, norms, token embeddings and the temperature have none.
        warmup: Warmup ratio: the fraction of the run over which the learning rate rises.
        decay: Learning rate schedule: a cosine over the whole run, or linear over its last 70%.
        word_lr_scale: Learning rate of the token embeddings, as a multiple of `lr`.
        muon_lr_scale: If set, hidden weights use Muon, at this multiple of `lr`.
        muon_weight_decay: Muon's weight decay.
        text_muon_share: Muon's learning rate in the text tower, as a multiple of that in the image tower.
        lora_lr_scale: Learning rate of the LoRA adapters, as a multiple of `lr`.
    """

    weight_decay: float = 0.05
    warmup: float = 0.05
    decay: Literal["cosine", "linear"] = "cosine"
    word_lr_scale: float = 1.0
    muon_lr_scale: float | None = None
    muon_weight_decay: float = 0.3
    text_muon_share: float = 1.0
    lora_lr_scale: float = 5.0

    def __post_init__(self) -> None:
        require_range("model.optimizer.warmup", self.warmup, 0, 1)
        require_range("model.optimizer.weight_decay", self.weight_decay, 0)
        require_range("model.optimizer.muon_weight_decay", self.muon_weight_decay, 0)

    def get_lr_factor(self, step: int, total_steps: int) -> float:
        """Return the fraction of the peak learning rate at `step`."""
        progress = step / total_steps
        warmup_factor = (step + 1) / max(1, self.warmup * total_steps)
        if self.decay == "cosine":
            return min(warmup_factor, (1 + math.cos(math.pi * progress)) / 2)
        return min(1, warmup_factor, (1 - progress) / LINEAR_DECAY_FRACTION)


def build_parameter_groups(model: nn.Module, clip: CLIP, config: OptimizerConfig) -> list[dict[str, Any]]:
    """Group the trainable parameters of `model`, which contains `clip`, by the roles that their towers assign."""
    muon_scale = config.muon_lr_scale or 0
    adamw = {"lr_scale": 1.0, "weight_decay": config.weight_decay, "muon": False}
    muon = {"lr_scale": muon_scale, "weight_decay": config.muon_weight_decay, "muon": True}
    group_options: dict[str, dict[str, Any]] = {
        "plain": adamw,
        "undecayed": adamw | {"weight_decay": 0.0},
        "words": adamw | {"weight_decay": 0.0, "lr_scale": config.word_lr_scale},
        "adapter": adamw | {"lr_scale": config.lora_lr_scale},
        "image muon": muon,
        "text muon": muon | {"lr_scale": muon_scale * config.text_muon_share},
    }
    group_names: dict[nn.Parameter, str] = {}
    for modality, tower in (("image", clip.image_tower), ("text", clip.text_tower)):
        hidden_group = f"{modality} muon" if muon_scale else "plain"
        for parameter, role in tower.parameter_roles().items():
            roles = get_args(ParameterRole)
            require(role in roles, f"The {modality} tower gives the unknown role '{role}'. The roles are {roles}.")
            group_names[parameter] = hidden_group if role == "hidden" else role

    groups = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            groups[group_names.get(parameter) or get_default_role(parameter)].append((name, parameter))
    return [
        {"name": name, "params": groups[name], **options} for name, options in group_options.items() if groups[name]
    ]


class MuonAdamW(torch.optim.AdamW):
    """One optimizer for the whole model. Groups with `muon` set use Muon, and the others use AdamW."""

    def __init__(self, groups: list[dict[str, Any]], lr: float) -> None:
        super().__init__(groups, lr, betas=(0.9, 0.99), fused=True)
        self._step_supports_amp_scaling = False  # Muon and clipping need unscaled gradients
        self.set_lr(lr)

    def set_lr(self, lr: float) -> None:
        for group in self.param_groups:
            group["lr"] = lr * group["lr_scale"]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for group in self.param_groups:
            if group["muon"]:
                apply_muon_step(group["params"], self.state, group["lr"], group["weight_decay"])
        super().step()
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore each parameter's state by name, keeping the groups that the current settings define."""
        current = self.state_dict()
        indices = _get_indices_by_name(current)
        states = {name: state_dict["state"].get(index) for name, index in _get_indices_by_name(state_dict).items()}
        require_known_names(states, indices, "optimizer parameter")
        state = {indices[name]: values for name, values in states.items() if values}
        rates = {group["name"]: group["lr"] for group in state_dict["param_groups"] if "initial_lr" in group}
        # A scheduler, which adds `initial_lr`, derives each rate from the previous one.
        groups = [group | {"lr": rates.get(group["name"], group["lr"])} for group in current["param_groups"]]
        super().load_state_dict({"state": state, "param_groups": groups})


def _get_indices_by_name(state_dict: dict[str, Any]) -> dict[str, int]:
    groups = state_dict["param_groups"]
    return {name: index for group in groups for name, index in zip(group["param_names"], group["params"], strict=True)}
