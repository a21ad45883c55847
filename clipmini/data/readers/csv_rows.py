"""Splitting delimited lines into rows, with detection of stray quotes and unquoted delimiters."""

import csv
import re
import statistics
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

from clipmini.data.readers.columns import Columns, Entries
from clipmini.data.records import MAX_CAPTION_LENGTH
from clipmini.data.split_names import parse_split_name
from clipmini.io.discovery import is_image


def split_line(line: str, delimiter: str, is_quoted: bool = True) -> list[str]:
    """Return the stripped cells of one line."""
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    reader = csv.reader([line[:MAX_CAPTION_LENGTH]], delimiter=delimiter, skipinitialspace=True, quoting=quoting)
    return [cell.strip() for cell in next(reader, [])]


def is_image_name(cell: str) -> bool:
    """Return whether `cell` is an image's file name, optionally followed by Flickr's #caption_number."""
    return is_image(PurePath(re.sub(r"#\d+$", "", cell)))


def parse_entries(
    path: Path, lines: list[str], start_index: int, delimiter: str, header: list[str], columns: Columns
) -> Entries:
    """Parse `lines[start_index:]`, skipping blank rows and repeated headers."""
    rows = list(_parse_rows(lines, start_index, delimiter, len(header), header.index(columns.image)))
    usual_width = statistics.mode([len(cells) for _, cells in rows if any(cells)] or [0])
    next_index = header.index(columns.captions[0]) + 1

    def has_split_caption(line: str, cells: list[str]) -> bool:
        """Return whether an unquoted delimiter has moved the end of the caption into the next column."""
        if next_index >= len(cells) or not cells[next_index] or parse_split_name(cells[next_index]):
            return False
        if len(cells) > max(len(header), usual_width) or not header[next_index]:
            return True
        if '"' in line or delimiter == "\t" or header[next_index] == columns.image:
            return False
        # In prose a space follows the delimiter. The line's earlier cells show whether that is the table's style.
        is_padded = [cell.startswith(" ") and bool(cell.strip()) for cell in line.split(delimiter)]
        return len(cells) != usual_width and is_padded[next_index] and not any(is_padded[:next_index])

    entries: Entries = []
    for line_number, cells in rows:
        location = f"{path} line {line_number}"
        if isinstance(cells, str):
            entries.append((location, cells))
        elif any(cells[len(header) :]) or has_split_caption(lines[line_number - 1], cells):
            advice = f"put quotes around a caption that contains {delimiter!r}"
            entries.append((location, f"it has more cells than the table has columns; {advice}"))
        elif any(cells) and cells != header:
            entries.append((location, dict(zip(header, cells, strict=False))))
    return entries


def _parse_rows(
    lines: list[str], start_index: int, delimiter: str, column_count: int, image_index: int
) -> Iterator[tuple[int, list[str] | str]]:
    """Yield each row's line number, with its cells or an error message.

    A quoted cell may span lines, but a stray quote must not consume the rows after it.
    """

    def is_complete_row(line: str) -> bool:
        cells = split_line(line, delimiter, is_quoted=False)
        is_tsv_row = delimiter == "\t" and len(cells) == column_count and image_index < column_count - 1
        return len(cells) >= column_count and (is_image_name(cells[image_index]) or is_tsv_row)

    index = start_index
    while index < len(lines):
        line = lines[index]
        if '"' not in line:  # fast path
            yield index + 1, [cell.strip() for cell in line.split(delimiter)]
            index += 1
            continue
        remaining_lines = map(lines.__getitem__, range(index, len(lines)))
        reader = csv.reader(remaining_lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            cells = [cell.strip() for cell in next(reader)]
        except csv.Error:
            cells = []
        if cells and not any(map(is_complete_row, lines[index + 1 : index + reader.line_num])):
            yield index + 1, cells
            index += reader.line_num
        else:
            yield index + 1, _parse_malformed_line(line, delimiter)
            index += 1


def _parse_malformed_line(line: str, delimiter: str) -> list[str] | str:
    if len(line) > MAX_CAPTION_LENGTH:
        return f"it has a cell over the limit of {MAX_CAPTION_LENGTH:,} characters"
    if line.count('"') % 2 == 0:  # text follows a closing quote
        return split_line(line, delimiter)
    if delimiter == "\t":  # TSV is usually unquoted, so the quote belongs to the caption
        return split_line(line, delimiter, is_quoted=False)
    return "it has a quote that is not closed"
