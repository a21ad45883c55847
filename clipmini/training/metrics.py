"""Collecting a split's embeddings from all batches and processes, and naming the logged metrics."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from clipmini.data.batches import GroundTruth
from clipmini.data.labels import ClassSet
from clipmini.data.split import Split, find_first_indices
from clipmini.evaluation.classification import Classification
from clipmini.evaluation.retrieval import Retrieval
from clipmini.model.clip import CLIP

TIE_TOLERANCE = 1e-6


class RetrievalMetric(Metric):
    """Accumulates embeddings. An index that is repeated, by padding or by uneven sharding, counts once."""

    full_state_update = False

    def __init__(self) -> None:
        super().__init__()
        for name in ("images", "texts", *GroundTruth._fields):
            self.add_state(name, default=[], dist_reduce_fx="cat")

    def update(self, images: Tensor, texts: Tensor, ground_truth: GroundTruth) -> None:
        for name, values in {"images": images, "texts": texts, **ground_truth._asdict()}.items():
            getattr(self, name).append(values.to(images.device))

    def compute(self) -> Retrieval:
        image_indices, first_images = _find_unique(self._get_state("image_indices"))
        _, first_texts = _find_unique(self._get_state("text_indices"))
        return Retrieval(
            self._get_state("images")[first_images],
            self._get_state("texts")[first_texts],
            torch.searchsorted(image_indices, self._get_state("caption_to_image_index")[first_texts]),
            find_first_indices(self._get_state("image_ids")[first_images].tolist()),
            find_first_indices(self._get_state("caption_ids")[first_texts].tolist()),
        )

    def _get_state(self, name: str) -> Tensor:
        return dim_zero_cat(getattr(self, name)).cpu()


def _find_unique(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sorted unique `values`, and the index of the first occurrence of each."""
    unique_values, first_indices = np.unique(values.numpy(), return_index=True)
    return torch.from_numpy(unique_values), torch.from_numpy(first_indices)


def classify_embeddings(clip: CLIP, image_embeddings: Tensor, split: Split, classes: ClassSet) -> Classification:
    """Classify the embeddings of `split`, or of a prefix of it, among all `classes`."""
    with torch.autocast(clip.logit_scale.device.type, enabled=False):
        inputs = clip.text_tower.prepare_all(classes.captions)  # through the feature cache
        similarities = image_embeddings @ clip.encode_texts(inputs[torch.arange(len(inputs))]).cpu().T
    return Classification(classes.names, similarities, classes.build_targets(split.records[: len(image_embeddings)]))


def compute_swap_accuracy(
    clip: CLIP, retrieval: Retrieval, captions: list[str], get_swaps: Callable[[str], list[str]]
) -> float:
    """Return how often an image prefers its caption to a false one with the same words. A tie counts as half."""
    swaps = [(index, swap) for index in range(len(retrieval.texts)) for swap in get_swaps(captions[index])]
    indices = torch.tensor([index for index, _ in swaps])
    with torch.autocast(clip.logit_scale.device.type, enabled=False):
        negatives = clip.encode_texts(clip.text_tower.prepare([swap for _, swap in swaps])).cpu()
    images = retrieval.images[retrieval.caption_to_image_index[indices]]
    margins = (images * (retrieval.texts[indices] - negatives)).sum(1)
    return torch.where(margins.abs() < TIE_TOLERANCE, 0.5, (margins > 0).float()).mean().item()


def prefix_metrics(prefix: str, metrics: dict[str, float]) -> dict[str, float]:
    """Return `metrics` under their logged names, with `recall_sum`, which is `rsum` out of 600."""
    return {f"{prefix}/{name}": value for name, value in (metrics | {"recall_sum": 100 * metrics["rsum"]}).items()}
