"""Equally shaped tensors stored in the cache and read by index: decoded images, features and embeddings."""

import copy
import math
from collections.abc import Callable, Iterable
from itertools import batched
from typing import Any, Self

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor
from tqdm import tqdm

from clipmini.errors import ClipminiError
from clipmini.io import cache

BYTES_PER_BATCH = 32 << 20

type ComputeRows = Callable[[list[int]], Iterable[tuple[int, Tensor | np.ndarray]]]


class CachedTensors:
    """An on-disk tensor of shape (len(names), *shape). Call `compute_missing` before indexing it.

    Args:
        kind: The category that `clipmini cache` lists these items under.
        fingerprint: JSON-serializable values that change whenever the same item would give another tensor.
        names: The content-based identifier of each row.
    """

    def __init__(
        self, kind: str, fingerprint: object, names: Iterable[str], shape: tuple[int, ...], dtype: torch.dtype
    ) -> None:
        self.kind, self.shape, self.dtype = kind, shape, dtype
        self.namespace = cache.hash_values(kind, fingerprint, shape)
        self.keys = [cache.make_key(self.namespace, name) for name in names]
        self.row_bytes = math.prod(shape) * dtype.itemsize
        self.rows_per_batch = max(1, BYTES_PER_BATCH // self.row_bytes)
        self.directory = cache.get_directory()
        self.pin: cache.Pin | None = cache.Pin(self.directory, self.keys)

    def compute_missing(self, compute: ComputeRows, batch_size: int, description: str = "") -> list[int]:
        """Compute and store the rows that are not cached, and return the indices of all cached rows.

        Args:
            compute: Takes indices, and yields (index, tensor) for those that it can compute.
            batch_size: Rows per call of `compute`. Each batch is committed, so an interruption loses at most one.
            description: Label of the progress bar. Without one, no bar is shown.
        """
        with cache.open_database(self.directory) as database:
            cached_keys = database.touch_keys(self.keys)
            if not cached_keys.issuperset(self.keys):
                # The lock keeps concurrent processes from repeating the work.
                with FileLock(self.directory / cache.LOCK_DIRECTORY / f"{self.namespace}.compute.lock"):
                    cached_keys = database.touch_keys(self.keys)
                    missing = {key: index for index, key in enumerate(self.keys) if key not in cached_keys}
                    cached_keys |= self._store_rows(database, list(missing.values()), compute, batch_size, description)
        return [index for index, key in enumerate(self.keys) if key in cached_keys]

    def _store_rows(
        self, database: cache.Database, indices: list[int], compute: ComputeRows, batch_size: int, description: str
    ) -> set[bytes]:
        database.reserve_space(len(indices) * self.row_bytes)
        stored_keys: set[bytes] = set()
        disable = None if description else True  # None disables tqdm outside a terminal
        with tqdm(desc=description, total=len(indices), delay=1, leave=False, disable=disable) as progress:
            for batch in batched(indices, batch_size, strict=False):
                # Trailing zeros are not stored, since most of a short caption's features are padding.
                items = [(self.keys[i], np.asarray(row).tobytes().rstrip(b"\0")) for i, row in compute(list(batch))]
                database.write(self.kind, items)
                stored_keys.update(key for key, _ in items)
                progress.update(len(batch))
        return stored_keys

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, indices: Any) -> Tensor:
        """Read the rows at a sequence of `indices`."""
        if not len(indices):
            return torch.empty(0, *self.shape, dtype=self.dtype)
        buffer = np.empty((len(indices), self.row_bytes), dtype=np.uint8)
        with cache.open_database(self.directory) as database:
            database.connection.execute("begin")  # one lock for all reads
            for row, index in zip(buffer, indices, strict=True):
                value = database.read(self.keys[index])
                if value is None:
                    raise ClipminiError(f"The cache in {self.directory} was deleted while in use. Restart or resume.")
                row.data[: len(value)] = value
                row[len(value) :] = 0
        return torch.from_numpy(buffer).view(self.dtype).unflatten(1, self.shape)

    def read_all(self) -> Tensor:
        return self[range(len(self))]

    def select(self, indices: Iterable[int]) -> Self:
        """Return a view of the rows at `indices`, without reading them."""
        view = copy.copy(self)
        view.keys, view.pin = [self.keys[index] for index in indices], self.pin
        return view

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"pin": None}  # a DataLoader worker relies on its parent's pin
