"""Grouping of near-duplicate images: resized, recompressed or mirrored copies, and burst sequences.

Coarse descriptors propose a few neighbors per image, and only those pairs are compared in detail. The pairs are
cached, so a source that grows pays only for its new images.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from clipmini.data.image_comparison import THUMBNAIL_SIZE, DuplicateType, compare_images
from clipmini.io import cache
from clipmini.io.cached_tensors import CachedTensors
from clipmini.io.images import DECODER_VERSION

VERSION = 2  # part of the cache key: increment it when the same images would give other pairs
DESCRIPTOR_SIZE, NEIGHBOR_COUNT, MIN_SIMILARITY = 8, 6, 0.9
MAX_EXHAUSTIVE_PAIRS = 100_000_000
TREE_COUNT, LEAF_SIZE = 8, 256
MAX_BURST_LENGTH = 30
BATCH_SIZE = 512

type DuplicatePair = tuple[str, str, int]  # two content hashes and their DuplicateType


class UnionFind:
    """Disjoint sets of the indices below `count`."""

    def __init__(self, count: int) -> None:
        self.parents = list(range(count))

    def find(self, index: int) -> int:
        while self.parents[index] != index:
            self.parents[index] = self.parents[self.parents[index]]  # path halving
            index = self.parents[index]
        return index

    def union(self, first: int, second: int) -> None:
        self.parents[self.find(first)] = self.find(second)


def find_duplicate_groups(collection: str, hashes: Sequence[str], pixels: CachedTensors) -> list[int]:
    """Return, for each image, an id that it shares with its near-duplicates. `collection` is the cache key."""
    indices_by_hash = dict(sorted(zip(hashes, range(len(hashes)), strict=True)))
    unique_hashes = list(indices_by_hash)
    ranks = {content_hash: rank for rank, content_hash in enumerate(unique_hashes)}
    pairs = _get_duplicate_pairs(collection, unique_hashes, pixels.select(indices_by_hash.values()))

    def find_components(pairs: Sequence[DuplicatePair]) -> list[int]:
        components = UnionFind(len(unique_hashes))
        for first, second, _ in pairs:
            components.union(ranks[first], ranks[second])
        return list(map(components.find, range(len(unique_hashes))))

    # A very large "burst" is really different objects in front of one background.
    group_ids = find_components(pairs)
    group_sizes = Counter(group_ids)
    max_burst_length = min(MAX_BURST_LENGTH, len(unique_hashes) // 2)
    group_ids = find_components(
        [
            (first, second, duplicate_type)
            for first, second, duplicate_type in pairs
            if duplicate_type == DuplicateType.COPY or group_sizes[group_ids[ranks[first]]] <= max_burst_length
        ]
    )
    return [group_ids[ranks[content_hash]] for content_hash in hashes]


def _get_duplicate_pairs(collection: str, hashes: list[str], pixels: CachedTensors) -> list[DuplicatePair]:
    cache_key = cache.hash_values(collection, VERSION, DECODER_VERSION, pixels.shape)
    cached = cache.get_value("duplicates", cache_key) or {"seen": "", "pairs": []}
    compared_hashes, pairs, current_hashes = set(cached["seen"].split()), cached["pairs"], set(hashes)
    if any(not {first, second} <= current_hashes for first, second, _ in pairs):  # a removed image may have linked two
        compared_hashes, pairs = set(), []
    if new_indices := [index for index, content_hash in enumerate(hashes) if content_hash not in compared_hashes]:
        new_pairs = _find_duplicate_pairs(compute_thumbnails(hashes, pixels), torch.tensor(new_indices))
        pairs += [(hashes[first], hashes[second], duplicate_type) for first, second, duplicate_type in new_pairs]
        cache.set_value("duplicates", cache_key, {"seen": " ".join(hashes), "pairs": pairs})
    return pairs


def compute_thumbnails(hashes: list[str], pixels: CachedTensors) -> CachedTensors:
    def resize_batch(indices: list[int]) -> Iterator[tuple[int, Tensor]]:
        resized = F.interpolate(pixels[indices].permute(0, 3, 1, 2), THUMBNAIL_SIZE, mode="bilinear", antialias=True)
        return zip(indices, resized.contiguous(), strict=True)

    thumbnails = CachedTensors("thumbnails", pixels.namespace, hashes, (3, THUMBNAIL_SIZE, THUMBNAIL_SIZE), torch.uint8)
    thumbnails.compute_missing(resize_batch, pixels.rows_per_batch, "Looking for duplicates")
    return thumbnails


def _find_duplicate_pairs(thumbnails: CachedTensors, new_indices: Tensor) -> Iterator[tuple[int, int, int]]:
    count = len(thumbnails)
    descriptors = torch.cat(
        [_compute_descriptors(thumbnails[batch]) for batch in torch.arange(count).split(BATCH_SIZE)]
    )
    # Index count + i describes the mirror image of index i.
    descriptors = torch.cat([descriptors, descriptors.unflatten(1, (-1, DESCRIPTOR_SIZE)).flip(2).flatten(1)])
    if len(new_indices) * count <= MAX_EXHAUSTIVE_PAIRS:
        candidates, _ = _find_neighbors(
            descriptors, new_indices, torch.arange(2 * count), NEIGHBOR_COUNT, MIN_SIMILARITY
        )
    else:
        candidates, _ = find_approximate_neighbors(descriptors, NEIGHBOR_COUNT, TREE_COUNT, MIN_SIMILARITY)
    is_mirrored = (candidates[:, 0] < count) != (candidates[:, 1] < count)
    copies = UnionFind(count)
    yield from _compare_candidates(thumbnails, candidates[~is_mirrored] % count, copies, mirrored=False)
    yield from _compare_candidates(thumbnails, candidates[is_mirrored] % count, copies, mirrored=True)


def _compare_candidates(
    thumbnails: CachedTensors, candidates: Tensor, copies: UnionFind, mirrored: bool
) -> Iterator[tuple[int, int, int]]:
    """Yield the duplicates among (P, 2) `candidates`, skipping pairs that `copies` already connects."""
    count = len(thumbnails)
    pair_codes = (candidates.amin(1) * count + candidates.amax(1)).unique()
    # Shuffling connects each group early, so that few of its pairs need comparing.
    pair_codes = pair_codes[torch.randperm(len(pair_codes), generator=torch.Generator().manual_seed(0))]
    for batch in pair_codes.split(BATCH_SIZE):
        pairs = [divmod(code, count) for code in batch.tolist()]
        if not (pairs := [(first, second) for first, second in pairs if copies.find(first) != copies.find(second)]):
            continue
        firsts, seconds = (thumbnails[indices] for indices in zip(*pairs, strict=True))
        duplicate_types = compare_images(firsts, seconds.flip(3) if mirrored else seconds)
        for (first, second), duplicate_type in zip(pairs, duplicate_types, strict=True):
            if duplicate_type and copies.find(first) != copies.find(second):
                yield first, second, int(duplicate_type)
            if duplicate_type == DuplicateType.COPY:
                copies.union(first, second)


def _compute_descriptors(thumbnails: Tensor) -> Tensor:
    """Return normalized, mean-centered 8 x 8 colors, which are robust to small shifts and exposure changes."""
    pooled = F.avg_pool2d(thumbnails.float(), THUMBNAIL_SIZE // DESCRIPTOR_SIZE)
    return F.normalize((pooled - pooled.mean((2, 3), keepdim=True)).flatten(1))


def _find_neighbors(
    descriptors: Tensor, query_indices: Tensor, gallery_indices: Tensor, neighbor_count: int, min_similarity: float
) -> tuple[Tensor, Tensor]:
    """Return (P, 2) index pairs of each query with its nearest neighbors, and their (P,) similarities."""
    batches, gallery = [], descriptors[gallery_indices]
    for indices in query_indices.split(LEAF_SIZE):
        top = (descriptors[indices] @ gallery.T).topk(min(neighbor_count + 1, len(gallery)))
        neighbors = gallery_indices[top.indices]
        query, rank = ((top.values > min_similarity) & (neighbors != indices[:, None])).nonzero().T
        batches.append((torch.stack([indices[query], neighbors[query, rank]], 1), top.values[query, rank]))
    return _concatenate_neighbors(batches)


def _concatenate_neighbors(batches: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    pairs, similarities = zip(*batches, strict=True)
    return torch.cat(pairs), torch.cat(similarities)


def find_approximate_neighbors(
    descriptors: Tensor, neighbor_count: int, tree_count: int, min_similarity: float
) -> tuple[Tensor, Tensor]:
    """Search within the leaves of random projection trees. Near neighbors share a leaf in at least one tree."""
    generator, batches = torch.Generator().manual_seed(0), []
    for _ in range(tree_count):
        projections = descriptors @ torch.randn(descriptors.shape[1], 32, generator=generator)
        leaves, depth = [torch.arange(len(descriptors))], 0
        while len(leaves[0]) > LEAF_SIZE:
            leaves = [half for leaf in leaves for half in leaf[projections[leaf, depth].argsort(stable=True)].chunk(2)]
            depth += 1
        batches += [_find_neighbors(descriptors, leaf, leaf, neighbor_count, min_similarity) for leaf in leaves]
    return _concatenate_neighbors(batches)
