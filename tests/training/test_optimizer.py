from collections import defaultdict

import pytest
import torch
from torch import nn

from clipmini import devices
from clipmini.factory import build_clip
from clipmini.model.config import Architecture, ImageTowerConfig, TextTowerConfig
from clipmini.training.muon import apply_muon_step, orthogonalize_matrices
from clipmini.training.optimizer import MuonAdamW, OptimizerConfig, build_parameter_groups


def make_clip():
    torch.manual_seed(0)
    return build_clip(Architecture(ImageTowerConfig(stem=[8], depth=1), TextTowerConfig(depth=1), 8, 16, ["a"]))


def test_parameter_groups_follow_roles_and_cover_all_parameters():
    clip = make_clip()
    clip.extra = nn.Linear(4, 4)  # as a subclass might add
    config = OptimizerConfig(0.1, word_lr_scale=50, muon_lr_scale=5, muon_weight_decay=0.5, text_muon_share=0.2)
    groups = MuonAdamW(build_parameter_groups(clip, clip, config), lr=0.01).param_groups
    actual = {name: (g["lr"], g["weight_decay"], g["muon"]) for g in groups for name in g["param_names"]}
    assert sorted(name for group in groups for name in group["param_names"]) == sorted(dict(clip.named_parameters()))
    plain, undecayed = (0.01, 0.1, False), (0.01, 0, False)
    expected = {
        "logit_scale": undecayed,
        "extra.weight": plain,
        "image_tower.position_embedding": plain,
        "image_tower.stem.0.0.weight": plain,
        "image_tower.stem.0.2.weight": undecayed,
        "image_tower.stem.2.0.weight": (0.05, 0.5, True),
        "image_tower.transformer.projection.weight": plain,
        "text_tower.token_embedding.weight": (0.5, 0, False),
        "text_tower.transformer.blocks.0.query.weight": (0.01, 0.5, True),
        "text_tower.transformer.blocks.0.query.bias": undecayed,
    }
    assert {name: actual[name] for name in expected} == expected


def test_fused_optimizer_matches_adamw():
    fused, plain = make_clip(), make_clip()
    optimizers = [
        MuonAdamW(build_parameter_groups(fused, fused, OptimizerConfig(weight_decay=0)), 0.01),
        torch.optim.AdamW(plain.parameters(), 0.01, (0.9, 0.99), weight_decay=0, foreach=False),
    ]
    for _ in range(3):
        for one, other in zip(fused.parameters(), plain.parameters(), strict=True):
            one.grad = other.grad = torch.randn_like(one)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(fused.state_dict(), plain.state_dict())


@pytest.mark.parametrize("shape", [(2, 8, 24), (2, 24, 8)])
def test_orthogonalization_equalizes_singular_values(shape):
    torch.manual_seed(0)
    values = torch.linalg.svdvals(orthogonalize_matrices(torch.randn(shape) * torch.logspace(0, 1, shape[2])))
    assert 0.6 < values.min() <= values.max() < 1.3


@pytest.mark.parametrize("is_accelerator", [False, True])
def test_batched_muon_step_equals_one_matrix_at_a_time(monkeypatch, is_accelerator):
    monkeypatch.setattr(devices, "is_asynchronous", lambda _: is_accelerator)
    monkeypatch.setattr(devices, "has_fast_bfloat16", lambda _: False)
    torch.manual_seed(0)
    shapes = [(8, 8), (8, 8), (32, 8), (8, 3, 2, 2), (16, 2, 2, 2), (4, 20)]
    parameters, expected = [torch.zeros(shape) for shape in shapes], []
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
        update = orthogonalize_matrices(parameter.grad.flatten(1)[None])[0]
        expected.append(-0.1 * max(1, len(update) / update.shape[1]) ** 0.5 * update.reshape(parameter.shape))
    apply_muon_step(parameters, defaultdict(dict), lr=0.1, weight_decay=0)
    torch.testing.assert_close(parameters, expected, atol=1e-4, rtol=0)
