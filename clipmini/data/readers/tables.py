"""Dispatch on a table's file suffix, and merging several tables into one source."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from clipmini.data.readers.delimited import read_caption_column, read_delimited
from clipmini.data.readers.hub import read_parquet
from clipmini.data.readers.json_files import read_json, read_json_lines
from clipmini.data.readers.labeling_tools import read_cvat
from clipmini.data.readers.options import ReadOptions
from clipmini.data.readers.shards import read_shard
from clipmini.data.records import Source
from clipmini.data.split_names import find_split_depth, find_split_in_file_name, parse_split_name
from clipmini.errors import require
from clipmini.io.text import normalize_text, read_lines

TABLE_READERS = {
    **dict.fromkeys([".csv", ".tsv", ".txt", ".token", ".xlsx"], read_delimited),
    **dict.fromkeys([".jsonl", ".ndjson"], read_json_lines),
    ".json": read_json,
    ".xml": read_cvat,
    ".parquet": read_parquet,
    ".tar": read_shard,
}
HUB_SHARD_NAME = re.compile(r".+-\d{5}-of-\d{5}.*")


def read_table(path: Path, options: ReadOptions) -> Source:
    return TABLE_READERS[path.suffix.lower()](path, options)


def read_captions(path: Path) -> list[str]:
    """Return the captions of a table in any supported format, or the non-blank lines of a text file."""
    reader = TABLE_READERS.get(path.suffix.lower(), read_delimited)
    rows = read_caption_column(path) if reader is read_delimited else reader(path, ReadOptions()).rows
    for row in rows or ():
        require(not row.error, f"{row.location}: {row.error}.")
    captions = read_lines(path) if rows is None else [caption for row in rows for caption in row.captions]
    return list(filter(None, map(normalize_text, captions)))  # as in training


def read_tables(directory: Path, paths: Sequence[Path], options: ReadOptions) -> Source:
    """Merge the tables at `paths`. Each may be a split, by its file name or its directory's name."""
    relative_paths = [path.relative_to(directory) for path in paths]
    splits, split_origin = _find_table_splits(relative_paths, options)
    sources, rows, skipped = [], [], []
    for path, split in zip(relative_paths, splits, strict=True):
        if any(splits) and not split:
            skipped.append(f"{path}: it is not a train, val or test split")
            continue
        sources.append(read_table(directory / path, options))
        for row in sources[-1].rows:
            # Images in different tables may have the same name.
            image = row.image and row.image._replace(name=(path.parent / row.image.name).as_posix())
            rows.append(row._replace(image=image, split=split if row.split is None else row.split))
    require(
        len({source.is_labeled for source in sources}) == 1,
        f"Some tables in {directory} have captions, and others have class labels. Set --data.source to one of them.",
    )
    read_from = ({"splits": split_origin} if any(splits) else {}) | sources[0].read_from
    layout = f"{sources[0].layout} ({relative_paths[0]}{f' and {len(paths) - 1} more' if len(paths) > 1 else ''})"
    return replace(sources[0], rows=rows, layout=layout, read_from=read_from, skipped=skipped)


def _find_table_splits(paths: Sequence[Path], options: ReadOptions) -> tuple[list[str | None], str]:
    """Return each table's split, and a description of where the splits came from."""
    splits = list(map(find_split_in_file_name, paths))
    are_hub_shards = all(HUB_SHARD_NAME.fullmatch(path.stem) for path in paths)
    if len(set(filter(None, splits))) > 1 and (all(splits) or are_hub_shards):
        return splits, "the file names"
    parents = [path.parent.parts for path in paths]
    if (depth := find_split_depth(parents, options.split_folders)) is not None:
        return [parse_split_name("".join(parts[depth : depth + 1])) for parts in parents], "the directory names"
    return [None] * len(paths), ""
