"""Recognizing a run's data on resume, and restoring its order.

Batches are sampled by index, and indices follow file names and table order. So a checkpoint stores a fingerprint that
ignores both, and the permutation from content order to the run's order.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from clipmini.data.split import Split
from clipmini.io.cache import hash_values


@dataclass
class SampleOrder:
    """The fingerprint and order of a split. The field names are checkpoint keys.

    Attributes:
        images: The rank of each image when the images are sorted by content.
        captions: The rank of each caption among its image's sorted captions.
    """

    fingerprint: str
    images: Tensor
    captions: Tensor

    @classmethod
    def from_split(cls, split: Split) -> Self:
        indices, fingerprint = _sort_by_content(split)
        caption_ranks = []
        for record in split.records:
            ranks = {caption: rank for rank, caption in enumerate(sorted(record.captions))}
            caption_ranks += [ranks[caption] for caption in record.captions]
        return cls(fingerprint, torch.tensor(indices).argsort().int(), torch.tensor(caption_ranks, dtype=torch.int32))

    def restore(self, split: Split) -> Split | None:
        """Return `split` in the stored order, or None if its contents differ."""
        indices, fingerprint = _sort_by_content(split)
        if fingerprint != self.fingerprint:
            return None
        restored = split.select([indices[rank] for rank in self.images.tolist()])
        caption_ranks = iter(self.captions.tolist())
        for index, record in enumerate(restored.records):
            captions = sorted(record.captions)
            restored.records[index] = replace(record, captions=[captions[next(caption_ranks)] for _ in captions])
        return restored


def _sort_by_content(split: Split) -> tuple[list[int], str]:
    """Return the indices in content order, and the fingerprint of the sorted contents."""
    contents = [(record.content_hash, sorted(record.captions)) for record in split.records]
    indices = sorted(range(len(split)), key=contents.__getitem__)
    return indices, hash_values([contents[index] for index in indices])
