"""The output of every reader: images with their captions and an optional split."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from clipmini.data.split_names import parse_split_name
from clipmini.io.discovery import ImageFile
from clipmini.io.text import normalize_text

MAX_CAPTION_LENGTH = 20_000


class Row(NamedTuple):
    """One unvalidated entry of a source. `location` is for messages, and `error` says why the row is invalid."""

    image: ImageFile | None
    captions: list[str]
    split: str | None
    location: str
    error: str = ""
    labels: tuple[str, ...] = ()  # set when the captions are generated from labels


def make_invalid_row(location: object, error: str) -> Row:
    return Row(None, [], None, str(location), error)


@dataclass
class Record:
    """An image with all of its captions. `content_hash` and `byte_count` are set once the image has been read."""

    image: ImageFile
    captions: list[str]
    split: str | None
    location: str
    content_hash: str = ""
    byte_count: int = 0
    labels: list[str] = field(default_factory=list)  # as the source spells them


@dataclass
class Source:
    """The result of a reader.

    Attributes:
        layout: A description of the source's format.
        read_from: The columns or files that gave the `images`, `captions` and `splits`.
        skipped: A `name: reason` message for each entry that was excluded without being an error.
        notes: Caveats to print with the metrics.
        is_labeled: Whether the reader found class labels, which it returns as the rows' captions.
        caption_template: The template with which `read_source` has turned those labels into captions.
        has_embedded_images: Whether the images are stored in the rows, so that the user cannot move one.
        has_split_directories: Whether the splits come from the names of the images' directories.
        uses_flickr8k_protocol: Whether a caption is a positive only for its own image, even if another has it too.
        is_synthetic: Whether clipmini drew the images, so that none is a duplicate.
        get_swapped_captions: Returns false captions with the same words as a true one, if the source can tell.
    """

    rows: list[Row]
    layout: str
    read_from: dict[str, str]
    skipped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    is_labeled: bool = False
    caption_template: str | None = None
    has_embedded_images: bool = False
    has_split_directories: bool = False
    uses_flickr8k_protocol: bool = False
    is_synthetic: bool = False
    get_swapped_captions: Callable[[str], list[str]] | None = None


def merge_rows(rows: Iterable[Row]) -> tuple[list[Record], list[str]]:
    """Return one record per (image, split), sorted by name, and an error message for each invalid row."""
    records: dict[tuple[str, str], Record] = {}
    errors = []
    for image, captions, split_name, location, error, labels in rows:
        split = None if split_name is None else parse_split_name(split_name)
        if error or image is None:
            errors.append(f"{location}: {error or 'no image is named'}")
        elif split_name is not None and split is None:
            errors.append(
                f"{location}: the split is {repr(split_name) if split_name else 'blank'}, not train, val or test"
            )
        elif any(len(caption) > MAX_CAPTION_LENGTH for caption in captions):
            errors.append(f"{location}: {image.name} has a caption over the limit of {MAX_CAPTION_LENGTH:,} characters")
        else:
            valid_captions = list(filter(None, map(normalize_text, captions)))
            if len(valid_captions) < max(1, len(captions)):
                errors.append(f"{location}: {image.name} has an empty caption, or none")
            if valid_captions:
                record = records.setdefault((image.name, split or ""), Record(image, [], split, location))
                record.captions.extend(valid_captions)
                record.labels.extend(filter(None, labels))
    return [records[key] for key in sorted(records)], errors


def has_distinct_captions(records: Iterable[Record]) -> bool:
    """Return whether two of `records` differ in their set of captions, ignoring case."""
    caption_sets = ({caption.casefold() for caption in record.captions} for record in records)
    first = next(caption_sets, None)
    return any(captions != first for captions in caption_sets)
