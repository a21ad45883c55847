"""Finding image files in a directory, and hashing their contents."""

import hashlib
import logging
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path, PurePath
from typing import NamedTuple

from tqdm import tqdm

from clipmini.errors import require
from clipmini.io import cache

IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jif", ".jfif", ".mpo", ".jp2", ".png", ".apng", ".webp", ".avif", ".gif", ".bmp"),
    *(".tif", ".tiff", ".heic", ".heif", ".hif", ".ppm", ".pgm", ".pbm", ".tga"),
}
UNSUPPORTED_SUFFIXES = {
    "camera RAW": ".3fr .arw .cr2 .cr3 .crw .dng .iiq .nef .nrw .orf .pef .raf .raw .rw2 .rwl .sr2 .srw .x3f",
    "vector": ".ai .emf .eps .svg .svgz .wmf",
    "image editor": ".afphoto .kra .psb .psd .xcf",
    "image": ".dcm .dds .exr .fits .hdr .heics .icns .ico .j2k .jxl .jxr .pcx .pict .qoi",
}
IGNORED_NAMES = {
    *("__macosx", "@eadir", "@__thumb", "@recycle", "#recycle", "#snapshot", "$recycle.bin", "@recently-snapshot"),
    *("system volume information", "lost+found", "lightning_logs"),
}
PHOTO_LIBRARY_SUFFIXES = (
    ".photoslibrary",
    ".photolibrary",
    ".aplibrary",
    ".migratedphotolibrary",
    ".lrdata",
    ".lrlibrary",
)
PERMISSION_HINT = " On macOS, allow your terminal under System Settings, Privacy & Security, Files and Folders."
MISSING = "missing"  # the signature of a file that does not exist


class ImageFile(NamedTuple):
    """An encoded image on disk, in an archive or in a table.

    Attributes:
        name: Its id in results.
        signature: Changes whenever its bytes do.
        path: None unless the image is a file of its own.
    """

    name: str
    signature: str
    read_bytes: Callable[[], bytes]
    path: Path | None = None


class DirectoryListing(NamedTuple):
    """The files under a directory. `skipped` and `unreadable` map a path to the reason."""

    files: list[Path]
    skipped: dict[Path, str]
    unreadable: dict[Path, str]


def is_ignored(name: str) -> bool:
    """Return whether `name` is hidden, or belongs to an operating system or a photo manager."""
    return name.startswith(".") or name.lower() in IGNORED_NAMES or name.lower().endswith(PHOTO_LIBRARY_SUFFIXES)


def is_image(path: PurePath) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def list_files(directory: Path) -> DirectoryListing:
    """List `directory` recursively in sorted order, following symlinks and skipping ignored names."""
    require(directory.is_dir(), f"{directory} is not a directory.")
    require(
        not directory.name.lower().endswith(PHOTO_LIBRARY_SUFFIXES),
        f"{directory} is a photo manager's library, which contains thumbnails. Export the images to a directory first.",
    )
    listing = DirectoryListing([], {}, {})

    def record_error(error: OSError) -> None:
        hint = PERMISSION_HINT if isinstance(error, PermissionError) else ""
        listing.unreadable[Path(error.filename)] = f"the directory cannot be read ({error.strerror}).{hint}"

    visited = set()  # symlinks can form a cycle
    for parent, subdirectories, file_names in os.walk(directory, followlinks=True, onerror=record_error):
        visited.add(os.path.realpath(parent))
        for name in subdirectories:
            if is_ignored(name) and not name.startswith((".", "lightning_logs")):
                listing.skipped[Path(parent, name)] = "it holds another program's thumbnails or files"
        subdirectories[:] = sorted(
            name for name in subdirectories if not (is_ignored(name) or os.path.realpath(f"{parent}/{name}") in visited)
        )
        listing.files.extend(Path(parent, name) for name in sorted(file_names) if not is_ignored(name))
    reasons = {
        suffix: f"the {kind} format {suffix} is not supported; convert it to JPEG or PNG"
        for kind, suffixes in UNSUPPORTED_SUFFIXES.items()
        for suffix in suffixes.split()
    }
    listing.skipped.update({path: reason for path in listing.files if (reason := reasons.get(path.suffix.lower()))})
    return listing


def summarize_skipped(messages: Iterable[str]) -> str:
    """Count `path: reason` messages by reason, on one line with the first path of each reason."""
    paths_by_reason: dict[str, list[str]] = {}
    for message in messages:
        path, _, reason = message.rpartition(": ")
        paths_by_reason.setdefault(re.sub(r" \(\d.*\)$", "", reason), []).append(path)
    return "; ".join(
        f"{paths[0]}{f' and {len(paths) - 1:,} more' if len(paths) > 1 else ''} ({reason})"
        for reason, paths in paths_by_reason.items()
    )


def get_file_signature(path: Path) -> str:
    """Return the size and timestamps of the file at `path`, or `MISSING`."""
    try:
        status = path.stat()
    except OSError, ValueError:
        return MISSING
    if stat.S_ISDIR(status.st_mode):
        return MISSING
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def hash_images(collection: str, images: Sequence[ImageFile]) -> tuple[list[tuple[str, int]], dict[int, str]]:
    """Return each image's (content hash, byte count), and an error message for each unreadable index.

    Results are cached under `collection`, so only files with a new signature are read.
    """
    cached = cache.get_value("hashes", f"images in {collection}") or {}
    keys = [f"{image.name}:{image.signature}" for image in images]
    results: list[tuple[str, int]] = [cached.get(key, ("", 0)) for key in keys]
    errors = {}

    def hash_batch(indices: Sequence[int]) -> int:
        for index in indices:
            try:
                content = images[index].read_bytes()
                results[index] = hashlib.sha256(content).hexdigest()[:16], len(content)
            except (OSError, ValueError) as error:
                errors[index] = getattr(error, "strerror", None) or str(error)
        return len(indices)

    missing_indices = [index for index, (content_hash, _) in enumerate(results) if not content_hash]
    with tqdm(desc="Reading images", total=len(missing_indices), leave=False, delay=1, disable=None) as progress:
        for count in map_in_threads(hash_batch, batched(missing_indices, 32, strict=False)):
            progress.update(count)
    if len(missing_indices) > len(errors):
        cache.set_value("hashes", f"images in {collection}", dict(zip(keys, results, strict=True)))
    return results, errors


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Map `function` over `items` with one thread per core. Pillow and hashlib release the GIL."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        yield from pool.map(function, items, buffersize=256)


def hash_files(root: Path, paths: Sequence[Path]) -> tuple[list[ImageFile], list[str], dict[int, str]]:
    """Return the files under `root`, their content hashes, and an error message for each unreadable index."""
    images = [ImageFile(str(path), get_file_signature(path), path.read_bytes) for path in paths]
    hashes_and_sizes, errors = hash_images(f"gallery {root.resolve()}", images)
    return images, [content_hash for content_hash, _ in hashes_and_sizes], errors


def log_skipped_files(reasons: dict[Path, str]) -> None:
    if reasons:
        summary = summarize_skipped(f"{path}: {reason}" for path, reason in reasons.items())
        logging.getLogger(__name__).warning(f"Skipped {len(reasons):,}: {summary}")
