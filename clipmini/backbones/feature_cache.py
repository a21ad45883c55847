"""Backbone features, cached by the content of each image or text."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clipmini.backbones.base import Backbone
from clipmini.io.cached_tensors import CachedTensors
from clipmini.model.tower import Indexable

HASH_BATCH_SIZE = 256


def get_image_features(backbone: Backbone, images: Indexable, description: str) -> CachedTensors:
    """Return the features of decoded `images`. They are keyed by pixels, so all commands share them."""
    names = [digest.tobytes().hex() for digest in _hash_pixels(images).numpy()]
    return _get_features(backbone, names, images.__getitem__, description)


def get_text_features(backbone: Backbone, texts: Sequence[str], description: str) -> CachedTensors:
    return _get_features(backbone, texts, lambda indices: [texts[index] for index in indices], description)


def _get_features(
    backbone: Backbone, names: Sequence[str], get_items: Callable[[list[int]], Any], description: str
) -> CachedTensors:
    def extract_batch(indices: list[int]) -> Iterable[tuple[int, Tensor]]:
        return zip(indices, backbone.extract_features(get_items(indices)), strict=True)

    shape, dtype = backbone.feature_shape, backbone.feature_dtype
    features = CachedTensors("features", backbone.get_fingerprint(), names, shape, dtype)
    features.compute_missing(extract_batch, backbone.batch_size, description)
    return features


def _hash_pixels(images: Indexable) -> Tensor:
    """Return (N, 32) SHA-256 digests. Those of cached images are cached too, so that a later run reads no pixels."""

    def hash_batch(indices: Iterable[int]) -> np.ndarray:
        return np.array([list(hashlib.sha256(image.tobytes()).digest()) for image in images[indices].numpy()], np.uint8)

    if not isinstance(images, CachedTensors):
        return torch.from_numpy(hash_batch(range(len(images))))
    digests = CachedTensors("hashes", "pixels", map(bytes.hex, images.keys), (32,), torch.uint8)
    digests.compute_missing(lambda indices: zip(indices, hash_batch(indices), strict=True), HASH_BATCH_SIZE)
    return digests.read_all()
