"""The demo's search index, independent of its page."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from PIL import Image
from torch import Tensor

from clipmini.errors import ClipminiError, require
from clipmini.evaluation.splits import load_evaluation_dataset
from clipmini.inference import Encoder, Gallery, caption_gallery, image_gallery
from clipmini.io.discovery import map_in_threads, summarize_skipped
from clipmini.io.text import escape_text
from clipmini.reporting.page_images import make_thumbnail
from clipmini.reporting.summaries import get_image_name

RESULT_COUNT, SUGGESTION_COUNT, THUMBNAIL_SIZE = 8, 4, 256
MAX_SUGGESTION_CANDIDATES, MAX_SUGGESTION_LENGTH = 400, 70
COMMON_WORDS = ("people", "child", "dog", "cat", "food", "beach", "city", "mountains", "flowers", "car", "snow", "boat")


class SearchResult(NamedTuple):
    item: str
    score: float
    thumbnail: Image.Image


@dataclass
class DemoIndex:
    """The images and captions that the demo searches.

    Attributes:
        read_image: Returns the bytes of an item of `images`.
        description: Says what the images are.
        suggestions: Example queries.
    """

    images: Gallery
    read_image: Callable[[str], bytes]
    captions: Gallery | None
    description: str
    suggestions: list[str]

    def search_images(self, query: Tensor) -> tuple[list[SearchResult], str]:
        """Return the best matches that are still readable, and a warning about any that are not."""

        def load_thumbnail(item: str) -> Image.Image | None:
            try:
                return make_thumbnail(self.read_image(item), THUMBNAIL_SIZE)
            except OSError, ClipminiError:
                return None

        matches, results, missing_count = self.images.search_embedding(query, 8 * RESULT_COUNT), list[SearchResult](), 0
        while matches and (remaining := RESULT_COUNT - len(results)):
            batch, matches = matches[:remaining], matches[remaining:]
            thumbnails = list(map_in_threads(load_thumbnail, [item for item, _ in batch]))
            results += [SearchResult(*match, image) for match, image in zip(batch, thumbnails, strict=True) if image]
            missing_count += sum(image is None for image in thumbnails)
        warning = f"{missing_count} matching photos have moved or changed, and are not shown." if missing_count else ""
        return results, warning


def index_directory(model: Encoder, directory: Path, texts: list[str]) -> DemoIndex:
    images = image_gallery(model, directory.expanduser().absolute())
    description = f"The gallery is the {len(images.items):,} photos in {escape_text(str(directory))}."
    if images.skipped:
        skipped = summarize_skipped(f"{path.name}: {reason}" for path, reason in images.skipped.items())
        description += f" Skipped {len(images.skipped):,}: {escape_text(skipped)}"
    suggestions = suggest_queries(images, texts or model.checkpoint.classes or _get_known_words(model))
    captions = caption_gallery(model, texts) if texts else None
    return DemoIndex(images, lambda item: Path(item).read_bytes(), captions, description, suggestions)


def index_validation_split(model: Encoder, source: str | None, texts: list[str]) -> DemoIndex:
    require(source or model.checkpoint.source, "Give --images the directory of photos to search.")
    dataset = load_evaluation_dataset(model, source)
    split = dataset.make_splits(model.checkpoint.provenance).val
    description = f"The gallery is the {len(split):,} validation images of {escape_text(dataset.location)}."
    if dataset.location == "shapes":  # its validation split is so small that most queries would have no match
        description = (
            f"The gallery is all {len(dataset.samples)} shapes, of which {len(split)} were held out of training."
        )
        split = dataset.samples
    files = {get_image_name(record): record.image for record in split.records}
    images = Gallery(model, list(files), model.encode_pixels(split.get_pixels(model.preprocessing), "Encoding images"))
    captions = caption_gallery(model, texts or split.captions)
    suggestions = suggest_queries(images, captions.items)
    return DemoIndex(images, lambda item: files[item].read_bytes(), captions, description, suggestions)


def _get_known_words(model: Encoder) -> list[str]:
    """Prefer `COMMON_WORDS` to the model's vocabulary, which may contain stems."""
    words = [word for word in COMMON_WORDS if not model.find_unknown_words(word)]
    return words if len(words) >= SUGGESTION_COUNT else model.checkpoint.architecture.vocabulary or words


def suggest_queries(images: Gallery, candidates: list[str]) -> list[str]:
    """Return the `candidates` with the highest top-1 similarity, each matching a different image."""
    texts = [text for text in candidates if len(text) <= MAX_SUGGESTION_LENGTH]
    texts = texts or [textwrap.shorten(text, MAX_SUGGESTION_LENGTH) for text in candidates]
    gallery = caption_gallery(images.model, texts[:: len(texts) // MAX_SUGGESTION_CANDIDATES + 1])
    scores, image_indices = (gallery.embeddings @ images.embeddings.T).max(1)
    texts_by_image: dict[int, str] = {}
    for index in scores.argsort(descending=True).tolist():
        texts_by_image.setdefault(int(image_indices[index]), gallery.items[index])
    return list(texts_by_image.values())[:SUGGESTION_COUNT]
