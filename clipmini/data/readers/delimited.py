"""CSV, TSV and XLSX tables, with or without a header. Cells stay text, so `NA` and `007` are ordinary captions."""

import csv
import io
import re
import warnings
from pathlib import Path
from typing import Any

from clipmini.data.readers.columns import (
    SAMPLE_ROW_COUNT,
    Columns,
    build_row,
    find_caption_columns,
    find_image_columns,
    read_entries,
    select_columns,
)
from clipmini.data.readers.csv_rows import is_image_name, parse_entries, split_line
from clipmini.data.readers.image_paths import resolve_images
from clipmini.data.readers.options import ReadOptions
from clipmini.data.records import Row, Source
from clipmini.data.split_names import are_split_names
from clipmini.errors import ClipminiError, require
from clipmini.io.discovery import MISSING
from clipmini.io.text import read_text

DELIMITERS = "\t,;|"
MAX_HEADER_LINE = 30
SPACE_DELIMITED_NAME = re.compile(r"^(\S+\.\w{3,4}(?:#\d+)?):? +", re.MULTILINE)


def read_delimited(path: Path, options: ReadOptions) -> Source:
    text = _read_table_text(path)
    lines = io.StringIO(text).readlines()
    require(text.strip(), f"{path} is empty.")
    header_index, delimiter, header = _find_header(lines, options)
    if not (find_image_columns(header, options) and find_caption_columns(header, options)):
        for candidate in (lines, io.StringIO(SPACE_DELIMITED_NAME.sub("\\1\t", text)).readlines()):
            if source := _read_without_header(path, candidate, options):
                return source
    sample_lines = filter(str.strip, lines[header_index + 1 :][:SAMPLE_ROW_COUNT])
    sample_rows = [dict(zip(header, split_line(line, delimiter), strict=False)) for line in sample_lines]
    columns = select_columns(header, options, path, [cells for cells in sample_rows if any(cells.values())])
    entries = parse_entries(path, lines, header_index + 1, delimiter, header, columns)
    return read_entries(path, entries, options, "a table", columns)


def read_caption_column(path: Path) -> list[Row] | None:
    """Return the rows of a table, which needs no image column, or None if `path` is plain text."""
    options, lines = ReadOptions(), io.StringIO(_read_table_text(path)).readlines() or [""]
    is_table_file = path.suffix.lower() in (".csv", ".tsv", ".xlsx")
    header_index, delimiter, header = _find_header(lines if is_table_file else lines[:1], options)
    names = find_caption_columns(header, options)
    if (names and find_image_columns(header, options)) or (len(header) > 1 and any(map(is_image_name, header))):
        return read_delimited(path, options).rows
    if not is_table_file:
        return None
    if not names:
        rows = [split_line(line, "\t" if path.suffix.lower() == ".tsv" else ",") for line in lines]
        require(
            all(len(cells) < 2 for cells in rows),
            f"{path} has several columns, and none is named 'caption'. Add a header, or use a .txt file.",
        )
        return [Row(None, cells, None, str(path)) for cells in rows]
    columns = Columns(names[0], names, None)
    entries = parse_entries(path, lines, header_index + 1, delimiter, header, columns)
    return [build_row(location, cells, None, columns) for location, cells in entries]


def _read_table_text(path: Path) -> str:
    """Return the text of a delimited file, or the first worksheet of an .xlsx file as CSV with one line per row."""
    if path.suffix.lower() != ".xlsx":
        return read_text(path)
    import openpyxl  # slow to import

    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n")
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # about unsupported styles
            worksheet: Any = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets[0]
            worksheet.reset_dimensions()  # some writers store wrong ones
            for row in worksheet.values:
                writer.writerow("" if cell is None else " ".join(str(cell).splitlines()) for cell in row)
    except Exception as error:  # the zip and XML layers each have their own types
        raise ClipminiError(f"{path} is not a readable .xlsx workbook: {error}") from error
    return text.getvalue()


def _find_header(lines: list[str], options: ReadOptions) -> tuple[int, str, list[str]]:
    """Return the (line index, delimiter, cells) that best match known column names. Titles may precede the header."""

    def score_candidate(candidate: tuple[int, str, list[str]]) -> tuple[int, bool]:
        header = candidate[2]
        return bool(find_image_columns(header, options)) + bool(find_caption_columns(header, options)), len(header) > 1

    candidates = (
        (index, delimiter, split_line(line, delimiter))
        for index, line in enumerate(lines[:MAX_HEADER_LINE])
        for delimiter in DELIMITERS
    )
    return max(candidates, key=score_candidate)


def _read_without_header(path: Path, lines: list[str], options: ReadOptions) -> Source | None:
    """Read a table whose first row names an image. Its columns are named 1, 2, 3, and detected by their contents."""
    first_lines = [line for line in lines[:MAX_HEADER_LINE] if line.strip()]
    for delimiter in DELIMITERS:
        rows = [split_line(line, delimiter) for line in first_lines]
        column_count = min((len(row) for row in rows if len(row) > 1), default=0)
        if len(rows[0]) < 2 or (image_index := _find_image_cell(rows[0][:column_count], path, options)) is None:
            continue
        header = [str(index + 1) for index in range(column_count)]
        values = {name: [row[i] for row in rows if len(row) > 1] for i, name in enumerate(header) if i != image_index}
        split = next((name for name, cells in values.items() if are_split_names(cells)), None)
        candidates = [name for name in values if name != split]
        text_columns = [name for name in candidates if not all(re.fullmatch(r"[\d.]*", cell) for cell in values[name])]
        captions = [options.caption_column] if options.caption_column else text_columns or candidates
        require(
            len(captions) == 1 and captions[0] in values,
            f"{path} has no header, and the caption could be in column {' or '.join(text_columns or candidates)}. "
            "Select one by its number with --data.caption_column.",
        )
        columns = Columns(header[image_index], captions, split, is_labeled=bool(options.caption_template))
        entries = parse_entries(path, lines, 0, delimiter, header, columns)
        return read_entries(path, entries, options, "a table with no header", columns)
    return None


def _find_image_cell(cells: list[str], table_path: Path, options: ReadOptions) -> int | None:
    """Return the index of the cell that is an image's file name, or else of the only cell that is an image's id."""
    if (number := options.image_column or "").isdecimal() and 0 < int(number) <= len(cells):
        return int(number) - 1
    for index, cell in enumerate(cells):
        if is_image_name(cell):
            return index
    images = resolve_images(filter(None, cells), table_path.parent, options)
    indices = [index for index, cell in enumerate(cells) if cell and images[cell].signature != MISSING]
    return indices[0] if len(indices) == 1 else None
