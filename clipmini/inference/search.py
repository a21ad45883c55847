"""Nearest-neighbor search over images or captions, whose embeddings are cached on disk."""

import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from clipmini.data.sketches import MIN_IMAGE_SIZE, compute_sketches
from clipmini.errors import require
from clipmini.inference.encoder import Encoder
from clipmini.io import discovery
from clipmini.io.cached_tensors import CachedTensors
from clipmini.io.discovery import DirectoryListing
from clipmini.io.image_cache import decode_images
from clipmini.io.images import DECODER_VERSION, ImageDecodeError, ImageInput, load_image
from clipmini.io.preprocessing import PreprocessingConfig

log = logging.getLogger(__name__)
IMAGES_PER_COMMIT, TEXTS_PER_COMMIT = 128, 2048


class Match(NamedTuple):
    """An image path or a caption, and its cosine similarity to the query."""

    item: str
    score: float


@dataclass
class Gallery:
    """A search index in which `items[i]` has the unit embedding `embeddings[i]`."""

    model: Encoder
    items: list[str]
    embeddings: Tensor
    holds_paths: bool = False
    skipped: dict[Path, str] = field(default_factory=dict)  # the reason that each other file was not indexed

    def search_text(self, text: str, top_k: int = 5) -> list[Match]:
        """Return the best matches for `text`. Unknown words are logged, and a text with no known word is refused."""
        self.model.require_known_word(text)
        if warning := self.model.describe_unknown_words(text):
            log.warning(warning)
        return self.search_embedding(self.model.encode_texts([text])[0], top_k)

    def search_image(self, image: ImageInput, top_k: int = 5) -> list[Match]:
        """Return the best matches for a path, a Pillow image or a NumPy array. A file is not its own match."""
        [query] = self.model.encode_pixels(self.model.decode_images([image]), for_search=True)
        require(top_k > 0, f"top_k is {top_k}, but must be at least 1.")
        own_path = os.path.realpath(Path(image).expanduser()) if isinstance(image, str | PathLike) else None
        matches = self.search_embedding(query, top_k + 1)
        return [match for match in matches if not (self.holds_paths and os.path.realpath(match.item) == own_path)][
            :top_k
        ]

    def search_embedding(self, query: Tensor, top_k: int) -> list[Match]:
        require(top_k > 0, f"top_k is {top_k}, but must be at least 1.")
        scores, indices = (self.embeddings @ query).topk(min(top_k, len(self.items)))
        return [Match(self.items[index], score) for index, score in zip(indices.tolist(), scores.tolist(), strict=True)]


def image_gallery(model: Encoder, folder: str | PathLike[str]) -> Gallery:
    """Index every image under `folder`. Only uncached images are encoded; unreadable ones are logged and skipped."""
    paths, embeddings, skipped = embed_directory(model, Path(folder).expanduser(), for_search=True)
    return Gallery(model, paths, embeddings.read_all(), holds_paths=True, skipped=skipped)


def caption_gallery(model: Encoder, captions: Sequence[str]) -> Gallery:
    """Index the distinct `captions`."""
    require(len(captions), "There are no captions to search.")
    distinct = list(dict.fromkeys(captions))
    return Gallery(model, distinct, embed_captions(model, distinct).read_all())


def embed_directory(model: Encoder, root: Path, for_search: bool) -> tuple[list[str], CachedTensors, dict[Path, str]]:
    """Return the readable images under `root`, which may be one file, their embeddings, and the skipped files."""
    listing = DirectoryListing([root], {}, {}) if root.is_file() else discovery.list_files(root)
    paths = [root] if root.is_file() else list(filter(discovery.is_image, listing.files))
    _, hashes, errors = discovery.hash_files(root, paths)

    def decode_image(index: int) -> np.ndarray | None:
        try:
            return None if index in errors else load_image(paths[index], model.preprocessing)
        except ImageDecodeError as error:
            errors[index] = str(error)
            return None

    def embed_batch(indices: list[int]) -> Iterable[tuple[int, Tensor]]:
        arrays = zip(indices, discovery.map_in_threads(decode_image, indices), strict=True)
        if not (decoded := {index: array for index, array in arrays if array is not None}):
            return []
        pixels = torch.from_numpy(np.stack(list(decoded.values())))
        return zip(decoded, model.encode_pixels(pixels, for_search=for_search), strict=True)

    embeddings = _open_embeddings(model, model.get_fingerprint("image", for_search), hashes)
    valid_indices = embeddings.compute_missing(embed_batch, IMAGES_PER_COMMIT, "Encoding images")
    errors_by_hash = {hashes[index]: reason for index, reason in errors.items()}  # only one of several copies is tried
    skipped = listing.unreadable | listing.skipped
    for index in sorted(set(range(len(paths))).difference(valid_indices)):
        skipped[paths[index]] = errors.get(index) or errors_by_hash[hashes[index]]
    discovery.log_skipped_files(skipped)
    require(valid_indices, f"There are no readable images in {root}. Give --images a directory of photos.")
    return [str(paths[index]) for index in valid_indices], embeddings.select(valid_indices), skipped


def embed_captions(model: Encoder, captions: Sequence[str]) -> CachedTensors:
    def embed_batch(indices: list[int]) -> Iterable[tuple[int, Tensor]]:
        return zip(indices, model.encode_texts([captions[index] for index in indices], warn=False), strict=True)

    model.warn_about_dropped_words(captions)
    embeddings = _open_embeddings(model, model.get_fingerprint("text"), captions)
    embeddings.compute_missing(embed_batch, TEXTS_PER_COMMIT, "Encoding captions")
    return embeddings


def find_trained_files(model: Encoder, root: Path, paths: Sequence[Path]) -> list[bool]:
    """Return whether the model has trained on each of the image files `paths` under `root`, or on a copy."""
    images, hashes, _ = discovery.hash_files(root, paths)

    def get_sketches(indices: list[int]) -> Tensor:
        config = PreprocessingConfig(max(MIN_IMAGE_SIZE, model.checkpoint.architecture.image_size))
        selected_hashes = [hashes[index] for index in indices]
        pixels, _ = decode_images([images[index] for index in indices], selected_hashes, config)
        return compute_sketches(pixels, selected_hashes)

    return model.checkpoint.provenance.find_trained_images(hashes, get_sketches)


def _open_embeddings(model: Encoder, fingerprint: str, names: Sequence[str]) -> CachedTensors:
    return CachedTensors("embeddings", (fingerprint, DECODER_VERSION), names, (model.clip.embed_dim,), torch.float32)
