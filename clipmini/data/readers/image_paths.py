"""Resolving the image names in a table to files."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from clipmini.data.readers.options import ReadOptions
from clipmini.errors import ClipminiError
from clipmini.io.discovery import MISSING, ImageFile, get_file_signature, is_ignored, is_image, list_files

SAMPLE_SIZE = 20
# An uploaded file gets a prefix of eight hexadecimal digits, which the user's original does not have.
LABEL_STUDIO_URL = re.compile(r"(https?://[^/]+)?/data/(local-files/\?d=|upload/\d+/[0-9a-f]{8}-)(?P<path>.+)")


def make_image_file(name: str, path: Path, signature: str | None = None) -> ImageFile:
    normalized_name = unicodedata.normalize("NFC", name).removeprefix("./")
    return ImageFile(normalized_name, signature or get_file_signature(path), path.read_bytes, path)


def resolve_images(
    names: Iterable[str], table_directory: Path, options: ReadOptions, extra_directories: Sequence[Path] = ()
) -> dict[str, ImageFile]:
    """Map each name to its file. An unresolved name gets a nonexistent path, which is reported when it is read.

    Names are relative to the table's directory, or to the one subdirectory that contains them. Otherwise they come from
    another machine or lack their directories, and are matched by path suffix.
    """
    paths = {name: _normalize_path(name) for name in names}
    root = Path(options.image_folder or table_directory)
    sampled_paths = list(paths.values())[:: len(paths) // SAMPLE_SIZE + 1]
    index_directory = cache(_index_directory)

    def find_file(directory: Path, name: str) -> ImageFile:
        """List the directory only if `name` does not exist as spelled."""
        for spelling in (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)):
            path = directory / spelling
            if (signature := get_file_signature(path)) != MISSING:
                return make_image_file(name, path, signature)
        path = directory / name
        candidates = index_directory(path.parent).get(_fold_name(path.name), [path])
        return make_image_file(name, _get_only_candidate(name, candidates))

    def has_images(directory: Path) -> bool:
        return any(find_file(directory, path).signature != MISSING for path in sampled_paths)

    directories = [root]
    if not has_images(root):
        subdirectories = [path for path in sorted(root.glob("*/")) if not is_ignored(path.name)]
        directories = list(filter(has_images, [*subdirectories, *extra_directories]))
    if len(directories) == 1:
        return {name: find_file(directories[0], path) for name, path in paths.items()}
    matches = _match_by_suffix(set(paths.values()), [root, *extra_directories])
    return {name: make_image_file(path, matches.get(path, root / path)) for name, path in paths.items()}


def _normalize_path(name: str) -> str:
    """Convert Windows separators and Label Studio's URLs, and remove file:// and Flickr's #caption_number."""
    path = name.strip().replace("\\", "/").removeprefix("file://")
    if "/data/" in path and (match := LABEL_STUDIO_URL.fullmatch(path)):
        return unquote(match["path"])
    return re.sub(r"(\.\w+)#\d+$", r"\1", path) if "#" in path else path


def _fold_name(name: str) -> str:
    """Remove differences in case, Unicode composition, and the leading zeros of a number."""
    return (name.lstrip("0") or "0") if name.isdecimal() else unicodedata.normalize("NFC", name).casefold()


def _index_directory(directory: Path) -> dict[str, list[Path]]:
    try:
        return _index_files(sorted(directory.iterdir()))
    except OSError, ValueError:
        return {}


def _index_files(paths: Iterable[Path]) -> dict[str, list[Path]]:
    """Index image files by their folded name, with and without the suffix."""
    index = defaultdict(list)
    for path in filter(is_image, paths):
        name = PurePosixPath(_fold_name(path.name))
        # Label Studio's own copy of an upload keeps the prefix.
        for key in {name.name, name.stem, _fold_name(name.stem), re.sub(r"^[0-9a-f]{8}-", "", name.name)}:
            index[key].append(path)
    return index


def _match_by_suffix(names: set[str], roots: Sequence[Path]) -> dict[str, Path]:
    """Map each name to the file under `roots` that shares the most trailing path parts with it."""
    paths = sorted({path for root in roots if root.is_dir() for path in list_files(root).files})
    index = _index_files(paths)
    directory_names = {_fold_name(path.parent.name) for path in paths}
    names_by_path: dict[Path, list[tuple[int, str]]] = defaultdict(list)
    for name in sorted(names):
        *directories, file_name = map(_fold_name, name.split("/"))
        overlaps = {path: _count_common_parts(directories, path.parent) for path in index.get(file_name, [])}
        max_overlap = max(overlaps.values(), default=0)
        # If the named directory exists but lacks the file, a file of that name elsewhere is another image.
        if overlaps and (max_overlap or not directories or directories[-1] not in directory_names):
            path = _get_only_candidate(name, [path for path in overlaps if overlaps[path] == max_overlap])
            names_by_path[path].append((max_overlap, name))
    matches = {}
    for path, candidates in names_by_path.items():
        max_overlap, name = max(candidates)
        if [overlap for overlap, _ in candidates].count(max_overlap) == 1:  # two names cannot both be this file
            matches[name] = path
    return matches


def _count_common_parts(directories: list[str], parent: Path) -> int:
    """Count the trailing parts that folded `directories` and `parent` share."""
    count = 0
    for expected, actual in zip(reversed(directories), reversed(parent.parts), strict=False):
        if expected != _fold_name(actual):
            break
        count += 1
    return count


def _get_only_candidate(name: str, paths: list[Path]) -> Path:
    if len(paths) > 1:
        raise ClipminiError(
            f"The image '{name}' could be {paths[0]} or {paths[1]}. Select a directory with --data.image_folder, "
            "or use full file names in the table."
        )
    return paths[0]
