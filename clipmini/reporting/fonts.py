"""Choosing system fonts for users' text in figures, and wrapping that text by its measured width."""

import logging
from contextlib import suppress
from functools import cache

import emoji
import regex
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font, LoadFlags

log = logging.getLogger(__name__)
DEFAULT_FAMILY = "DejaVu Sans"  # which Matplotlib includes
ELLIPSIS, MEASURING_SIZE = " …", 100
logging.getLogger("matplotlib.font_manager").setLevel(logging.ERROR)  # a fallback font may have no bold weight


def find_font_families(text: str) -> list[str]:
    """Return the default family, then a fallback for each character of `text` that it lacks."""
    families = [_find_family(character) for character in dict.fromkeys(text) if character.isprintable()]
    if None in families:
        _warn_about_missing_glyphs()
    return list(dict.fromkeys([DEFAULT_FAMILY, *filter(None, families)]))


def measure_text(text: str, is_bold: bool = False) -> float:
    """Return the width of one line of `text`, as a multiple of the font size."""
    return sum(_measure_character(character, is_bold) for character in text)


def wrap_text(text: str, max_width: float, max_lines: int, is_bold: bool = False) -> str:
    """Break `text` at spaces, or within a word that exceeds `max_width`, which is a multiple of the font size."""
    lines = [""]
    for word in regex.findall(r" ?[^ ]+", emoji.replace_emoji(text, _get_drawable_emoji)):
        for piece in [word] if measure_text(word, is_bold) <= max_width else regex.findall(r"\X", word):
            if measure_text(lines[-1] + piece, is_bold) <= max_width:
                lines[-1] += piece
            elif len(lines) < max_lines:
                lines.append(piece.lstrip())
            else:
                while lines[-1] and measure_text(lines[-1] + ELLIPSIS, is_bold) > max_width:
                    lines[-1] = lines[-1][:-1]
                return "\n".join(lines) + ELLIPSIS
    return "\n".join(lines)


def _get_drawable_emoji(characters: str, properties: dict[str, str]) -> str:
    """Return an emoji, or its name if no font has it. Matplotlib cannot draw bitmap fonts, such as Apple's emoji."""
    return characters if all(map(_find_family, filter(str.isprintable, characters))) else properties["en"]


@cache
def _warn_about_missing_glyphs() -> None:
    log.warning(
        "No usable font has some characters of the captions, so figures draw them as boxes. The report's page and "
        "TensorBoard's Text tab show them correctly."
    )


@cache
def _find_family(character: str) -> str | None:
    if _load_font(DEFAULT_FAMILY).get_char_index(ord(character)):
        return DEFAULT_FAMILY
    for family in _list_families():
        with suppress(OSError, RuntimeError, ValueError):  # Matplotlib's font list may be outdated
            if _load_font(family).get_char_index(ord(character)):
                return family
    return None


@cache
def _list_families() -> list[str]:
    """Return the system's families, sans-serif first. A "Last Resort" font has a box for every character."""
    names = {entry.name for entry in font_manager.fontManager.ttflist if entry.style == "normal"}
    usable = [name for name in names if "lastresort" not in name.replace(" ", "").lower()]
    return sorted(usable, key=lambda name: ("Sans" not in name, name))


@cache
def _measure_character(character: str, is_bold: bool) -> float:
    if not (family := _find_family(character)):
        return 1.2  # the box of a missing glyph
    font = _load_font(family, is_bold)
    font.set_size(MEASURING_SIZE, 72)
    return font.load_char(ord(character), LoadFlags.NO_HINTING).linearHoriAdvance / 2**16 / MEASURING_SIZE


def _load_font(family: str, is_bold: bool = False) -> FT2Font:
    properties = font_manager.FontProperties(family=[family], weight="bold" if is_bold else "normal")
    return font_manager.get_font(font_manager.findfont(properties, fallback_to_default=False))
