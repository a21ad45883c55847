"""Images with one caption file each: text, img2dataset's JSON, or Google Takeout's JSON."""

import json
import re
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from clipmini.data.readers.cells import InvalidCaptionError, parse_captions
from clipmini.data.readers.columns import find_caption_columns
from clipmini.data.readers.image_paths import make_image_file
from clipmini.data.readers.json_files import parse_json
from clipmini.data.readers.options import ReadOptions
from clipmini.data.records import Row, Source, make_invalid_row
from clipmini.errors import ClipminiError, require
from clipmini.io.text import TextDecodeError, decode_text

TEXT_SUFFIXES = (".txt", ".caption", ".captions", ".cap")
# Takeout truncates long names anywhere, and appends a copy's number: a.jpg.supplemental-m(1).json.
TAKEOUT_NAME = re.compile(r"(?P<stem>.+)(?P<suffix>\.\w{3,4})(\.s[a-z-]*|\.)?(?P<copy>\(\d+\))?\.json")
TAKEOUT_MAX_NAME_LENGTH = 46


def find_sidecars(images: list[Path], files: list[Path], options: ReadOptions) -> list[Path | None]:
    """Return each image's caption file. Text takes precedence over JSON, which often only repeats it."""
    by_suffix = {suffix: _match_sidecars(images, files, suffix) for suffix in (*TEXT_SUFFIXES, ".json")}
    if any(selected := by_suffix.get("." + (options.caption_column or "").lstrip(".").lower(), [])):
        return selected
    text_sidecars = []
    for candidates in zip(*(by_suffix[suffix] for suffix in TEXT_SUFFIXES), strict=True):
        paths = list(filter(None, candidates))
        if len(paths) > 1:
            raise ClipminiError(
                f"Both {paths[0]} and {paths[1].name} could be the caption. "
                f"Select one with --data.caption_column {paths[1].suffix}"
            )
        text_sidecars.append(paths[0] if paths else None)
    return text_sidecars if any(text_sidecars) else by_suffix[".json"]


def _match_sidecars(images: list[Path], files: list[Path], suffix: str) -> list[Path | None]:
    candidates = [path for path in files if path.suffix.lower() == suffix]
    if not candidates:
        return [None] * len(images)
    index = {_make_key(path.with_suffix("")): path for path in candidates}
    if suffix == ".json":
        for path in candidates:
            if match := TAKEOUT_NAME.fullmatch(path.name):
                image_name = f"{match['stem']}{match['copy'] or ''}{match['suffix']}"
                index.setdefault(_make_key(path.with_name(image_name)), path)

    def find_sidecar(image: Path) -> Path | None:
        names = (image.stem, image.name, image.name[:TAKEOUT_MAX_NAME_LENGTH])
        return next(filter(None, (index.get(_make_key(image.with_name(name))) for name in names)), None)

    sidecars = list(map(find_sidecar, images))
    by_stem = {path.stem: path for path in candidates}
    has_unique_stems = len(by_stem) == len(candidates) and len({image.stem for image in images}) == len(images)
    if not any(sidecars) and has_unique_stems:  # the captions may be in a directory of their own
        return [by_stem.get(image.stem) for image in images]
    return sidecars


def _make_key(path: Path) -> str:
    return unicodedata.normalize("NFC", str(path))


def read_sidecars(directory: Path, images: list[Path], sidecars: list[Path | None], options: ReadOptions) -> Source:
    first_sidecar = next(filter(None, sidecars))
    is_takeout = first_sidecar.suffix.lower() == ".json" and b'"photoTakenTime"' in first_sidecar.read_bytes()
    if is_takeout and not options.caption_column:
        options = replace(options, caption_column="description")
    rows, skipped = [], []
    for path, sidecar in zip(images, sidecars, strict=True):
        row = Row(make_image_file(path.relative_to(directory).as_posix(), path), [], None, str(directory))
        row = add_sidecar_captions(row, str(sidecar), sidecar.read_bytes, options) if sidecar else row
        if is_takeout and not (row.error or any(row.captions)):  # normal in a photo library
            skipped.append(f"{path}: it has no description")
        else:
            rows.append(row)
    require(rows, f"No image in {directory} has a description. Caption by album with --data.caption_template '{{}}'.")
    layout = "Google Takeout" if is_takeout else "images with a caption file each"
    return Source(rows, layout, {"images": "the files", "captions": f"the {first_sidecar.suffix} files"}, skipped)


def add_sidecar_captions(row: Row, name: str, read_bytes: Callable[[], bytes], options: ReadOptions) -> Row:
    """Return `row` with the captions of the file `name`: one per line, or a JSON field."""
    try:
        text = decode_text(read_bytes(), name)
        if not name.lower().endswith(".json"):
            captions = [line.strip() for line in text.split("\n") if line.strip()]
        elif isinstance(content := parse_json(text), dict):
            captions = _parse_caption_field(content, name, options)
        else:
            captions = parse_captions(content)
    except (OSError, json.JSONDecodeError, InvalidCaptionError, TextDecodeError) as error:
        return make_invalid_row(name, getattr(error, "strerror", None) or str(error))
    return row._replace(captions=captions)


def _parse_caption_field(content: Mapping[str, object], name: str, options: ReadOptions) -> list[str]:
    keys = find_caption_columns(list(content), options)
    require(
        len(keys) < 2,
        f"The caption in {name} could be {' or '.join(map(repr, keys))}. Name one with --data.caption_column.",
    )
    return parse_captions(content[keys[0]]) if keys else []
