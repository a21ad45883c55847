"""The post-hoc CCA projection (`--model.refit`), which `training/cca.py` fits after the last step.

On a few thousand images, InfoNCE soon separates the training pairs by spurious features, and rare words learn little
else. A least-squares fit to all pairs generalizes better. The rest of the model can be read without this file.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clipmini import devices
from clipmini.errors import require

# Stored models depend on these constants.
TOWER_WEIGHT = 0.5  # of the text tower's embedding, relative to the sum of the n-gram embeddings
HUBNESS_TEMPERATURE = 0.13
BIAS_COORDINATE = 0.5


class CCAProjection(nn.Module):
    """Maps each tower's (B, D) unit embeddings, with any stem statistics of the images, to new (B, D) unit embeddings.

    Attributes:
        image_mean, text_mean: (D + S,) and (D,) means of the inputs. S is the number of stem statistics, or 0.
        image_projection, text_projection: (D + S, D - 2) and (D, D - 2) projections onto the canonical directions.
        ngram_embeddings: (T, D - 2) embeddings of the words, followed by those of the frequent bigrams.
        word_ranks: (vocabulary,) each word's frequency rank among the top K, from 1; otherwise 0.
        bigram_ids: (K + 1, K + 1) the row in `ngram_embeddings` for two adjacent ranks; otherwise 0.
        image_centroids, text_centroids: (C, D - 2) k-means centroids of the training embeddings.
        mean_hubness: (2,) mean hubness of the training images, and of the training captions.
        scale: The inverse temperature for the new embeddings.
        bias: Their logit bias, in a model that was trained with the sigmoid loss.
    """

    image_mean: Tensor
    image_projection: Tensor
    image_centroids: Tensor
    text_mean: Tensor
    text_projection: Tensor
    text_centroids: Tensor
    ngram_embeddings: Tensor
    word_ranks: Tensor
    bigram_ids: Tensor
    mean_hubness: Tensor
    scale: Tensor
    bias: Tensor

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        self.register_buffers(**tensors)

    def register_buffers(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            require(name in inspect.get_annotations(CCAProjection), f"Unknown parameter 'cca.{name}'.")
            self.register_buffer(name, tensor.contiguous().clone())

    @property
    def uses_statistics(self) -> bool:
        return len(self.image_mean) > len(self.text_mean)

    def get_ngram_ids(self, input_ids: Tensor) -> Tensor:
        """Map (B, L) to (B, 2L): the words, then the bigram that ends at each. Id 0 has a zero embedding."""
        ranks = self.word_ranks[input_ids].long()
        previous_ranks = F.pad(ranks, (1, 0))[:, :-1]
        return torch.cat([input_ids, self.bigram_ids[previous_ranks, ranks].to(input_ids.dtype)], 1)

    def project_images(self, features: Tensor) -> Tensor:
        """Ignore the statistics in `features` if this projection does not use them."""
        return F.normalize((features[:, : len(self.image_mean)] - self.image_mean) @ self.image_projection)

    def project_texts(self, embeddings: Tensor, input_ids: Tensor) -> Tensor:
        ngram_ids = self.get_ngram_ids(devices.move_to_device(input_ids, embeddings.device))
        from_ngrams = F.embedding(ngram_ids, self.ngram_embeddings).sum(1)
        from_tower = (embeddings - self.text_mean) @ self.text_projection
        return F.normalize(F.normalize(from_ngrams) + TOWER_WEIGHT * F.normalize(from_tower))

    # A hub is moderately similar to everything, and displaces better matches. Each modality's penalty is paired with a
    # constant coordinate of the other, so a dot product is: similarity - image penalty - text penalty.

    def transform_images(self, features: Tensor) -> Tensor:
        projected = self.project_images(features)
        penalty = compute_hubness(projected, self.text_centroids) - self.mean_hubness[0]
        constant = torch.full_like(penalty, BIAS_COORDINATE)
        return F.normalize(torch.cat([projected, -penalty / BIAS_COORDINATE, constant], 1))

    def transform_texts(self, embeddings: Tensor, input_ids: Tensor) -> Tensor:
        projected = self.project_texts(embeddings, input_ids)
        penalty = compute_hubness(projected, self.image_centroids) - self.mean_hubness[1]
        constant = torch.full_like(penalty, BIAS_COORDINATE)
        return F.normalize(torch.cat([projected, constant, -penalty / BIAS_COORDINATE], 1))


def compute_hubness(embeddings: Tensor, centroids: Tensor) -> Tensor:
    """Return the (B, 1) soft maximum of each embedding's similarities to the other modality's `centroids`."""
    return HUBNESS_TEMPERATURE * (embeddings @ centroids.mT / HUBNESS_TEMPERATURE).logsumexp(1, keepdim=True)


def restore_cca_hook(clip: Any, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Give `clip` a projection if and only if the `state_dict` that it is loading has one."""
    prefix += "cca."
    tensors = {name.removeprefix(prefix): tensor for name, tensor in state_dict.items() if name.startswith(prefix)}
    clip.cca = CCAProjection(**tensors).to(clip.logit_scale.device) if tensors else None
