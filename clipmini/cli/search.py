"""`clipmini search`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from clipmini.cli.model_loading import load_model
from clipmini.cli.terminal import format_table, print_json, print_lines, print_paths
from clipmini.data.readers.tables import read_captions
from clipmini.errors import require
from clipmini.inference import caption_gallery, image_gallery

log = logging.getLogger(__name__)
LOW_PROBABILITY = 0.001
COLUMN_FORMATS = {"score": ".3f", "probability": ".1%"}


def run_command(
    images: Path | None = None,
    captions: Path | None = None,
    query_texts: Sequence[str] = (),
    query_images: Sequence[Path] = (),
    top_k: int = 5,
    min_score: float | None = None,
    as_paths: bool = False,
    as_json: bool = False,
    **model_options: Any,
) -> None:
    require(images or not as_paths, "--paths prints image paths, so it needs --images in place of --captions.")
    require(min_score is None or -1 <= min_score <= 1, f"--min_score is {min_score}, but must be a cosine in [-1, 1].")
    model = load_model(**model_options)
    # Queries are validated before the gallery is encoded, which is slow.
    for path in query_images:
        require(path.is_file(), f"There is no image at {path}.")
    for text in query_texts:
        model.require_known_word(text)
    gallery = caption_gallery(model, read_captions(captions)) if captions else image_gallery(model, images or "")
    searches = [(text, gallery.search_text(text, top_k)) for text in query_texts]
    searches += [(str(path), gallery.search_image(path, top_k)) for path in query_images]

    results: list[dict[str, Any]] = []
    is_cross_modal = bool(images) == bool(query_texts)
    for query, all_matches in searches:
        matches = [match for match in all_matches if min_score is None or match.score >= min_score]
        scores = torch.tensor([match.score for match in matches])
        probabilities = model.compute_match_probabilities(scores) if is_cross_modal else None
        if not matches:
            log.warning(
                f"No match for '{query}'" + (f": the best score is {all_matches[0].score:.3f}." if all_matches else ".")
            )
        elif probabilities is not None and probabilities[0] < LOW_PROBABILITY:
            log.warning(f"No likely match for '{query}': the best has a probability below {LOW_PROBABILITY:.1%}.")
        for index, (item, score) in enumerate(matches):
            result: dict[str, Any] = {"query": query} if len(searches) > 1 else {}
            result |= {"rank": index + 1, "score": round(score, 4)}
            result |= {} if probabilities is None else {"probability": round(probabilities[index].item(), 6)}
            results.append(result | {"caption" if captions else "image": item})

    if as_json:
        print_json(results)
    elif as_paths:
        print_paths(dict.fromkeys(result["image"] for result in results))
    elif results:
        rows = [[format(value, COLUMN_FORMATS.get(key, "")) for key, value in result.items()] for result in results]
        print_lines(format_table(rows, list(results[0])))
