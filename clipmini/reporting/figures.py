"""The figures of TensorBoard, the report and the README."""

import io
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image

from clipmini.data.split import Split
from clipmini.evaluation.classification import Classification
from clipmini.io.text import escape_text
from clipmini.reporting.examples import RetrievalExamples
from clipmini.reporting.fonts import find_font_families, measure_text, wrap_text

type Curve = dict[int, float]  # by step
type RunCurves = dict[str, dict[str, Curve]]  # by run, then by logged name

PANELS = {
    "loss": ("Loss", 1),
    "acc": ("In-batch accuracy, %", 100),
    "rsum": ("Recall sum, of 600", 100),
    "class_acc": ("Class accuracy, %", 100),
}
MAX_VALUES = {"acc": 100, "rsum": 600, "class_acc": 100}
OVERVIEW_COUNT = 4
MARKERS = "os^Dv"
CONTACT_SHEET = "a contact sheet"
DPI, MARGIN, TITLE_HEIGHT = 100, 12, 40
THUMBNAIL_SIZE, GAP = 104, 10
CORRECT_STYLE = {"color": "#0a6b2d", "weight": "bold"}
INCORRECT_STYLE = {"color": "#555555"}
warnings.filterwarnings("ignore", "Glyph .* missing from font")  # `find_font_families` logs that once


class Canvas:
    """A figure laid out in pixels from its top left corner, which renders much faster than a grid of axes."""

    def __init__(self, width: int, height: int, title: str) -> None:
        self.width, self.height = width + 2 * MARGIN, height + TITLE_HEIGHT + MARGIN
        self.figure = Figure((self.width / DPI, self.height / DPI), DPI)
        self.draw_text(0, -TITLE_HEIGHT // 2, title, size=11, weight="bold")

    def draw_text(self, x: float, y: float, text: str, **style: Any) -> None:
        style = {"size": 9, "va": "center", "family": find_font_families(text), **style}
        position = (x + MARGIN) / self.width, 1 - (y + TITLE_HEIGHT) / self.height
        self.figure.text(*position, text, parse_math=False, **style)

    def draw_caption(self, x: float, y: float, caption: str, width: int, max_lines: int, **style: Any) -> None:
        """Draw a user's `caption`, wrapped to `width` pixels."""
        max_width = width / math.ceil(style.get("size", 9) * DPI / 72)  # hinting rounds glyphs to whole pixels
        self.draw_text(
            x, y, wrap_text(escape_text(caption), max_width, max_lines, style.get("weight") == "bold"), **style
        )

    def draw_pixels(self, x: int, y: int, pixels: np.ndarray) -> None:
        self.figure.figimage(pixels, x + MARGIN, self.height - TITLE_HEIGHT - y - len(pixels), origin="upper")

    def draw_image(self, x: int, y: int, pixels: np.ndarray, size: int = THUMBNAIL_SIZE) -> None:
        self.draw_pixels(x, y, np.asarray(Image.fromarray(pixels).resize((size, size))))


def render_array(figure: Figure) -> np.ndarray:
    """Return `figure` as (H, W, 3) uint8 pixels."""
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]


def render_png(figure: Figure) -> bytes:
    """Return a PNG with metadata that lets a later command recognize and replace it."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", metadata={"Software": "clipmini", "Title": figure.get_label()})
    return buffer.getvalue()


def is_clipmini_png(path: Path, label: str = "") -> bool:
    with Image.open(path) as image:
        return (image.info.get("Software"), image.info.get("Title", "")) == ("clipmini", label)


def _get_mark(is_correct: Any) -> tuple[str, dict[str, str]]:
    return ("✓", CORRECT_STYLE) if is_correct else ("✗", INCORRECT_STYLE)


def draw_image_to_text(examples: RetrievalExamples, count: int, worst: bool = False) -> Figure:
    results, row_height = examples.select_queries("i2t", count, worst), THUMBNAIL_SIZE + 2 * GAP
    title = f"{'The worst' if results else 'No'} failures, image to text" if worst else "Image to text"
    canvas = Canvas(900, len(results) * row_height, f"{title}, among {len(examples.retrieval.i2t.gallery):,} captions")
    for row, (query, positive, rank, top_results) in enumerate(results):
        x, y = THUMBNAIL_SIZE + GAP, row * row_height
        canvas.draw_image(0, y, examples.get_pixels(query))
        canvas.draw_text(x, y + 8, f"best correct caption at rank {rank}", weight="bold")
        canvas.draw_caption(x, y + 24, examples.get_caption(positive), 250, 5, va="top", style="italic")
        for position, (index, is_positive) in enumerate(top_results):
            mark, style = _get_mark(is_positive)
            canvas.draw_text(380, y + 16 + 35 * position, f"{position + 1}. {mark}", **style)
            canvas.draw_caption(416, y + 16 + 35 * position, examples.get_caption(index), 475, 2, **style)
    return canvas.figure


def draw_text_to_image(examples: RetrievalExamples, count: int, worst: bool = False) -> Figure:
    results, row_height = examples.select_queries("t2i", count, worst), THUMBNAIL_SIZE + 3 * GAP
    title = f"{'The worst' if results else 'No'} failures, text to image" if worst else "Text to image"
    canvas = Canvas(930, len(results) * row_height, f"{title}, among {len(examples.retrieval.t2i.gallery):,} images")
    for row, (query, positive, rank, top_results) in enumerate(results):
        y = row * row_height
        canvas.draw_caption(0, y + THUMBNAIL_SIZE // 2, examples.get_caption(query), 210, 6)
        canvas.draw_image(225, y, examples.get_pixels(positive))
        canvas.draw_text(225, y + THUMBNAIL_SIZE + GAP, f"expected: rank {rank}", style="italic")
        for position, (index, is_positive) in enumerate(top_results):
            x, (mark, style) = 365 + position * (THUMBNAIL_SIZE + GAP), _get_mark(is_positive)
            canvas.draw_image(x, y, examples.get_pixels(index))
            canvas.draw_text(x, y + THUMBNAIL_SIZE + GAP, f"{position + 1}. {mark}", **style)
    return canvas.figure


def draw_similarity_matrix(examples: RetrievalExamples) -> Figure:
    images, texts, similarity, positive_mask = batch = examples.select_batch()
    cell_size, left, intensity = 56, 330, batch.normalized_similarity.T
    title = "Cosine similarity; positive pairs are in [brackets]"
    canvas = Canvas(left + cell_size * len(images), cell_size * (len(images) + 1), title)
    colors = colormaps["Blues"](intensity.numpy(), bytes=True)
    canvas.draw_pixels(left, cell_size, colors.repeat(cell_size, 0).repeat(cell_size, 1))
    for row, (image, text) in enumerate(zip(images, texts, strict=True)):
        y = (row + 1.5) * cell_size
        canvas.draw_image(left + row * cell_size + 2, 0, examples.get_pixels(image), cell_size - 4)
        canvas.draw_caption(left - GAP, y, examples.get_caption(text), left - 2 * GAP, 3, ha="right")
        for column in range(len(images)):
            value, color = f"{similarity[column, row]:.2f}", "white" if intensity[row, column] > 0.55 else "black"
            label = f"[{value}]" if positive_mask[column, row] else value
            canvas.draw_text(left + (column + 0.5) * cell_size, y, label, ha="center", color=color)
    return canvas.figure


def draw_prediction_grid(examples: RetrievalExamples) -> Figure:
    images, texts, similarity, positive_mask = examples.select_batch()
    count, indices, predictions = len(images), list(range(len(images))), similarity.argmax(1)
    image_hits, text_hits = positive_mask[indices, predictions], positive_mask[similarity.argmax(0), indices]
    title = (
        f"{count} images choose among their {count} captions: {image_hits.sum()}/{count} correct. "
        f"Captions choosing images: {text_hits.sum()}/{count}"
    )
    canvas = Canvas(940, 290 * math.ceil(count / 4), title)
    for index, image in enumerate(images):
        x, y = index % 4 * 238, index // 4 * 290
        mark, style = _get_mark(image_hits[index])
        predicted = examples.get_caption(texts[predictions[index]])
        canvas.draw_image(x, y, examples.get_pixels(image), 144)
        canvas.draw_caption(x, y + 152, f"{mark} {predicted}", 220, 4, va="top", **style)
        if not image_hits[index]:
            expected = f"expected: {examples.get_caption(texts[index])}"
            canvas.draw_caption(x, y + 218, expected, 220, 4, va="top", style="italic")
    return canvas.figure


def draw_confusion_matrix(classification: Classification) -> Figure:
    """Draw counts, shaded by their fraction of the row. The figure grows with the class count, to stay legible."""
    matrix = classification.compute_confusion_matrix()
    labels = [wrap_text(escape_text(name), 24, max_lines=1) for name in classification.classes]
    cell_size = 36 if len(labels) <= 20 else 20 if len(labels) <= 200 else 12
    margin, size = round(8 * DPI / 72 * max(map(measure_text, labels))) + 2 * GAP, cell_size * len(labels)
    canvas = Canvas(
        max(margin + size, 560), margin + size, "Confusion matrix: rows are true classes, columns are predictions"
    )
    fractions = (matrix / matrix.sum(1, keepdim=True).clamp(min=1)).sqrt()  # the root makes single errors visible
    colors = colormaps["Blues"](fractions.numpy(), bytes=True).repeat(cell_size, 0).repeat(cell_size, 1)
    colors[:: 5 * cell_size, :, :3] = colors[:, :: 5 * cell_size, :3] = 190  # grid lines lead the eye to the labels
    canvas.draw_pixels(margin, margin, colors)
    for index, label in enumerate(labels):
        center = margin + (index + 0.5) * cell_size
        canvas.draw_text(margin - GAP, center, label, ha="right", size=8)
        canvas.draw_text(center, margin - GAP, label, ha="center", va="bottom", rotation=90, size=8)
    for row, column in matrix.nonzero().tolist():
        x, y = margin + (column + 0.5) * cell_size, margin + (row + 0.5) * cell_size
        color = "white" if fractions[row, column] > 0.55 else "black"
        canvas.draw_text(x, y, str(int(matrix[row, column])), ha="center", size=7, color=color)
    return canvas.figure


def draw_overview(examples: RetrievalExamples, count: int = OVERVIEW_COUNT) -> dict[str, Figure]:
    """Return the figures that both TensorBoard and the report show, by their public names."""
    return {
        "heatmap": draw_similarity_matrix(examples),
        "image_to_text": draw_image_to_text(examples, count),
        "text_to_image": draw_text_to_image(examples, count),
    }


def draw_curves(runs: RunCurves) -> Figure:
    """Draw all `PANELS` side by side, with a legend."""
    figure, metrics = Figure((11, 3.4 + 0.7 * len(runs)), DPI, layout="constrained"), list_plotted_metrics(runs)
    lines: dict[str, Any] = {}
    for axes, metric in zip(figure.subplots(1, len(metrics)), metrics, strict=True):
        lines |= _plot_metric(axes, metric, runs)
    labels = [wrap_text(label, 34, max_lines=6) for label in lines]
    for text in figure.legend(lines.values(), labels, loc="outside lower center", ncols=2, frameon=False).get_texts():
        text.set(parse_math=False, family=find_font_families(text.get_text()))
    return figure


def list_plotted_metrics(runs: RunCurves) -> list[str]:
    has_classes = any("val/class_acc" in curves for curves in runs.values())
    return [metric for metric in PANELS if metric != "class_acc" or has_classes]


def draw_curve_panel(runs: RunCurves, metric: str) -> Figure:
    """Draw one panel that is narrow enough for a phone, without a legend."""
    figure = Figure((3.6, 2.8), 2 * DPI, layout="constrained")
    _plot_metric(figure.subplots(), metric, runs)
    return figure


def _plot_metric(axes: Any, metric: str, runs: RunCurves) -> dict[str, Any]:
    """Plot `metric` against the step, faint for training and with markers for validation. Return the lines by label."""
    (title, scale), lines = PANELS[metric], {}
    for index, (name, curves) in enumerate(runs.items()):
        marker_style = {"marker": MARKERS[index % len(MARKERS)], "markersize": 4}
        for split_name, style in (("train", {"alpha": 0.4}), ("val", marker_style)):
            if curve := curves.get(f"{split_name}/{metric}"):
                values = scale * np.array(list(curve.values()))
                [lines[f"{name}: {split_name}"]] = axes.plot(list(curve), values, f"C{index}", clip_on=False, **style)
    axes.set(title=title, xlabel="gradient step")
    if (maximum := MAX_VALUES.get(metric)) and axes.get_ylim()[1] > maximum:
        axes.set_ylim(top=maximum)
    axes.grid(alpha=0.3)
    return lines


def draw_contact_sheet(splits: Sequence[Split], images_per_split: int = 12, column_count: int = 6) -> Figure:
    """Draw evenly spaced images of each split as the model sees them, with their first captions."""
    cell_width, image_size, row_height = 160, 144, 220
    canvas_height = sum(
        TITLE_HEIGHT + math.ceil(min(images_per_split, len(split)) / column_count) * row_height for split in splits
    )
    canvas, top = Canvas(cell_width * column_count, canvas_height, "How the data was read"), 0
    for split in splits:
        canvas.draw_text(0, top + TITLE_HEIGHT // 3, f"{split.name}: {len(split):,} images", weight="bold")
        indices = np.linspace(0, len(split) - 1, min(images_per_split, len(split))).astype(int)
        for position, index in enumerate(indices):
            x, y = position % column_count * cell_width, top + TITLE_HEIGHT + position // column_count * row_height
            canvas.draw_image(x, y, split.picture(index), image_size)
            canvas.draw_caption(
                x, y + image_size + 4, split.records[index].captions[0], image_size + 6, 4, va="top", size=8
            )
        top += TITLE_HEIGHT + math.ceil(len(indices) / column_count) * row_height
    canvas.figure.set_label(CONTACT_SHEET)
    return canvas.figure
