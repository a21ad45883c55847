"""JSON Lines, and JSON as a list of rows, by column, by split, by file name, or in COCO's or Karpathy's format."""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from clipmini.data.readers.columns import Entries, find_caption_columns, find_image_columns, read_entries
from clipmini.data.readers.labeling_tools import convert_label_studio_task, is_label_studio_task
from clipmini.data.readers.options import ReadOptions
from clipmini.data.records import Source
from clipmini.data.split_names import parse_split_name
from clipmini.errors import ClipminiError, require
from clipmini.io.text import read_text

NOT_AN_OBJECT = 'it must be an object like {"image": "a.jpg", "caption": "a dog"}'
COCO_LAYOUT, KARPATHY_LAYOUT = "COCO captions", "Karpathy JSON"


def parse_json(text: str) -> Any:
    """Parse `text`, keeping floats as strings and mapping NaN, which pandas writes for a missing value, to None."""
    try:
        return json.loads(text, parse_float=str, parse_constant=lambda _: None, object_pairs_hook=_build_object)
    except RecursionError:
        raise json.JSONDecodeError("it is nested too deeply", "", 0) from None
    except KeyError as error:
        position = max(0, text.rfind(json.dumps(error.args[0])))
        raise json.JSONDecodeError(f"the key {error} occurs twice in one object", text, position) from None


def _build_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Raise KeyError for a duplicate key with different values, of which `dict` would silently keep the last."""
    result = dict(pairs)
    for key, value in pairs if len(result) < len(pairs) else ():
        if result[key] != value:
            raise KeyError(key)
    return result


def read_json_lines(path: Path, options: ReadOptions) -> Source:
    entries: Entries = []
    for line_number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            try:
                cells = parse_json(line)
                entries.append((f"{path} line {line_number}", cells if isinstance(cells, dict) else NOT_AN_OBJECT))
            except json.JSONDecodeError as error:
                entries.append((f"{path} line {line_number}", f"it is not valid JSON ({error.msg})"))
    return read_entries(path, entries, options, "JSON Lines")


def read_json(path: Path, options: ReadOptions) -> Source:
    try:
        content = parse_json(read_text(path))
    except json.JSONDecodeError as error:
        if error.msg == "Extra data":  # JSON Lines with a .json suffix
            return read_json_lines(path, options)
        raise ClipminiError(f"{path} is not valid JSON: {error}.") from error
    require(content and isinstance(content, list | dict), f"{path} has no rows.")
    layout, rows = ("a JSON list", content) if isinstance(content, list) else _extract_rows(content, options, path)
    if all(map(is_label_studio_task, rows)):
        layout, rows = "a Label Studio export", list(map(convert_label_studio_task, rows))
    unit = "image" if layout in (COCO_LAYOUT, KARPATHY_LAYOUT) else "entry"
    entries: Entries = [
        (f"{path} {unit} {number}", row if isinstance(row, dict) else NOT_AN_OBJECT)
        for number, row in enumerate(rows, 1)
    ]
    # COCO has annotations/captions_train2017.json, with train2017/ beside annotations/ or under images/.
    root, subset = path.parent.parent, path.stem.rpartition("_")[2]
    candidates = [root / subset, root / "images" / subset, root / "images"] if layout == COCO_LAYOUT else []
    return read_entries(path, entries, options, layout, extra_directories=list(filter(Path.is_dir, candidates))[:1])


def _extract_rows(content: dict[str, Any], options: ReadOptions, path: Path) -> tuple[str, list[Any]]:
    """Return the layout of a top-level JSON object, and its rows."""
    tables = {
        key: rows for key, rows in content.items() if isinstance(rows, list) and rows and isinstance(rows[0], dict)
    }
    if {"images", "annotations"} <= tables.keys():
        return COCO_LAYOUT, _convert_coco(content, options, path)
    if "images" in tables and "sentences" in tables["images"][0]:
        return KARPATHY_LAYOUT, list(map(_convert_karpathy_image, tables["images"]))
    if all(map(parse_split_name, content)):
        return "JSON by split", [
            row | {"split": split} if isinstance(row, dict) else row
            for split, value in content.items()
            for row in (value if isinstance(value, list) else _extract_rows(value, options, path)[1])
        ]
    if find_image_columns(list(content), options) and find_caption_columns(list(content), options) and not tables:
        columns = [
            value if isinstance(value, list) else list(value.values())
            for value in content.values()
            if isinstance(value, list | dict)
        ]
        require(
            len(columns) == len(content) and len(set(map(len, columns))) == 1,
            f"The columns of {path} are not lists of equal length.",
        )
        return "JSON by column", [dict(zip(content, cells, strict=True)) for cells in zip(*columns, strict=True)]
    image_tables = [rows for rows in tables.values() if find_image_columns(list(rows[0]), options)]
    if len(image_tables) == 1:
        return "a JSON list", image_tables[0]
    return "JSON keyed by file name", [_convert_keyed_entry(name, value, options) for name, value in content.items()]


def _convert_keyed_entry(file_name: str, value: Any, options: ReadOptions) -> dict[str, Any]:
    image_cell = {options.image_column or "image": file_name}
    if not isinstance(value, dict):
        return image_cell | {"label" if options.caption_template else "caption": value}
    has_image_key = any(key not in ("id", "key", "name") for key in find_image_columns(list(value), options))
    return value if has_image_key else value | image_cell


def _convert_coco(content: dict[str, Any], options: ReadOptions, path: Path) -> list[Any]:
    keys = find_caption_columns(list(content["annotations"][0]), options)
    require(
        len(keys) == 1,
        f"The annotations in {path} have no captions; they may be boxes or masks. Set --data.source to COCO's "
        "captions file, or name the field with --data.caption_column.",
    )
    captions = defaultdict(list)
    for annotation in content["annotations"]:
        if isinstance(annotation, dict):
            captions[str(annotation.get("image_id"))].append(annotation.get(keys[0]))
    images = {str(image.get("id")): image for image in content["images"] if isinstance(image, dict)}
    rows = []
    for image_id in images | captions:
        image = images.get(image_id, {})
        cells = {options.image_column or "file_name": image.get("file_name"), keys[0]: captions[image_id]}
        rows.append(cells | _get_split_cell(image))
    return rows


def _convert_karpathy_image(image: Any) -> Any:
    if not isinstance(image, dict):
        return image
    file_name = image.get("filename") and Path(image.get("filepath", ""), image["filename"]).as_posix()
    return {"filename": file_name, "sentences": image.get("sentences")} | _get_split_cell(image)


def _get_split_cell(image: dict[str, Any]) -> dict[str, Any]:
    return {"split": image["split"]} if "split" in image else {}
