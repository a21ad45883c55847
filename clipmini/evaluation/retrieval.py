"""Retrieval metrics, as pure functions of embeddings and ground-truth pairs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from clipmini.errors import require
from clipmini.model.losses import LossFunction, build_positive_mask, compute_infonce_loss, compute_top1_accuracy

RECALL_KS = (1, 3, 5, 10)
RECALL_SUM_KS = (1, 5, 10)
GROUP_SIZE = 64
MAX_SCORES_PER_CHUNK = 1 << 22
SIGNIFICANCE_LEVEL = 0.005  # for each of six recalls, so that a random model passes about 1 time in 40
COLLAPSE_THRESHOLD = 0.99  # the mean of unit vectors has this norm only if they nearly coincide
MIN_CONCLUSIVE_IMAGES = 20


@dataclass
class RetrievalDirection:
    """Retrieval from (Q, D) `queries` into a (G, D) `gallery`. `positives` has (P, 2) query and gallery indices."""

    queries: Tensor
    gallery: Tensor
    positives: Tensor

    @cached_property
    def ranks(self) -> Tensor:
        """The 1-based rank of each query's best positive. Ties count against the model."""
        ranks = torch.empty(len(self.queries), dtype=torch.long)
        for indices in torch.arange(len(self.queries)).split(max(1, MAX_SCORES_PER_CHUNK // len(self.gallery))):
            scores = self.queries[indices] @ self.gallery.T
            positive_mask = self.get_positive_mask(indices)
            best_positive = scores.masked_fill(~positive_mask, -torch.inf).amax(1, keepdim=True)
            ranks[indices] = 1 + ((scores >= best_positive) & ~positive_mask).sum(1)
        return ranks

    def get_positive_mask(self, query_indices: Tensor) -> Tensor:
        """Return a (len(query_indices), G) boolean mask. The indices must be distinct."""
        rows = torch.full((len(self.queries),), -1).index_put((query_indices,), torch.arange(len(query_indices)))
        query, positive = self.positives[rows[self.positives[:, 0]] >= 0].T
        mask = torch.zeros(len(query_indices), len(self.gallery), dtype=torch.bool)
        mask[rows[query], positive] = True
        return mask

    def compute_recall(self, k: int) -> float:
        """Return R@k: the fraction of queries with any positive in the top `k`."""
        return (self.ranks <= k).sum().item() / len(self.ranks)

    def compute_chance_recall(self, k: int) -> float:
        """Return the expected R@k of a random ranking."""
        positive_counts = self.positives[:, 0].bincount()[:, None]
        remaining = len(self.gallery) - torch.arange(min(k, len(self.gallery)))
        miss_probability = (1 - positive_counts / remaining).clamp(min=0).prod(1)
        return 1 - miss_probability.mean().item()


class Retrieval:
    """Retrieval over a whole split in both directions. Images or texts that share an id are one item.

    Args:
        images: (N, D) unit embeddings.
        texts: (M, D) unit embeddings, grouped by image.
        caption_to_image_index: (M,) the image that each text describes.
        image_ids: (N,) the first index with an identical image.
        caption_ids: (M,) the first index with an identical caption.
    """

    def __init__(
        self, images: Tensor, texts: Tensor, caption_to_image_index: Tensor, image_ids: Tensor, caption_ids: Tensor
    ) -> None:
        require(images.isfinite().all() and texts.isfinite().all(), "The embeddings are not finite. Lower --model.lr.")
        self.images, self.texts, self.caption_to_image_index = images, texts, caption_to_image_index
        self.image_ids, self.caption_ids = image_ids, caption_ids
        self.image_indices, image_inverse = image_ids.unique(return_inverse=True)
        self.text_indices, text_inverse = caption_ids.unique(return_inverse=True)
        # Each pair is encoded as one integer, since `unique` is much slower on rows.
        text_count = len(self.text_indices)
        pair_codes = (image_inverse[caption_to_image_index] * text_count + text_inverse).unique()
        positives = torch.stack([pair_codes // text_count, pair_codes % text_count], 1)
        self.i2t = RetrievalDirection(images[self.image_indices], texts[self.text_indices], positives)
        self.t2i = RetrievalDirection(self.i2t.gallery, self.i2t.queries, positives.flip(1))
        self.group_size = min(GROUP_SIZE, len(self.image_indices))
        self.directions = {"i2t": self.i2t, "t2i": self.t2i}

    def compute_metrics(
        self, scale: Tensor, bias: Tensor | None = None, loss: LossFunction = compute_infonce_loss
    ) -> dict[str, float]:
        """Return all logged metrics. The in-batch ones use the model's logit `scale` and `bias`, and its `loss`."""
        metrics = self._compute_in_batch_metrics(scale, 0 if bias is None else bias, loss)
        for name, direction in self.directions.items():
            metrics |= {f"{name}_r{k}": direction.compute_recall(k) for k in RECALL_KS}
            metrics[f"{name}_median_rank"] = direction.ranks.float().quantile(0.5).item()
        return metrics | {"rsum": self.compute_recall_sum()}

    def compute_recall_sum(self) -> float:
        """Return the sum of six recalls as fractions, which is at most 6."""
        return sum(direction.compute_recall(k) for direction in self.directions.values() for k in RECALL_SUM_KS)

    @property
    def has_negatives(self) -> bool:
        """Whether any text is a negative for any image. If not, every ranking is perfect."""
        return len(self.i2t.positives) < len(self.image_indices) * len(self.text_indices)

    def require_negatives(self) -> None:
        require(
            self.has_negatives,
            "Every image in this split has the same captions, so any model would score 100%. Evaluate a split with at "
            "least two classes. For unlabeled images, use `clipmini classify`.",
        )

    def describe_chance_result(self, metrics: Mapping[str, float]) -> str:
        """Return a warning with a likely cause if `metrics` are not significantly above chance, and otherwise ''."""
        if any(self._exceeds_chance(name, metrics) for name in self.directions):
            return ""
        images, texts = self.i2t.queries, self.i2t.gallery
        if not self.has_negatives:
            cause = "Every image has the same captions, so every ranking is perfect."
        elif max(images.mean(0).norm(), texts.mean(0).norm()) > COLLAPSE_THRESHOLD:
            cause = "All embeddings are nearly equal. The run was too short, or it collapsed; try a lower --model.lr."
        elif len(images) < MIN_CONCLUSIVE_IMAGES:
            cause = f"With only {len(images)} images to evaluate, even a good model may not be significantly better."
        else:
            cause = (
                "The run may be too short or its learning rate wrong, there may be too few images to learn from, "
                "or the captions may not describe them."
            )
        return f"These scores are no better than chance on this data. {cause}"

    def _exceeds_chance(self, name: str, metrics: Mapping[str, float]) -> bool:
        """Run a one-sided binomial test on each recall of the direction `name`."""
        direction = self.directions[name]
        trial_count = min(len(direction.queries), len(self.i2t.queries))  # an image's captions are correlated
        for k in RECALL_SUM_KS:
            chance, hit_count = direction.compute_chance_recall(k), round(metrics[f"{name}_r{k}"] * trial_count)
            if chance < 1:
                distribution = torch.distributions.Binomial(trial_count, torch.tensor(chance))
                log_p_value = distribution.log_prob(torch.arange(hit_count, trial_count + 1.0)).logsumexp(0)
                if math.exp(log_p_value) < SIGNIFICANCE_LEVEL:
                    return True
        return False

    @torch.no_grad()
    def _compute_in_batch_metrics(self, scale: Tensor, bias: Tensor | float, loss: LossFunction) -> dict[str, float]:
        """Return loss and accuracy in fixed groups of distinct images, so that neither depends on the batch size."""
        caption_counts = self.caption_to_image_index.bincount()
        caption_offsets = caption_counts.cumsum(0) - caption_counts
        image_count, generator = len(self.image_indices), torch.Generator().manual_seed(0)
        results = []
        for slot in range(min(5, int(caption_counts.max()))):
            order = self.image_indices[torch.randperm(image_count, generator=generator)]
            for group in order[: image_count - image_count % self.group_size].view(-1, self.group_size):
                captions = caption_offsets[group] + slot % caption_counts[group]
                logits = scale * (self.images[group] @ self.texts[captions].T)[None].to(scale.device) + bias
                mask = build_positive_mask(self.image_ids[group], self.caption_ids[None, captions]).to(scale.device)
                results.append(torch.stack([loss(logits, mask.float()), compute_top1_accuracy(logits, mask)]))
        return dict(zip(("loss", "acc"), torch.stack(results).mean(0).tolist(), strict=True))
