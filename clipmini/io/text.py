"""Decoding, normalizing and escaping user text, and caption templates."""

import io
import re
import unicodedata
from contextlib import suppress
from pathlib import Path

from clipmini.errors import ClipminiError, require

# Control codes can drive a terminal, direction overrides can disguise a name, and surrogates cannot be encoded.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e\ud800-\udfff]")
SURROGATES = re.compile(r"[\ud800-\udfff]")  # Python's escapes for file name bytes that are not UTF-8


class TextDecodeError(ClipminiError):
    """The file is not UTF-8. Guessing another encoding could silently corrupt captions."""


def read_text(path: Path) -> str:
    return decode_text(path.read_bytes(), path)


def decode_text(content: bytes, name: object) -> str:
    """Decode UTF-8 `content`, removing a BOM and normalizing newlines. `name` is used in the error message."""
    with suppress(UnicodeDecodeError):
        if b"\0" not in content:
            return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    raise TextDecodeError(f"{name} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, 'CSV UTF-8').")


def read_lines(path: Path) -> list[str]:
    """Return the stripped, non-blank lines of `path`."""
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def normalize_text(text: str) -> str:
    """Apply Unicode NFC, replace surrogates, and collapse whitespace."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", SURROGATES.sub("\N{REPLACEMENT CHARACTER}", text))
    return " ".join(text.split())


def escape_text(text: str) -> str:
    """Replace each unprintable character with its escape sequence, such as \\x1b."""
    return UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def fill_template(template: str, label: str) -> str:
    require("{}" in template, f"The template '{template}' needs {{}} for the label, as in 'a photo of a {{}}'.")
    return template.replace("{}", label.replace("_", " "))


def extract_label(template: str, caption: str) -> str | None:
    """Return the label from which `fill_template` made `caption`, or None."""
    pattern = re.escape(normalize_text(template)).replace(re.escape("{}"), "(.+)")
    match = re.fullmatch(pattern, caption)
    return match[1] if match else None
