"""Detection of a source whose captions are clearly not captions, whichever reader produced them."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import PurePath

from clipmini.data.records import Record, has_distinct_captions
from clipmini.errors import require
from clipmini.io.discovery import is_image

SAMPLE_SIZE = 500
NUMBER = re.compile(r"[-+]?\d*\.?\d+(?:e[-+]?\d+)?")
ADVICE = "Name the captions with --data.caption_column, or generate them from labels with --data.caption_template."


def is_coordinates(caption: str) -> bool:
    """Return whether `caption` has four or more numbers, and at most one word per four numbers."""
    number_count = len(NUMBER.findall(caption))
    return number_count >= 4 and len(re.findall(r"[^\W\d_]+", NUMBER.sub(" ", caption))) <= number_count // 4


def is_json_or_markup(caption: str) -> bool:
    if re.match(r"<\?xml|<annotation|\[?\{['\"]\w[^'\"]*['\"]\s*:|\"[\w ]+\": |[{}\[\]],?$", caption):
        return True
    try:
        return isinstance(json.loads(caption), dict | list)
    except ValueError, RecursionError:
        return False


def is_path_or_url(caption: str) -> bool:
    return " " not in caption and (caption.startswith(("http://", "https://")) or is_image(PurePath(caption)))


INVALID_CAPTION_TYPES: dict[str, Callable[[str], bool]] = {
    "numbers, like box coordinates": is_coordinates,
    "JSON or markup": is_json_or_markup,
    "file names or URLs": is_path_or_url,
}


def validate_captions(records: Sequence[Record], location: str, caption_origin: str) -> None:
    """Raise if most sampled captions are of an invalid type, or if every image has the same captions."""
    captions = [caption for record in records[:: len(records) // SAMPLE_SIZE + 1] for caption in record.captions]
    subject = f"The captions of {location}, read from {caption_origin},"
    for description, is_invalid in INVALID_CAPTION_TYPES.items():
        invalid = list(filter(is_invalid, captions))
        example = "".join(invalid[:1])[:60]
        require(len(invalid) <= len(captions) / 2, f"{subject} are {description}, as in '{example}'. {ADVICE}")
    require(
        len(records) < 2 or has_distinct_captions(records),
        f"{subject} are the same for every image ('{captions[0][:60]}'), so there are no negatives. {ADVICE}",
    )
