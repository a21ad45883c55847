"""A size-bounded, content-addressed cache in one SQLite file.

Eviction is least recently used, and skips keys that a live process has pinned.
"""

import hashlib
import json
import os
import shutil
import sqlite3
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import batched
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from clipmini.errors import ClipminiError, require

DEFAULT_LIMIT_GB = 20
KEY_BYTES = 16
KEYS_PER_QUERY = 500
LOCK_DIRECTORY = "holds"  # shared with other installed releases, whose pins must be honored

# Values have their own table, so that updating an access time does not rewrite them.
SCHEMA = """
pragma page_size = 8192;
pragma auto_vacuum = full;
create table if not exists items (id integer primary key, key blob unique, kind text, size integer, used real);
create table if not exists contents (id integer primary key, value blob);
"""


def get_directory() -> Path:
    return Path(os.environ.get("CLIPMINI_CACHE") or user_cache_path("clipmini")).expanduser().absolute()


def get_size_limit() -> int:
    """Return the cache's size limit in bytes."""
    gigabytes = os.environ.get("CLIPMINI_CACHE_GB") or DEFAULT_LIMIT_GB
    try:
        return int(float(gigabytes) * 1e9)
    except (ValueError, OverflowError) as error:
        raise ClipminiError(f"CLIPMINI_CACHE_GB is '{gigabytes}', but must be a number of gigabytes.") from error


def hash_values(*values: object) -> str:
    """Return a machine-independent hash of JSON-serializable `values`. Stored splits depend on it."""
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()[:24]


def make_key(namespace: str, name: str) -> bytes:
    return hashlib.sha256(f"{namespace}/{name}".encode(errors="surrogatepass")).digest()[:KEY_BYTES]


class Database:
    """An open connection to the cache in `directory`."""

    def __init__(self, connection: sqlite3.Connection, directory: Path) -> None:
        self.connection, self.directory = connection, directory

    def read(self, key: bytes) -> bytes | None:
        query = "select value from items join contents using (id) where key = ?"
        row = self.connection.execute(query, [key]).fetchone()
        return row[0] if row else None

    def write(self, kind: str, items: Sequence[tuple[bytes, bytes]]) -> None:
        """Store (key, value) `items` in one transaction."""
        insert_item = "insert into items (key, kind, size, used) values (?, ?, ?, ?)"
        with self.connection:
            for key, value in items:
                self._delete(key)
                row_id = self.connection.execute(insert_item, [key, kind, len(value), time.time()]).lastrowid
                self.connection.execute("insert into contents values (?, ?)", [row_id, value])

    def touch_keys(self, keys: Sequence[bytes]) -> set[bytes]:
        """Update the access time of `keys`, and return those that are cached."""
        cached_keys: set[bytes] = set()
        now = time.time()
        with self.connection:
            for chunk in batched(keys, KEYS_PER_QUERY, strict=False):
                condition = f"key in ({','.join('?' * len(chunk))})"
                self.connection.execute(f"update items set used = ? where {condition}", [now, *chunk])
                rows = self.connection.execute(f"select key from items where {condition}", chunk)
                cached_keys.update(key for [key] in rows)
        return cached_keys

    def get_usage(self) -> list[tuple[str, int, int]]:
        """Return (kind, item count, bytes) for each kind of item."""
        return self.connection.execute("select kind, count(*), sum(size) from items group by kind").fetchall()

    def reserve_space(self, byte_count: int) -> None:
        """Evict items so that `byte_count` more bytes fit the limit, and raise if they do not fit the disk."""
        self.evict_items(get_size_limit() - byte_count)
        free_bytes = shutil.disk_usage(self.directory).free
        require(
            byte_count < free_bytes,
            f"The cache needs {byte_count / 1e9:.2f} GB, but {self.directory} has {free_bytes / 1e9:.2f} GB free. "
            "Free some space, run `clipmini cache --clear`, or set CLIPMINI_CACHE to a directory on another disk.",
        )

    def evict_items(self, max_bytes: int) -> None:
        """Delete unpinned items, least recently used first, until at most `max_bytes` remain."""
        excess_bytes = sum(size for _, _, size in self.get_usage()) - max_bytes
        if excess_bytes <= 0:
            return
        with self.connection:
            self.connection.execute("begin immediate")  # no other process can touch an item from here on
            pinned_keys = _read_pinned_keys(self.directory)
            for key, size in self.connection.execute("select key, size from items order by used").fetchall():
                if (excess_bytes > 0 or max_bytes <= 0) and key not in pinned_keys:
                    self._delete(key)
                    excess_bytes -= size

    def _delete(self, key: bytes) -> None:
        self.connection.execute("delete from contents where id = (select id from items where key = ?)", [key])
        self.connection.execute("delete from items where key = ?", [key])


@contextmanager
def open_database(directory: Path | None = None) -> Iterator[Database]:
    """Open a new connection, so that threads and DataLoader workers never share one."""
    directory = directory or get_directory()
    path = directory / "cache.sqlite"
    try:
        if not (path.exists() and path.stat().st_size):
            _create_database(path)
        with closing(sqlite3.connect(path, timeout=600)) as connection:
            connection.execute(f"pragma mmap_size = {1 << 40}")
            yield Database(connection, directory)
    except sqlite3.Error as error:
        raise ClipminiError(f"Could not use the cache {path}: {error}. It is safe to delete.") from error


def _create_database(path: Path) -> None:
    """Create the file atomically, so that no process sees it without its tables."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not (path.exists() and path.stat().st_size):
            with closing(sqlite3.connect(path.with_suffix(".new"))) as connection:
                connection.executescript(SCHEMA)
            path.with_suffix(".new").replace(path)


def get_error_log_path(source: str) -> Path:
    """Return the file that lists all invalid samples of `source`."""
    return get_directory() / "problems" / f"{hash_values(source)}.txt"


def _list_error_logs() -> list[Path]:
    return list(get_directory().glob(f"problems/{'[0-9a-f]' * 24}.txt"))


def get_disk_usage() -> int:
    """Return the size of the cache's files in bytes."""
    return sum(path.stat().st_size for path in [*_list_error_logs(), *get_directory().glob("cache.sqlite")])


def clear() -> None:
    """Delete everything that no live process has pinned."""
    for path in _list_error_logs():
        path.unlink()
    with open_database() as database:
        database.evict_items(max_bytes=0)


def set_value(kind: str, name: str, value: Any) -> None:
    """Cache a JSON-serializable `value`."""
    with open_database() as database:
        database.write(kind, [(make_key(kind, name), json.dumps(value).encode())])


def get_value(kind: str, name: str) -> Any:
    """Return the cached value, or None."""
    key = make_key(kind, name)
    with open_database() as database:
        database.touch_keys([key])
        return json.loads(database.read(key) or "null")


def get_or_compute(kind: str, name: str, compute: Callable[[], Any]) -> Any:
    """Return the cached value, calling `compute` and caching its result on a miss."""
    value = get_value(kind, name)
    if value is None:
        value = compute()
        set_value(kind, name, value)
    return value


class Pin:
    """Protects `keys` from eviction by any process until this object is collected or its process dies."""

    def __init__(self, directory: Path, keys: Sequence[bytes]) -> None:
        keys_path = directory / LOCK_DIRECTORY / f"{uuid.uuid4().hex}.keys"
        keys_path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(keys_path.with_suffix(".lock"), thread_local=False)
        lock.acquire()
        keys_path.write_bytes(b"".join(keys))
        weakref.finalize(self, _release_pin, keys_path, lock, os.getpid())


def _release_pin(keys_path: Path, lock: FileLock, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child has only a copy
        keys_path.unlink(missing_ok=True)
        lock.release()
        keys_path.with_suffix(".lock").unlink(missing_ok=True)


def _read_pinned_keys(directory: Path) -> set[bytes]:
    pinned_keys: set[bytes] = set()
    for keys_path in directory.glob(f"{LOCK_DIRECTORY}/*.keys"):
        lock = FileLock(keys_path.with_suffix(".lock"), timeout=0)
        try:
            lock.acquire()
        except Timeout:
            content = keys_path.read_bytes() if keys_path.exists() else b""
            pinned_keys.update(content[start : start + KEY_BYTES] for start in range(0, len(content), KEY_BYTES))
        else:  # its process has died
            _release_pin(keys_path, lock, os.getpid())
    return pinned_keys
