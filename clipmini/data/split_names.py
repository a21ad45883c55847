"""Recognizing split names in directory names, file names and table cells."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import PurePath

from clipmini.errors import require

SPLIT_NAMES = {
    **dict.fromkeys(["train", "training", "restval"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
NAME_WITH_SUFFIX = re.compile(r"([a-z]+?)[-_ ]?(\d*|set|split|data|images|imgs)")  # train2017, test_images


@lru_cache(maxsize=4096)
def parse_split_name(name: str) -> str | None:
    """Return `train`, `val` or `test` if the whole of `name` denotes one. 'test tubes' gives None."""
    match = NAME_WITH_SUFFIX.fullmatch(name.strip().lower())
    return SPLIT_NAMES.get(match[1]) if match else None


def are_split_names(cells: Iterable[str]) -> bool:
    """Return whether most non-blank `cells` name a split. The other cells of such a column are errors."""
    splits = [parse_split_name(cell) for cell in cells if cell.strip()]
    return 2 * splits.count(None) < len(splits)


def find_split_in_file_name(path: PurePath) -> str | None:
    """Return the split in a name such as train-00000-of-00002.parquet or captions_val2017.json."""
    return next(filter(None, map(parse_split_name, re.split(r"[-_.]", path.stem))), None)


def find_split_depth(directories: Sequence[tuple[str, ...]], split_folders: bool | None) -> int | None:
    """Return the index of the path part that names the split in `directories`, or None.

    Unless `split_folders` is set, all names at that depth must be splits: beside `car`, `train` is a class.
    """
    distinct = set(directories)
    for depth in range(max(map(len, distinct), default=0)) if split_folders is not False else ():
        names = {parts[depth] if depth < len(parts) else "." for parts in distinct}
        splits = set(filter(None, map(parse_split_name, names)))
        other_names = sorted(name for name in names if not parse_split_name(name))
        if len(splits) > 1 and (split_folders or not other_names):
            return depth
        require(
            len(splits) < 2 or "train" not in splits,
            f"Some directories are named like splits, but there are also images in '{''.join(other_names[:1])}'. Set "
            "--data.split_folders to true to use the splits and skip the rest, or to false if they are all albums.",
        )
    return None
