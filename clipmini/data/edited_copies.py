"""Finding the copies in a plain directory, also after a crop, a rotation or a conversion to grayscale.

This adds to the near-duplicate search that guards the splits. That one must not merge a red and a gray object, or an
arrow and its rotation, since their captions differ.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from clipmini.data import deduplication
from clipmini.data.deduplication import BATCH_SIZE, DESCRIPTOR_SIZE, UnionFind
from clipmini.data.image_comparison import THUMBNAIL_SIZE, compare_edited_images, convert_to_grayscale
from clipmini.errors import require
from clipmini.io import discovery
from clipmini.io.image_cache import decode_images
from clipmini.io.preprocessing import PreprocessingConfig

DECODE_SIZE = 64
CANDIDATES_PER_IMAGE, MIN_SIMILARITY, TREE_COUNT = 3, 0.6, 3


def find_copy_groups(directory: Path) -> list[list[Path]]:
    """Return the groups of two or more copies under `directory`. Unreadable files are logged and skipped."""
    require(directory.is_dir(), f"--images is {directory}, but must be a directory.")
    listing = discovery.list_files(directory)
    paths = sorted(filter(discovery.is_image, listing.files))
    files, hashes, read_errors = discovery.hash_files(directory, paths)
    indices_by_hash = {content_hash: index for index, content_hash in enumerate(hashes) if index not in read_errors}
    unique_files = [files[index] for index in indices_by_hash.values()]
    pixels, decode_errors = decode_images(unique_files, list(indices_by_hash), PreprocessingConfig(DECODE_SIZE))
    errors = {path: read_errors.get(index) or decode_errors.get(hashes[index]) for index, path in enumerate(paths)}
    discovery.log_skipped_files(listing.unreadable | listing.skipped | {path: e for path, e in errors.items() if e})
    rows = {content_hash: row for row, content_hash in enumerate(indices_by_hash) if content_hash not in decode_errors}
    require(rows, f"There are no readable images in {directory}. Give --images a directory of photos.")

    thumbnails = deduplication.compute_thumbnails(list(rows), pixels.select(rows.values())).read_all()
    copies = UnionFind(len(thumbnails))
    for first, second in _find_copy_pairs(thumbnails):
        copies.union(first, second)
    group_ids = {content_hash: copies.find(index) for index, content_hash in enumerate(rows)}
    groups = defaultdict(list)
    for path, content_hash in zip(paths, hashes, strict=True):
        if not errors[path]:
            groups[group_ids[content_hash]].append(path)
    return [group for group in groups.values() if len(group) > 1]


def _find_copy_pairs(thumbnails: Tensor) -> Iterator[tuple[int, int]]:
    count = len(thumbnails)
    pixel_indices = torch.arange(THUMBNAIL_SIZE**2).view(THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    permutations = _list_orientations(pixel_indices).flatten(1)  # (8, pixels)

    def get_oriented_thumbnails(rows: Tensor) -> Tensor:
        images = thumbnails[rows % count]
        return images.flatten(2).take_along_dim(permutations[rows // count, None], 2).view_as(images)

    for rows in _find_candidates(thumbnails).split(BATCH_SIZE):
        if len(rows):
            yield from (rows[compare_edited_images(*map(get_oriented_thumbnails, rows.T))] % count).tolist()


def _list_orientations(images: Tensor) -> Tensor:
    """Map (..., H, W) to (8, ..., H, W): four rotations, each with and without mirroring."""
    return torch.stack([view.rot90(turns, (-2, -1)) for view in (images, images.flip(-1)) for turns in range(4)])


def _find_candidates(thumbnails: Tensor) -> Tensor:
    """Return (P, 2) rows, `orientation * len(thumbnails) + index`, that pair each image with its most similar ones."""
    count, kernel_size = len(thumbnails), THUMBNAIL_SIZE // DESCRIPTOR_SIZE
    pooled = torch.cat([F.avg_pool2d(convert_to_grayscale(x), kernel_size) for x in thumbnails.split(BATCH_SIZE)])
    descriptors = _list_orientations(pooled).flatten(0, 1).flatten(1)
    descriptors = F.normalize(descriptors - descriptors.mean(1, keepdim=True))
    rows, similarities = deduplication.find_approximate_neighbors(
        descriptors, CANDIDATES_PER_IMAGE, TREE_COUNT, MIN_SIMILARITY
    )
    rows = rows[similarities.argsort(descending=True, stable=True)]
    rows = rows[rows[:, 0] % count != rows[:, 1] % count]

    def drop_repeated_pairs(rows: Tensor, indices: Tensor) -> Tensor:
        _, first_occurrences = np.unique((indices[:, 0] * count + indices[:, 1]).numpy(), return_index=True)
        return rows[torch.from_numpy(np.sort(first_occurrences))]

    rows = drop_repeated_pairs(rows, rows % count)  # keeps the best orientations of each ordered pair
    queries, order = (rows[:, 0] % count).sort(stable=True)
    ranks = torch.arange(len(queries)) - torch.searchsorted(queries, queries)
    rows = rows[order[ranks < CANDIDATES_PER_IMAGE]]
    return drop_repeated_pairs(rows, (rows % count).sort(1).values)
