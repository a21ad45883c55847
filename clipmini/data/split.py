"""One split of a dataset: its images, their captions, and which pairs are positive."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from clipmini.data.records import Record
from clipmini.data.sketches import MIN_IMAGE_SIZE, compute_sketches
from clipmini.errors import require
from clipmini.io.cache import hash_values
from clipmini.io.cached_tensors import CachedTensors
from clipmini.io.image_cache import decode_images
from clipmini.io.preprocessing import PreprocessingConfig


@dataclass
class PairIndex:
    """The positive pairs of N images and M captions, as arrays that are cheap to send to a DataLoader worker.

    Attributes:
        caption_counts: (N,) the number of captions of each image.
        caption_offsets: (N,) the index of each image's first caption. An image's captions are consecutive.
        caption_to_image_index: (M,) the image that each caption describes.
        image_ids: (N,) the first index with an identical image.
        caption_ids: (M,) the first index with an identical caption.
    """

    caption_counts: np.ndarray
    caption_offsets: np.ndarray
    caption_to_image_index: np.ndarray
    image_ids: Tensor
    caption_ids: Tensor


@dataclass
class Split:
    """An ordered list of records with their decoded images.

    Attributes:
        pixels: (N, size, size, 3) uint8 images, decoded with `preprocessing`.
        uses_flickr8k_protocol: Whether evaluation treats a caption as a positive only for its own image.
    """

    name: str
    records: list[Record]
    pixels: CachedTensors
    preprocessing: PreprocessingConfig
    uses_flickr8k_protocol: bool = False

    def __len__(self) -> int:
        return len(self.records)

    @cached_property
    def hashes(self) -> list[str]:
        return [record.content_hash for record in self.records]

    @cached_property
    def captions(self) -> list[str]:
        return [caption for record in self.records for caption in record.captions]

    @cached_property
    def pairs(self) -> PairIndex:
        """The positive pairs for training."""
        counts = np.array([len(record.captions) for record in self.records])
        return PairIndex(
            caption_counts=counts,
            caption_offsets=counts.cumsum() - counts,
            caption_to_image_index=np.arange(len(self)).repeat(counts),
            image_ids=find_first_indices(self.hashes),
            caption_ids=find_first_indices(caption.casefold() for caption in self.captions),
        )

    @cached_property
    def eval_pairs(self) -> PairIndex:
        """The positive pairs for evaluation."""
        if not self.uses_flickr8k_protocol:
            return self.pairs
        return replace(self.pairs, image_ids=torch.arange(len(self)), caption_ids=torch.arange(len(self.captions)))

    def picture(self, index: int) -> np.ndarray:
        """Return the image at `index` as a (size, size, 3) uint8 array."""
        return self.pixels[[index]][0].numpy()

    def get_pixels(self, preprocessing: PreprocessingConfig) -> CachedTensors:
        """Return the images decoded with `preprocessing`."""
        if preprocessing == self.preprocessing:
            return self.pixels
        pixels, errors = decode_images([record.image for record in self.records], self.hashes, preprocessing)
        require(not errors, f"{len(errors)} images of the {self.name} split can no longer be read.")
        return pixels

    def get_sketches(self, indices: Sequence[int] | None = None) -> Tensor:
        """Return the sketches of the images at `indices`, or of all images."""
        subset = self if indices is None else self.select(indices)
        preprocessing = PreprocessingConfig(max(MIN_IMAGE_SIZE, self.preprocessing.size))
        return compute_sketches(subset.get_pixels(preprocessing), subset.hashes)

    def limit_captions(self, max_count: int) -> Self:
        """Keep at most `max_count` captions per image, chosen by hash so that their order does not matter."""
        records = [replace(r, captions=sorted(r.captions, key=hash_values)[:max_count]) for r in self.records]
        return replace(self, records=records)

    def select(self, indices: Sequence[int], name: str | None = None) -> Self:
        """Return the records at `indices`, optionally as a split with another `name`."""
        records = [self.records[index] for index in indices]
        return replace(self, name=name or self.name, records=records, pixels=self.pixels.select(indices))


def find_first_indices(items: Iterable[Hashable]) -> Tensor:
    """Return, for each item, the index of its first occurrence."""
    first_indices: dict[Hashable, int] = {}
    return torch.tensor([first_indices.setdefault(item, index) for index, item in enumerate(items)])
