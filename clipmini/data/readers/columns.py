"""Detecting the image, caption and split columns of a table in any file format."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clipmini.data.readers.cells import CAPTION_NAMES, InvalidCaptionError, normalize_name, parse_captions
from clipmini.data.readers.image_paths import resolve_images
from clipmini.data.readers.options import ReadOptions
from clipmini.data.records import Row, Source, make_invalid_row
from clipmini.data.split_names import are_split_names
from clipmini.errors import require
from clipmini.io.discovery import ImageFile

IMAGE_NAMES = re.compile(r"(image|img|photo|picture|file)(s|file|filename|name|path)?|path|jpg|jpeg|png|webp")
ID_NAMES = re.compile(r"(image|img|photo|picture|file)(id|key)")
GENERIC_ID_NAMES = re.compile(r"id|key|name|stem")
NUMBERED_CAPTION_NAMES = re.compile(CAPTION_NAMES.pattern + r"\d+")
CONVERSATION_NAMES = re.compile(r"(conversation|message)s?")
LABEL_NAMES = re.compile(r"label|class|category|cls")
# These count only if there is no such column: plurals, and the names that labeling tools and Hub datasets use.
SECONDARY_LABEL_NAMES = re.compile(r"labels|classes|categories|(label|class|category)name|choices?|annotations?|tags?")
# Includes the 1.000000000000000000e+00 of numpy.savetxt.
ONE_HOT_VALUE = re.compile(r"(?P<true>true|1(\.0*)?(e[-+]?0+)?)|false|0(\.0*)?(e[-+]?0+)?")
SPLIT_COLUMN_NAMES = re.compile(r"split|subset|partition|set")
SAMPLE_ROW_COUNT = 30

# Each entry's location, with its cells by column name or with an error message.
type Entries = list[tuple[str, Mapping[str, Any] | str]]


@dataclass
class Columns:
    """The columns to read. With `is_one_hot`, each of `captions` is a class, and its cells are 0 or 1."""

    image: str
    captions: list[str]
    split: str | None
    is_labeled: bool = False
    is_one_hot: bool = False

    def describe(self) -> dict[str, str]:
        """Return the value of `Source.read_from`."""
        columns = {"images": [self.image], "captions": self.captions, "splits": [self.split] if self.split else []}
        origins = {role: f"column {', '.join(map(repr, names))}" for role, names in columns.items() if names}
        return origins | ({"captions": f"{len(self.captions)} one-hot columns"} if self.is_one_hot else {})


def _match_columns(header: Sequence[str], pattern: re.Pattern[str], override: str | None = None) -> list[str]:
    """Return the names in `header` that equal `override` or, without one, match `pattern`."""
    if override:
        return [name for name in header if normalize_name(name) == normalize_name(override)]
    return [name for name in header if pattern.fullmatch(normalize_name(name))]


def find_image_columns(header: Sequence[str], options: ReadOptions) -> list[str]:
    """Return the candidate image columns, preferring paths to ids."""
    patterns = (IMAGE_NAMES, ID_NAMES, GENERIC_ID_NAMES)
    return next(filter(None, (_match_columns(header, pattern, options.image_column) for pattern in patterns)), [])


def find_caption_columns(header: Sequence[str], options: ReadOptions) -> list[str]:
    """Return the caption columns or, if there are none or a template is set, the label columns."""
    if options.caption_column:
        return _match_columns(header, LABEL_NAMES, options.caption_column)
    labels = _match_columns(header, LABEL_NAMES) or _match_columns(header, SECONDARY_LABEL_NAMES)
    return labels if options.caption_template else _find_text_columns(header) or labels


def _find_text_columns(header: Sequence[str]) -> list[str]:
    names = _match_columns(header, CAPTION_NAMES) + _match_columns(header, NUMBERED_CAPTION_NAMES)
    return names or _match_columns(header, CONVERSATION_NAMES)


def select_columns(
    header: Sequence[str], options: ReadOptions, table: object, sample_rows: Sequence[Mapping[str, Any]] = ()
) -> Columns:
    """Return the columns to read, or raise if `header` is ambiguous.

    Args:
        table: Names the table in error messages.
        sample_rows: The first rows, by which one-hot columns are recognized.
    """
    images, captions = find_image_columns(header, options), find_caption_columns(header, options)
    listing = f"Its columns are: {', '.join(map(repr, header[:20]))}."
    require(
        len(images) == 1, f"Cannot detect the image column of {table}. {listing} Name one with --data.image_column."
    )
    split = next((name for name in header if normalize_name(name) == "split"), None)
    classes = [name for name in header if name and name not in (images[0], split) and _is_binary(name, sample_rows)]
    # A class may be named like a caption column. Beside a real one, binary columns are only attributes.
    if len(classes) > 1 and not options.caption_column and set(captions) <= set(classes):
        return Columns(images[0], classes, split, is_labeled=True, is_one_hot=True)
    are_numbered = captions == _match_columns(header, NUMBERED_CAPTION_NAMES) and len(set(captions)) == len(captions)
    require(
        len(captions) == 1 or (captions and are_numbered),
        f"Cannot detect the caption or label column of {table}. {listing} Name one with --data.caption_column, "
        "and if it holds class labels, add --data.caption_template 'a photo of {}'.",
    )
    is_labeled = bool(options.caption_template) or not (options.caption_column or _find_text_columns(header))
    return Columns(images[0], captions, split, is_labeled)


def _is_binary(name: str, rows: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether most filled cells of the column `name` are 0 or 1. Any other cell makes its row invalid."""
    cells = [text for row in rows if (cell := row.get(name)) is not None and (text := str(cell).strip().lower())]
    return sum(bool(ONE_HOT_VALUE.fullmatch(cell)) for cell in cells) > len(cells) / 2


def read_entries(
    path: Path,
    entries: Entries,
    options: ReadOptions,
    layout: str,
    columns: Columns | None = None,
    extra_directories: Sequence[Path] = (),
) -> Source:
    """Read a table whose rows name image files, which lie around `path` or in `extra_directories`."""
    valid_cells = [cells for _, cells in entries if not isinstance(cells, str)]
    require(entries, f"{path} has no rows.")
    require(valid_cells, f"{entries[0][0]}: {entries[0][1]}.")
    header = list({name: None for cells in valid_cells for name in cells})
    columns = columns or select_columns(header, options, path, valid_cells[:SAMPLE_ROW_COUNT])
    for name in () if columns.split else _match_columns(header, SPLIT_COLUMN_NAMES):
        if are_split_names(str(cells.get(name) or "") for cells in valid_cells):  # the name alone is too vague
            columns.split = columns.split or name
    names = [None if isinstance(cells, str) else _parse_image_name(cells.get(columns.image)) for _, cells in entries]
    images = resolve_images(dict.fromkeys(filter(None, names)), path.parent, options, extra_directories)
    rows = [
        build_row(location, cells, images.get(name or ""), columns)
        for (location, cells), name in zip(entries, names, strict=True)
    ]
    return Source(rows, layout, columns.describe(), is_labeled=columns.is_labeled)


def _parse_image_name(cell: Any) -> str | None:
    if isinstance(cell, list) and len(cell) == 1:
        cell = cell[0]
    return str(cell) if isinstance(cell, str | int) and str(cell).strip() else None


def build_row(location: str, cells: Mapping[str, Any] | str, image: ImageFile | None, columns: Columns) -> Row:
    if isinstance(cells, str):
        return make_invalid_row(location, cells)
    try:
        if columns.is_one_hot:
            captions = _parse_one_hot(cells, columns.captions)
        else:
            captions = [caption for name in columns.captions for caption in parse_captions(cells.get(name))]
    except InvalidCaptionError as error:
        return make_invalid_row(location, str(error))
    if len(columns.captions) > 1:  # with numbered columns, an image may have fewer captions than columns
        captions = list(filter(None, captions))
    return Row(image, captions, str(cells.get(columns.split) or "") if columns.split else None, location)


def _parse_one_hot(cells: Mapping[str, Any], classes: list[str]) -> list[str]:
    labels = []
    for name in classes:
        if not (match := ONE_HOT_VALUE.fullmatch(str(cells.get(name)).strip().lower())):
            raise InvalidCaptionError(f"its one-hot column '{name}' is '{cells.get(name) or ''}', not 0 or 1")
        if match["true"]:
            labels.append(name)
    return labels
