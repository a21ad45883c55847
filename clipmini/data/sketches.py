"""Image sketches: 32 numbers that recognize an image after a metadata edit, resize, recompression or mirroring.

A sketch is a fixed random projection of a 16 x 16 thumbnail, so distances between sketches estimate RMS pixel
differences. Checkpoints store sketches, so the projection must never change.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from clipmini.io.cached_tensors import CachedTensors

THUMBNAIL_SIZE, SKETCH_DIM = 16, 32
MIN_IMAGE_SIZE = 32  # images decoded at a smaller size give sketches that depend on that size
# The largest RMS difference between copies: a fraction of the image's standard deviation, plus gray levels.
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 0.08, 0.1
MAX_DISTANCES_PER_CHUNK = 1 << 23


def compute_sketches(pixels: CachedTensors, hashes: Sequence[str]) -> Tensor:
    """Return (N, SKETCH_DIM + 1) float16 rows for (N, H, W, 3) `pixels`: the sketch, then the standard deviation."""
    feature_count = 3 * THUMBNAIL_SIZE**2
    random_bytes = np.frombuffer(hashlib.shake_128(b"image sketch").digest(feature_count * SKETCH_DIM // 2), np.uint8)
    projection = torch.from_numpy(random_bytes % 2 * 2.0 - 1).float().view(feature_count, -1)
    projection /= math.sqrt(projection.numel())

    def compute_rows(indices: list[int]) -> Iterator[tuple[int, Tensor]]:
        images = F.interpolate(pixels[indices].permute(0, 3, 1, 2), THUMBNAIL_SIZE, mode="bilinear", antialias=True)
        images = images.float() - 127.5
        # Mirroring preserves the symmetric part and negates the antisymmetric part.
        parts = [(images + sign * images.flip(3)).flatten(1) / 2 @ projection for sign in (1, -1)]
        deviations = images.var((2, 3)).mean(1, keepdim=True).sqrt()
        return zip(indices, torch.cat([*parts, deviations], 1).half(), strict=True)

    sketches = CachedTensors("sketches", pixels.namespace, hashes, (SKETCH_DIM + 1,), torch.float16)
    with torch.autocast("cpu", enabled=False):
        sketches.compute_missing(compute_rows, pixels.rows_per_batch)
    return sketches.read_all()


def find_copies(queries: Tensor, references: Tensor, mirrored: bool) -> Tensor:
    """Return, for each query sketch, the index of the reference that it (or its mirror image) copies, or -1."""
    if not (len(queries) and len(references)):
        return torch.full((len(queries),), -1)
    tolerances = RELATIVE_TOLERANCE * queries[:, -1] + ABSOLUTE_TOLERANCE
    queries, references = queries[:, :-1].float(), references[:, :-1].float()
    if mirrored:
        queries[:, SKETCH_DIM // 2 :] *= -1
    chunks = queries.split(max(1, MAX_DISTANCES_PER_CHUNK // len(references)))
    nearest = torch.cat([torch.cdist(chunk, references).argmin(1) for chunk in chunks])
    return nearest.where((queries - references[nearest]).norm(dim=1) <= tolerances, -1)
