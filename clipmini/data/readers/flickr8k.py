"""Flickr8k in the layout of its two original zip files. The Kaggle copy is an ordinary table."""

import hashlib
import re
from collections import defaultdict
from pathlib import Path

from clipmini.data.readers.image_paths import make_image_file
from clipmini.data.records import Record, Row, Source
from clipmini.errors import ClipminiError, require
from clipmini.io.discovery import is_ignored
from clipmini.io.text import read_lines

CAPTION_FILE = "Flickr8k.token.txt"
SPLIT_FILES = {split: f"Flickr_8k.{split}Images.txt" for split in ("train", "dev", "test")}
MISSING_IMAGE = "2258277193_586949ec62.jpg.1"  # has captions, but was never distributed
IMAGE_COUNT = 8092
# Hashes of four long captions from the official validation split, and four from the test split.
CAPTION_HASHES = {"4f60a9b250", "b22e80f984", "9a7c8cc732", "879592ba33"}
CAPTION_HASHES |= {"52e95072de", "b00fc79768", "bbf0d1d3a6", "5829e3b162"}


def find_caption_file(directory: Path) -> Path | None:
    return next(filter(Path.is_file, [directory / CAPTION_FILE, *directory.glob(f"*/{CAPTION_FILE}")]), None)


def read_flickr8k(directory: Path, caption_path: Path) -> Source:
    captions = defaultdict(list)
    for line in read_lines(caption_path):
        key, _, caption = line.partition("\t")
        require("#" in key, f"{caption_path} must have lines like 'name.jpg#0<TAB>caption', not '{line[:80]}'.")
        captions[key.rpartition("#")[0]].append(caption)
    captions.pop(MISSING_IMAGE, None)

    split_paths = {split: caption_path.with_name(name) for split, name in SPLIT_FILES.items()}
    entries: list[tuple[str, str | None, Path]] = [(name, None, caption_path) for name in captions]
    read_from, skipped = {"captions": CAPTION_FILE}, []
    if any(path.exists() for path in split_paths.values()):
        entries = [(name, split, path) for split, path in split_paths.items() for name in read_lines(path)]
        read_from["splits"] = "the official lists"
        unlisted_names = sorted(captions.keys() - {name for name, _, _ in entries})
        skipped = [f"{name}: it is in none of the official splits" for name in unlisted_names]
    image_directory = _find_image_directory(directory, [name for name, _, _ in entries[:20]])
    rows = [
        Row(make_image_file(name, image_directory / name), captions[name], split, str(path))
        for name, split, path in entries
    ]
    read_from = {"images": image_directory.name, **read_from}
    return Source(rows, "Flickr8k's original layout", read_from, skipped, uses_flickr8k_protocol=True)


def _find_image_directory(directory: Path, image_names: list[str]) -> Path:
    for candidate in [directory, *sorted(directory.glob("*/")), *sorted(directory.glob("*/*/"))]:
        is_visible = not any(map(is_ignored, candidate.relative_to(directory).parts))
        if is_visible and any((candidate / name).exists() for name in image_names):
            return candidate
    raise ClipminiError(f"{directory} has Flickr8k's captions but not its images. Extract Flickr8k_Dataset.zip there.")


def is_flickr8k(records: list[Record]) -> bool:
    """Return whether `records` are Flickr8k or one of its evaluation splits, judging by their captions."""
    five_caption_count = sum(len(record.captions) == 5 for record in records)
    if not 990 <= five_caption_count <= len(records) <= IMAGE_COUNT:
        return False
    texts = (re.sub("[^a-z]", "", caption.lower()) for record in records for caption in record.captions)
    hashes = {hashlib.sha256(text.encode()).hexdigest()[:10] for text in texts if len(text) > 45}
    return len(hashes & CAPTION_HASHES) >= 3
