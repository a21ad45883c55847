"""Selecting the reader for a value of --data.source."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from clipmini.data.labels import extract_classes
from clipmini.data.readers.directories import read_directory
from clipmini.data.readers.hub import read_hub_dataset
from clipmini.data.readers.options import ReadOptions
from clipmini.data.readers.scenes import read_scenes
from clipmini.data.readers.shapes import read_shapes
from clipmini.data.readers.tables import TABLE_READERS, read_table
from clipmini.data.records import Record, Source, merge_rows
from clipmini.data.split_names import find_split_depth, parse_split_name
from clipmini.errors import ClipminiError, require
from clipmini.io.discovery import MISSING
from clipmini.io.text import fill_template, normalize_text

DEFAULT_CAPTION_TEMPLATE = "a photo of {}"
SYNTHETIC_SOURCES = {"shapes": read_shapes, "shapes_scenes": read_scenes}  # each has a recipe of the same name


def resolve_source(source: str) -> str:
    """Make `source` absolute if it is an existing path, so that a stored run works from any directory."""
    path = Path(source).expanduser()
    return str(path.absolute()) if source not in SYNTHETIC_SOURCES and path.exists() else source


def read_source(source: str, options: ReadOptions) -> Source:
    """Read a synthetic source, a directory, a table or a Hub dataset. Class labels become captions."""
    result = _dispatch_reader(source, options)
    if result.is_labeled:
        template = result.caption_template = options.caption_template or DEFAULT_CAPTION_TEMPLATE
        result.rows = [
            row._replace(
                captions=[label and fill_template(template, label) for label in row.captions],
                labels=tuple(map(normalize_text, row.captions)),
            )
            for row in result.rows
        ]
    return result


def _dispatch_reader(source: str, options: ReadOptions) -> Source:
    path = Path(source)
    if source in SYNTHETIC_SOURCES:
        return SYNTHETIC_SOURCES[source]()
    if path.is_dir():
        return _apply_split_directories(read_directory(path, options), options)
    if path.exists():
        require(
            path.suffix.lower() in TABLE_READERS,
            f"Cannot read {path}. Extract an archive first, and save a table as CSV, TSV, XLSX, JSON Lines or Parquet.",
        )
        return _apply_split_directories(read_table(path, options), options)
    is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+(@.+)?", source) and path.suffix.lower() not in TABLE_READERS
    require(
        is_hub_id and not path.parent.exists(),
        f"There is no data at {source}. --data.source must be a directory, a table, a Hub id (owner/name) or 'shapes'.",
    )
    return read_hub_dataset(source, options)


def _apply_split_directories(source: Source, options: ReadOptions) -> Source:
    """If no row has a split, take the splits from train/, val/ and test/ directories in the image paths."""
    if any(row.split is not None for row in source.rows):
        return source
    # os.path, since building a Path per row takes seconds on a large table.
    parent_names = {os.path.dirname(row.image.path) for row in source.rows if row.image and row.image.path}  # noqa: PTH120
    parents = set(map(Path, parent_names))
    if len(parents) < 2:
        return source
    common_depth = len(Path(os.path.commonpath([parent.absolute() for parent in parents])).parts)
    relative_parts = {parent: parent.absolute().parts[common_depth:] for parent in parents}
    if (depth := find_split_depth(list(relative_parts.values()), options.split_folders)) is None:
        return source

    rows, skipped = [], list(source.skipped)
    for row in source.rows:
        if not (row.image and row.image.path):
            rows.append(row)
        elif split := parse_split_name("".join(relative_parts[row.image.path.parent][depth : depth + 1])):
            rows.append(row._replace(split=split))
        else:
            skipped.append(f"{row.image.path}: it is outside the split directories")
    read_from = source.read_from | {"splits": "the directory names"}
    return replace(source, rows=rows, read_from=read_from, skipped=skipped, has_split_directories=True)


def try_read_records(source: str, options: ReadOptions) -> list[Record]:
    """Return the records of `source` whose images exist, or none if it cannot be read with `options`."""
    try:
        records, _ = merge_rows(read_source(source, options).rows)
    except ClipminiError, OSError:
        return []
    return [record for record in records if record.image.signature != MISSING]


def adapt_read_options(source: str, run_options: ReadOptions, run_classes: Sequence[str]) -> ReadOptions:
    """Return a run's read options if they suit `source`, which may be its moved data, and otherwise the defaults."""
    defaults = ReadOptions(skip_bad=run_options.skip_bad)
    if run_options == defaults:
        return defaults
    if not (records := try_read_records(source, run_options)):
        relocated = replace(run_options, image_folder=None)  # a table usually moves together with its images
        return relocated if relocated != run_options and try_read_records(source, relocated) else defaults
    has_new_classes = not set(extract_classes(records, run_options.caption_template)) <= set(run_classes)
    has_captions = has_new_classes and any(not record.labels for record in try_read_records(source, defaults))
    return defaults if has_captions else run_options
