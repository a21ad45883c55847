"""Atomic writes of files and directories, which never overwrite a user's own files."""

import hashlib
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import psutil
from filelock import FileLock

from clipmini.errors import ClipminiError, require
from clipmini.io import cache
from clipmini.io.cleanup import ensure_cleanup

MANIFEST = "manifest.json"
TEMPORARY_SUFFIX = ".clipmini-partial"


def require_replaceable(path: Path, is_previous_output: Callable[[Path], bool], kind: str) -> None:
    """Raise if `path` exists and is not a previous output. `kind` describes such an output in the message."""
    if not os.path.lexists(path):
        return
    with suppress(Exception):  # a file that cannot be parsed is not a previous output
        if is_previous_output(path):
            return
    raise ClipminiError(f"{path} exists and is not {kind}, so it was not overwritten. Choose another --output.")


def remove_path(path: Path) -> None:
    """Delete the file or directory at `path`, ignoring errors."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


@contextmanager
def reserve_temporary_path(path: Path) -> Iterator[Path]:
    """Yield an unused sibling of `path` that is private to this process, and delete it afterwards.

    Temporary paths that killed processes left in the same directory are deleted first.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    for stale_path in path.parent.glob(f".*{TEMPORARY_SUFFIX}"):
        process_id = stale_path.stem.rpartition(".")[2]
        if process_id.isdecimal() and not psutil.pid_exists(int(process_id)):
            remove_path(stale_path)
    temporary_path = path.with_name(f".{path.name[:50]}.{os.urandom(4).hex()}.{os.getpid()}{TEMPORARY_SUFFIX}")
    with ensure_cleanup(lambda: remove_path(temporary_path)):
        yield temporary_path


@contextmanager
def replace_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which atomically replaces `path` once it is flushed to disk."""
    try:
        with reserve_temporary_path(path) as temporary_path:
            yield temporary_path
            with temporary_path.open("r+b") as file:
                flush_to_disk(file)
            temporary_path.replace(path)
    except OSError as error:
        note = " The previous file is intact." if path.is_file() else ""
        raise ClipminiError(f"Could not write {path}: {error.strerror or error}.{note}") from error


def flush_to_disk(file: BinaryIO) -> None:
    """Flush `file` to permanent storage. On macOS, `fsync` alone stops at the drive's volatile cache."""
    if sys.platform == "darwin":
        import fcntl

        with suppress(OSError):  # unsupported by network drives and some external ones
            fcntl.fcntl(file, fcntl.F_FULLFSYNC)
            return
    os.fsync(file.fileno())


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    with replace_file(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


@contextmanager
def replace_directory(directory: Path, kind: str) -> Iterator[Path]:
    """Yield an empty temporary directory, whose files and manifest replace those of `directory` on success.

    `directory` must be absent, empty, or an unmodified previous output of the same `kind`.
    """

    def is_previous_output(path: Path) -> bool:
        is_empty = not {entry.name for entry in path.iterdir()} - {".DS_Store"}
        return is_empty or json.loads((path / MANIFEST).read_text()) == _build_manifest(path, kind)

    description = f"an empty directory or an unmodified {kind}"
    require_replaceable(directory, is_previous_output, description)
    directory = directory.resolve()
    with reserve_temporary_path(directory) as temporary_directory:
        new, old = temporary_directory / "new", temporary_directory / "old"
        new.mkdir(parents=True)
        yield new
        write_text(new / MANIFEST, json.dumps(_build_manifest(new, kind), indent=2))
        for path in filter(Path.is_file, new.rglob("*")):  # safetensors ignores the umask
            shutil.copymode(new / MANIFEST, path)
        # The lock keeps concurrent commands from interleaving their files.
        with FileLock(cache.get_directory() / cache.LOCK_DIRECTORY / "export.lock"):
            require_replaceable(directory, is_previous_output, description)  # writing may have taken minutes
            for source, target in ((directory, old), (new, directory)):  # `directory` may be a shell's cwd
                target.mkdir(exist_ok=True)
                for entry in list(source.glob("*")):
                    entry.replace(target / entry.name)


def hash_file(path: Path) -> str:
    """Return the SHA-256 hex digest of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def verify_manifest(directory: Path, paths: Iterable[Path], get_hash: Callable[[Path], str] = hash_file) -> None:
    """Raise if one of `paths` differs from its hash in the manifest that `clipmini export` wrote in `directory`."""
    if not (directory / MANIFEST).exists():
        return
    try:
        expected_hashes = json.loads((directory / MANIFEST).read_bytes()).get("sha256", {})
    except (ValueError, AttributeError) as error:
        raise ClipminiError(f"{directory / MANIFEST} is damaged: {error}.") from error
    for path in paths:
        require(
            path.name not in expected_hashes or expected_hashes[path.name] == get_hash(path),
            f"{path} is damaged: its SHA-256 differs from the one in {MANIFEST}. Copy or export the model again. "
            f"If you edited the file on purpose, delete {MANIFEST}.",
        )


def _build_manifest(directory: Path, kind: str) -> dict[str, Any]:
    hashes = {
        path.relative_to(directory).as_posix(): hash_file(path)
        for path in sorted(directory.rglob("*"))
        if not path.is_dir() and path != directory / MANIFEST and path.name != ".DS_Store"
    }
    return {"kind": kind, "sha256": hashes}
