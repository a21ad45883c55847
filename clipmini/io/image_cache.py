"""Decoded images, cached by content hash."""

import io
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from clipmini.io.cached_tensors import CachedTensors
from clipmini.io.discovery import ImageFile, map_in_threads
from clipmini.io.images import DECODER_VERSION, ImageDecodeError, load_image
from clipmini.io.preprocessing import PreprocessingConfig


def decode_images(
    images: Sequence[ImageFile], hashes: Sequence[str], config: PreprocessingConfig
) -> tuple[CachedTensors, dict[str, str]]:
    """Return (N, size, size, 3) uint8 pixels, and an error message for each hash that could not be decoded.

    Errors are not cached, since they may depend on the machine, such as a missing HEIF decoder.
    """
    shape = (config.size, config.size, 3)
    pixels = CachedTensors("decoded images", (DECODER_VERSION, config), hashes, shape, torch.uint8)
    errors = {}

    def decode_image(index: int) -> np.ndarray | None:
        try:
            return load_image(io.BytesIO(images[index].read_bytes()), config)
        except (OSError, ValueError, ImageDecodeError) as error:
            errors[hashes[index]] = getattr(error, "strerror", None) or str(error)
            return None

    def decode_batch(indices: list[int]) -> Iterator[tuple[int, np.ndarray]]:
        for index, array in zip(indices, map_in_threads(decode_image, indices), strict=True):
            if array is not None:
                yield index, array

    pixels.compute_missing(decode_batch, min(1024, max(8, pixels.rows_per_batch)), "Decoding images")
    return pixels, errors
