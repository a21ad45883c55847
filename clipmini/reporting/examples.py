"""The example queries that the figures and the report's page show."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from clipmini.data.split import Split
from clipmini.evaluation.retrieval import Retrieval, RetrievalDirection
from clipmini.io.discovery import ImageFile
from clipmini.io.text import escape_text


class QueryResult(NamedTuple):
    """A query, one of its positives, the rank of its best positive, and the top (index, is_positive) results."""

    query: int
    positive: int
    rank: int
    top_results: list[tuple[int, bool]]


class ExampleBatch(NamedTuple):
    """A few images with one caption each. The tensors are (images, texts)."""

    images: list[int]
    texts: list[int]
    similarity: Tensor
    positive_mask: Tensor

    @property
    def normalized_similarity(self) -> Tensor:
        """The similarities, rescaled to [0, 1]."""
        return (self.similarity - self.similarity.min()) / (self.similarity.max() - self.similarity.min() + 1e-6)


class RetrievalExamples:
    """Selects examples from `retrieval`. Indices are those of its distinct images and texts."""

    def __init__(self, retrieval: Retrieval, split: Split) -> None:
        self.retrieval, self.split = retrieval, split

    def get_pixels(self, image_index: int) -> np.ndarray:
        return self.split.picture(int(self.retrieval.image_indices[image_index]))

    def get_file(self, image_index: int) -> ImageFile:
        return self.split.records[int(self.retrieval.image_indices[image_index])].image

    def get_caption(self, text_index: int) -> str:
        return escape_text(self.split.captions[int(self.retrieval.text_indices[text_index])])

    def select_queries(self, direction_name: str, count: int, worst: bool = False) -> list[QueryResult]:
        """Return `count` evenly spaced queries of `i2t` or `t2i`, or the failures with the `worst` ranks."""
        direction = self.retrieval.directions[direction_name]
        ranks = direction.ranks
        queries = ranks.argsort(descending=True, stable=True)[:count] if worst else _sample_queries(direction, count)
        queries = queries[ranks[queries] > 1] if worst else queries
        top_k = min(3 if direction_name == "i2t" else 5, len(direction.gallery))
        top_indices = (direction.queries[queries] @ direction.gallery.T).topk(top_k).indices.tolist()
        return [
            QueryResult(query, int(mask.int().argmax()), int(ranks[query]), [(i, bool(mask[i])) for i in indices])
            for query, mask, indices in zip(
                queries.tolist(), direction.get_positive_mask(queries), top_indices, strict=True
            )
        ]

    def select_batch(self, count: int = 8) -> ExampleBatch:
        direction = self.retrieval.i2t
        images = _sample_queries(direction, count)
        positive_mask = direction.get_positive_mask(images)
        texts = positive_mask.int().argmax(1)
        similarity = direction.queries[images] @ direction.gallery[texts].T
        return ExampleBatch(images.tolist(), texts.tolist(), similarity, positive_mask[:, texts])


def _sample_queries(direction: RetrievalDirection, count: int) -> Tensor:
    """Return evenly spaced indices, which are the same at every step and are not chosen by their results."""
    return torch.linspace(0, len(direction.queries) - 1, min(count, len(direction.queries))).long()
