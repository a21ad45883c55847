"""The contrastive losses, and their targets."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

LossFunction = Callable[[Tensor, Tensor], Tensor]


def compute_infonce_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return symmetric InfoNCE: each image classifies the batch's texts, and each text classifies its images.

    Both arguments are (..., images, texts). In the simplest case, `targets` is the identity.
    """
    image_to_text = compute_cross_entropy(logits, targets, dim=-1)
    text_to_image = compute_cross_entropy(logits, targets, dim=-2)
    return (image_to_text + text_to_image) / 2


def compute_cross_entropy(logits: Tensor, targets: Tensor, dim: int) -> Tensor:
    """Return the mean cross-entropy along `dim`. Multiple positives share the target in proportion to `targets`."""
    totals = targets.sum(dim, keepdim=True)  # zero for a text that is only a negative
    return -(targets / totals.clamp(min=1e-12) * F.log_softmax(logits, dim)).sum() / totals.count_nonzero()


def compute_sigmoid_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return SigLIP's loss (Zhai et al. 2023): a binary classification of every pair, summed for each image."""
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(-1).mean()


LOSSES: dict[str, LossFunction] = {"infonce": compute_infonce_loss, "sigmoid": compute_sigmoid_loss}


def build_positive_mask(image_ids: Tensor, caption_ids: Tensor, label_ids: Tensor | None = None) -> Tensor:
    """Mark the positive pairs. Samples that share an image or a caption are positives for each other.

    Args:
        image_ids: (B,), equal for identical images.
        caption_ids: (K, B) for K captions per image, equal for identical captions.
        label_ids: (L, B) the ids of all captions that are true of each image. Defaults to `caption_ids`.

    Returns:
        A (K, B images, B texts) boolean mask.
    """
    is_same_image = image_ids[:, None] == image_ids
    positive_mask = is_same_image.repeat(len(caption_ids), 1, 1)
    for image_caption_ids in caption_ids if label_ids is None else label_ids:
        positive_mask |= image_caption_ids[:, None] == caption_ids[:, None, :]
    return positive_mask


def build_mixup_targets(positive_mask: Tensor, mixup_lambda: float) -> Tensor:
    """Move `mixup_lambda` of each image's target to the texts of the preceding image, with which it was mixed."""
    targets = positive_mask.float()
    return targets.lerp(targets.roll(1, dims=-2), mixup_lambda) if mixup_lambda else targets


def compute_top1_accuracy(logits: Tensor, positive_mask: Tensor) -> Tensor:
    """Return how often a positive outscores every negative, over both directions. A tie is a miss."""
    positives = logits.masked_fill(~positive_mask, -torch.inf)
    negatives = logits.masked_fill(positive_mask, -torch.inf)
    hits = torch.cat([positives.amax(dim) > negatives.amax(dim) for dim in (-1, -2)], -1)
    return hits.sum() / (positive_mask.any(-1).sum() + positive_mask.any(-2).sum())
