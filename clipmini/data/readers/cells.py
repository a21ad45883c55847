"""Parsing the captions in one table cell or JSON value."""

import ast
import json
import math
import re
from contextlib import suppress
from typing import Any

CAPTION_NAMES = re.compile(r"(caption|text|title|description|sentence|comment|prompt|alttext|txt|raw)s?")
ASSISTANT_ROLES = ("gpt", "assistant", "model", "bot")
SPREADSHEET_ERROR = re.compile(r"#(N/A|N/D|NV|N/B|NAME\?|DIV/0!|[A-ZÀ-Ü¡¿]{3,9}[!?])|Err:\d{3}")
SERIALIZED_OBJECT = re.compile(r"""\[?\s*\{\s*(['"]).*?\1\s*:|\[\s*\[\s*['"]""")
LIST_ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|nan|None|null|\.\.\."""
LIST_REPR = re.compile(rf"(?:array\()?[\[(]\s*((?:(?:{LIST_ITEM})[\s,]*)+)[\])](?:,\s*dtype=[^)]*\))?", re.DOTALL)


class InvalidCaptionError(ValueError):
    """The message is only the reason. The caller adds the location."""


def normalize_name(name: str) -> str:
    """Casefold a column name, and remove everything but its letters and digits."""
    return re.sub(r"[\W_]", "", name.casefold())


def parse_captions(value: Any) -> list[str]:
    """Return the captions in a string, list, object or conversation. A missing caption is an empty string."""
    if isinstance(value, str):
        text = value.strip()
        if SPREADSHEET_ERROR.fullmatch(text):
            raise InvalidCaptionError(f"its caption is the spreadsheet error {text}")
        if SERIALIZED_OBJECT.match(text):
            return parse_captions(_parse_object(text))
        return _parse_list_repr(text) if text.startswith(("[", "(", "array(")) else [text]
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return [""]
    if isinstance(value, list):
        if value and all(isinstance(turn, dict) and turn.keys() & {"from", "role"} for turn in value):
            return _parse_conversation(value)
        return [caption for item in value for caption in parse_captions(item)]
    if isinstance(value, dict):
        keys = [key for key in value if CAPTION_NAMES.fullmatch(normalize_name(str(key)))]
        keys = keys or [key for key in value if key in ("choices", "label", "labels")]
        if len(keys) == 1:
            return parse_captions(value[keys[0]])
    if isinstance(value, dict | bytes):
        raise InvalidCaptionError("its caption is JSON or binary data; name a text column with --data.caption_column")
    return [str(value)]


def _parse_object(text: str) -> Any:
    """Parse a cell that contains a JSON or Python object, as labeling tools and pandas write them."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(text)
    raise InvalidCaptionError("its caption is malformed JSON")


def _parse_list_repr(text: str) -> list[str]:
    """Parse ['a dog', 'a pet'], as pandas writes a list, or ['a dog' 'a pet'], as it writes a NumPy array."""
    if not (match := LIST_REPR.fullmatch(text)):
        return [text]
    items = re.findall(LIST_ITEM, match[1], re.DOTALL)
    if "..." in items:
        raise InvalidCaptionError("its list of captions was abbreviated with '...' when it was written")
    try:
        return [ast.literal_eval(item).strip() if item[0] in "'\"" else "" for item in items]
    except SyntaxError, ValueError:
        return [text]


def _parse_conversation(turns: list[dict[str, Any]]) -> list[str]:
    """Return the assistant's first turn, which describes the image. Later turns answer questions about it."""
    for turn in turns:
        if str(turn.get("from") or turn.get("role")).lower() in ASSISTANT_ROLES:
            return parse_captions(turn.get("value") or turn.get("content"))
    return [""]
