"""Batch construction. A training batch is a function of the seed and the step, which makes resuming exact."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from clipmini.data.augmentation import RANDOM_VALUES_PER_IMAGE, Augmentation
from clipmini.data.split import PairIndex
from clipmini.data.transforms import Transforms

EVAL_BATCH_SIZE, EVAL_CAPTION_MULTIPLE = 64, 64


class ModelInputs(NamedTuple):
    """The preprocessed images and texts of a split. Each can be indexed with an array of indices."""

    images: Any
    texts: Any


@dataclass
class LazyInputs:
    """Preprocesses `items` as they are read, for a tower whose preprocessing changes as it trains."""

    items: Any
    prepare: Callable[[Tensor], Any]

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, indices: Any) -> Tensor:
        return self.prepare(self.items[indices])[range(len(indices))]


class Step(NamedTuple):
    """A training step's index, and the run's total step count, which sets the resolution schedule."""

    number: int
    total: int


class TrainBatch(NamedTuple):
    """One process's shard of the images and texts, with the ids of the global batch of B images x K captions."""

    images: Tensor  # (B / world_size, ...)
    texts: Tensor  # (B / world_size * K, ...), grouped by image
    image_ids: Tensor  # (B,)
    caption_ids: Tensor  # (K, B)
    mixup_lambda: float = 0.0  # weight of the preceding image in each image
    label_ids: Tensor | None = None  # (L, B) for labeled data: the caption ids of all labels of each image
    positive_mask: Tensor | None = None  # (1, B, M), if `texts` are M distinct captions that all processes share

    @property
    def is_classification(self) -> bool:
        """Whether `texts` are distinct class names."""
        return self.positive_mask is not None and self.label_ids is not None


class GroundTruth(NamedTuple):
    """The indices of a batch's images and texts in their split, and which of them are positive pairs."""

    image_indices: Tensor
    image_ids: Tensor  # equal for identical images
    text_indices: Tensor
    caption_ids: Tensor  # equal for identical captions
    caption_to_image_index: Tensor


class EvalBatch(NamedTuple):
    images: Tensor
    texts: Tensor
    ground_truth: GroundTruth


def get_permutation(seed: int, epoch: int, sample_count: int) -> np.ndarray:
    return np.random.default_rng([seed, 0, epoch]).permutation(sample_count)


def stratify_permutation(permutation: np.ndarray, class_ids: np.ndarray, seed: int, epoch: int) -> np.ndarray:
    """Reorder `permutation` so that each class is evenly spaced, and so every batch has the classes in proportion."""
    by_class = permutation[class_ids[permutation].argsort(stable=True)]
    _, counts = np.unique(class_ids, return_counts=True)
    ranks = np.arange(len(by_class)) - (counts.cumsum() - counts).repeat(counts)
    phases = np.random.default_rng([seed, 2, epoch]).random(len(counts))
    return by_class[((ranks + phases.repeat(counts)) / counts.repeat(counts)).argsort(stable=True)]


@dataclass
class TrainBatches(Dataset[TrainBatch]):
    """Training batches, indexed by `Step`. A short last batch is dropped: it is easier, and a new shape for MPS.

    With `stratify`, the captions are class labels. Each batch has the classes in proportion, and every label of an
    image is a positive for it, whichever were sampled. With `text_batch_size`, the texts are the batch's distinct
    captions, followed by others as negatives.
    """

    inputs: ModelInputs
    pairs: PairIndex
    batch_size: int
    captions_per_image: int
    flatten_captions: bool
    augment: Augmentation
    seed: int
    rank: int = 0
    world_size: int = 1
    stratify: bool = False
    text_batch_size: int | None = None
    _epoch_order: tuple[int, np.ndarray] | None = None

    def __len__(self) -> int:
        """Return the number of samples in an epoch: images, or captions if flattened."""
        return len(self.pairs.caption_to_image_index if self.flatten_captions else self.pairs.caption_counts)

    @property
    def steps_per_epoch(self) -> int:
        return len(self) // self.batch_size

    def __getitem__(self, step: Step) -> TrainBatch:
        batch, get_transforms = self.sample_batch(step)
        images = self.inputs.images[batch.images.numpy()]
        return batch._replace(images=get_transforms(images.shape[1]).apply(images))

    def sample_batch(self, step: Step) -> tuple[TrainBatch, Callable[[int], Transforms]]:
        """Return the batch with indices in place of its images, and a function from their size to their transforms."""
        rng = np.random.default_rng([self.seed, 1, step.number])
        image_indices, caption_indices = self._sample_indices(step.number, rng)  # (B,) and (B, K)
        random_values = rng.random((self.batch_size, RANDOM_VALUES_PER_IMAGE))
        mixup_lambda = rng.uniform(0, 0.5) if rng.random() < self.augment.mixup else 0.0

        # Every process samples the global batch and builds its own shard, so `world_size` does not affect the batch.
        shard_size = self.batch_size // self.world_size
        start, stop = self.rank * shard_size, (self.rank + 1) * shard_size
        shard = np.arange(start - 1 if mixup_lambda else start, stop)  # mixup also needs the preceding image
        get_transforms = partial(
            self.augment.sample_transforms, random_values[shard], step.number / step.total, mixup_lambda
        )
        image_ids, caption_ids = self.pairs.image_ids[image_indices], self.pairs.caption_ids[caption_indices].T
        label_ids = self._get_label_ids(image_indices) if self.stratify else None
        text_indices, positive_mask = caption_indices[start:stop].flatten(), None
        if self.text_batch_size:
            text_ids = self._add_negatives(caption_ids.unique(), self.text_batch_size, rng)
            positive_mask = (self._get_label_ids(image_indices)[..., None] == text_ids).any(0, keepdim=True)
            text_indices = text_ids.numpy()
        images, texts = torch.from_numpy(image_indices[shard]), self.inputs.texts[text_indices]
        return TrainBatch(images, texts, image_ids, caption_ids, mixup_lambda, label_ids, positive_mask), get_transforms

    @cached_property
    def _distinct_caption_ids(self) -> np.ndarray:
        return np.unique(self.pairs.caption_ids.numpy())

    def _add_negatives(self, caption_ids: Tensor, total_count: int, rng: np.random.Generator) -> Tensor:
        """Extend the distinct `caption_ids` with random others, to `total_count` if there are that many."""
        others = np.setdiff1d(self._distinct_caption_ids, caption_ids.numpy(), assume_unique=True)
        return torch.cat(
            [caption_ids, torch.from_numpy(rng.permutation(others)[: max(0, total_count - len(caption_ids))])]
        )

    def _get_label_ids(self, image_indices: np.ndarray) -> Tensor:
        """Return (L, B) caption ids. An image with fewer than L labels repeats them."""
        slots = np.arange(self.pairs.caption_counts.max())[:, None] % self.pairs.caption_counts[image_indices]
        return self.pairs.caption_ids[torch.from_numpy(self.pairs.caption_offsets[image_indices] + slots)]

    def _get_epoch_order(self, epoch: int) -> np.ndarray:
        if (cached := self._epoch_order) and cached[0] == epoch:
            return cached[1]
        order = get_permutation(self.seed, epoch, len(self))
        if self.stratify:
            caption_ids = self.pairs.caption_ids.numpy()
            class_ids = caption_ids if self.flatten_captions else caption_ids[self.pairs.caption_offsets]
            order = stratify_permutation(order, class_ids, self.seed, epoch)
        self._epoch_order = epoch, order
        return order

    def _sample_indices(self, step: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        start = batch_index * self.batch_size
        indices = self._get_epoch_order(epoch)[start : start + self.batch_size]
        if self.flatten_captions:
            return self.pairs.caption_to_image_index[indices], indices[:, None]
        return indices, self._sample_captions(indices, rng)

    def _sample_captions(self, image_indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return (B, K) caption indices. An image's captions repeat only if it has fewer than K."""
        counts = self.pairs.caption_counts[image_indices, None]
        slots = np.arange(counts.max())
        # Sorting random keys shuffles each image's captions. The key 2 sorts its absent slots last.
        permutations = np.where(slots < counts, rng.random((len(image_indices), len(slots))), 2).argsort(1)
        positions = np.arange(min(self.captions_per_image, self.pairs.caption_counts.max()))
        return self.pairs.caption_offsets[image_indices, None] + np.take_along_axis(permutations, positions % counts, 1)


@dataclass
class EvalBatches(Dataset[EvalBatch]):
    """A split in order, in batches of `EVAL_BATCH_SIZE` images with all of their captions."""

    inputs: ModelInputs
    pairs: PairIndex

    def __len__(self) -> int:
        return math.ceil(len(self.pairs.image_ids) / EVAL_BATCH_SIZE)

    def __getitem__(self, index: int) -> EvalBatch:
        pairs = self.pairs
        image_indices = np.arange(index * EVAL_BATCH_SIZE, min((index + 1) * EVAL_BATCH_SIZE, len(pairs.image_ids)))
        caption_count = pairs.caption_counts[image_indices].sum()
        # Padding with repeats limits the number of tensor shapes. The metric counts each index once.
        padded_count = math.ceil(caption_count / EVAL_CAPTION_MULTIPLE) * EVAL_CAPTION_MULTIPLE
        text_indices = pairs.caption_offsets[image_indices[0]] + np.arange(padded_count) % caption_count
        ground_truth = GroundTruth(
            image_indices=torch.from_numpy(image_indices),
            image_ids=pairs.image_ids[torch.from_numpy(image_indices)],
            text_indices=torch.from_numpy(text_indices),
            caption_ids=pairs.caption_ids[text_indices],
            caption_to_image_index=torch.from_numpy(pairs.caption_to_image_index[text_indices]),
        )
        return EvalBatch(self.inputs.images[image_indices], self.inputs.texts[text_indices], ground_truth)
