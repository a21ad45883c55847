import math

import pytest
import torch

from clipmini.model.losses import build_positive_mask, compute_infonce_loss, compute_sigmoid_loss, compute_top1_accuracy


def compute_reference_loss(logits):
    size = len(logits)
    rows = sum(-math.log(math.exp(logits[i][i]) / sum(math.exp(x) for x in logits[i])) for i in range(size))
    columns = sum(-math.log(math.exp(logits[j][j]) / sum(math.exp(row[j]) for row in logits)) for j in range(size))
    return (rows + columns) / (2 * size)


def test_loss_matches_reference():
    logits = 3 * torch.randn(7, 7, generator=torch.Generator().manual_seed(0))
    assert compute_infonce_loss(logits, torch.eye(7)).item() == pytest.approx(compute_reference_loss(logits.tolist()))


def test_sigmoid_loss_matches_paper_with_multiple_positives():
    logits = 3 * torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(0))
    mask = build_positive_mask(torch.tensor([0, 0, 1, 2]), torch.tensor([[10, 11, 12, 12], [13, 14, 15, 16]]))
    pairs = zip(logits.flatten().tolist(), mask.flatten().tolist(), strict=True)
    log_likelihood = sum(math.log(1 / (1 + math.exp(-logit if is_match else logit))) for logit, is_match in pairs)
    assert compute_sigmoid_loss(logits, mask.float()).item() == pytest.approx(-log_likelihood / (2 * 4))
    assert compute_sigmoid_loss(torch.zeros(5, 5), torch.eye(5)).item() == pytest.approx(5 * math.log(2))


def test_loss_known_answers():
    assert compute_infonce_loss(torch.zeros(5, 5), torch.eye(5)).item() == pytest.approx(math.log(5))
    assert compute_infonce_loss(math.log(3) * torch.eye(2), torch.eye(2)).item() == pytest.approx(math.log(4 / 3))


def test_loss_matches_documented_example():
    similarity = torch.tensor([[0.8, 0.1, 0.2], [0.7, 0.5, 0.1], [0.6, 0.2, 0.4]])
    assert compute_infonce_loss(10 * similarity, torch.eye(3)).item() == pytest.approx(0.820, abs=5e-4)


def test_shared_image_or_caption_is_positive():
    matches = build_positive_mask(torch.tensor([0, 0, 1, 2]), torch.tensor([[10, 11, 12, 12]]))
    assert matches[0].int().tolist() == [[1, 1, 0, 0], [1, 1, 0, 0], [0, 0, 1, 1], [0, 0, 1, 1]]


def test_shared_caption_is_positive_in_any_slot():
    matches = build_positive_mask(torch.tensor([0, 1]), torch.tensor([[5, 6], [7, 5]]))
    assert matches.int().tolist() == [[[1, 0], [1, 1]], [[1, 1], [0, 1]]]


def test_duplicates_have_zero_gradient():
    duplicates = torch.tensor([[1.0, 1, 0], [1, 1, 0], [0, 0, 1]])
    logits = (30 * duplicates).requires_grad_()
    compute_infonce_loss(logits, duplicates).backward()
    assert logits.grad.abs().max() < 1e-6


def test_accuracy_counts_both_directions_and_ties_as_misses():
    positive_mask = torch.eye(2, dtype=torch.bool)
    assert compute_top1_accuracy(torch.tensor([[3.0, 2], [1, 1.5]]), positive_mask) == 0.75
    assert compute_top1_accuracy(torch.ones(2, 2), positive_mask) == 0
