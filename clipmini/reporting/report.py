"""A report on one or more runs: PNG figures, metrics.json and a self-contained page."""

import base64
import json
import logging
from collections.abc import Iterable
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.colors import to_hex
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from clipmini.checkpoint.runs import find_run_directory
from clipmini.checkpoint.settings import find_differing_settings
from clipmini.errors import require
from clipmini.evaluation.baseline import compare_with_baseline
from clipmini.evaluation.classification import compute_wilson_interval
from clipmini.evaluation.retrieval import RECALL_KS, Retrieval
from clipmini.evaluation.splits import embed_split, load_evaluation_dataset, resolve_split_name
from clipmini.inference.encoder import Encoder
from clipmini.io.text import escape_text
from clipmini.io.writing import require_replaceable, write_bytes, write_text
from clipmini.reporting import figures
from clipmini.reporting.class_report import ClassReport, build_class_report
from clipmini.reporting.comparison import build_run_labels, match_validation_steps
from clipmini.reporting.examples import RetrievalExamples
from clipmini.reporting.figures import Curve, RunCurves
from clipmini.reporting.page_images import encode_data_url, make_thumbnail, overlay_saliency

THUMBNAIL_SIZE, MAX_LABEL_ERRORS_SHOWN = 256, 48
FIGURE_NAMES = (
    "confusion_matrix",
    "curves",
    "heatmap",
    "image_to_text",
    "text_to_image",
    "prediction_grid",
    "worst_images",
    "worst_captions",
)


def write_report(
    models: Iterable[Encoder], output_directory: Path, source: str | None = None, split_name: str | None = None
) -> Path:
    """Write the report and return its page. All `models` share the curves and tables; the galleries show the first."""
    require_report_output(output_directory)
    runs: list[dict[str, Any]] = []
    settings, curves_by_run, first = [], {}, None
    for model in models:
        run_directory = find_run_directory(model.checkpoint)
        name = f"{run_directory.parent.name}/{run_directory.name}" if run_directory else model.checkpoint.path.name
        name = escape_text(name)
        name += f" ({len(runs) + 1})" if name in curves_by_run else ""
        curves_by_run[name] = read_curves(run_directory) if run_directory else {}
        entry, examples, class_report = evaluate_run(model, source, split_name)
        if not curves_by_run[name]:
            entry["notes"].append("No curves: the checkpoint is not in its run directory.")
        runs.append({"run": name, **entry})
        settings.append(model.checkpoint.settings)
        first = first or (model, examples, class_report)
    assert first
    labels = build_run_labels(list(curves_by_run), [run["recipe"] for run in runs], settings)
    for run, label in zip(runs, labels, strict=True):
        run["label"] = label

    metrics = {"runs": runs, "matched_steps": match_validation_steps(curves_by_run)}
    curves = {run["label"]: curves_by_run[run["run"]] for run in runs} if any(curves_by_run.values()) else {}
    _, examples, class_report = first
    pngs = render_figures(curves, examples, class_report)
    page = render_page(metrics, find_differing_settings(settings), curves, *first, pngs.get("confusion_matrix"))
    write_figures(output_directory, pngs)
    write_text(output_directory / "metrics.json", json.dumps(metrics, indent=2))
    write_text(output_directory / "report.html", page)
    return output_directory / "report.html"


def evaluate_run(
    model: Encoder, source: str | None, split_name: str | None
) -> tuple[dict[str, Any], RetrievalExamples, ClassReport | None]:
    """Return the model's entry in metrics.json, and its examples. The default split is `val`, or `unseen` images."""
    checkpoint, dataset = model.checkpoint, load_evaluation_dataset(model, source)
    test_name = resolve_split_name(dataset, checkpoint, "test")
    uses_val = split_name == "val" or (not split_name and test_name == "test")
    split, notes = dataset.select_split("val" if uses_val else test_name, checkpoint.provenance)
    retrieval = embed_split(model, split)
    retrieval.require_negatives()
    metrics, comparison = retrieval.compute_metrics(model.clip.scale, model.clip.bias, model.loss), None
    classes = dataset.get_classes(checkpoint.classes)
    if class_report := build_class_report(model, dataset, classes, split, retrieval) if classes else None:
        metrics |= class_report.classification.compute_metrics()
    if checkpoint.architecture.pretrained:
        test_split, _ = dataset.select_split(test_name, checkpoint.provenance)
        comparison = asdict(compare_with_baseline(model, test_split, classes))
    entry = {
        "recipe": checkpoint.run.name,
        "step": checkpoint.step,
        "split": split.name,
        "images": len(retrieval.i2t.queries),
        "captions": len(retrieval.t2i.queries),
        "notes": list(filter(None, [retrieval.describe_chance_result(metrics), *notes])),
        "scores": metrics,
        "recalls": build_recall_table(retrieval),
        "verdict": comparison,
        "classification": class_report and class_report.to_json(),
    }
    return entry, RetrievalExamples(retrieval, split), class_report


def render_page(
    metrics: dict[str, Any],
    differences: dict[str, list[Any]],
    curves: RunCurves,
    model: Encoder,
    examples: RetrievalExamples,
    class_report: ClassReport | None,
    confusion_png: bytes | None,
) -> str:
    """Render the page. Captions are HTML text, so that any script displays and the layout is responsive."""

    @cache
    def get_image_url(image_index: int) -> str:
        return encode_data_url(make_thumbnail(examples.get_file(image_index).read_bytes(), THUMBNAIL_SIZE))

    def get_saliency_url(image_index: int, text_index: int) -> str:
        content, query = examples.get_file(image_index).read_bytes(), examples.retrieval.t2i.queries[text_index]
        return encode_data_url(overlay_saliency(model, content, query, THUMBNAIL_SIZE))

    plotted = figures.list_plotted_metrics(curves) if curves else []
    panels = {figures.PANELS[name][0]: figures.draw_curve_panel(curves, name) for name in plotted}
    label_errors = []
    if class_report:
        label_errors = [
            (encode_data_url(make_thumbnail(record.image.read_bytes(), THUMBNAIL_SIZE)), record, suggested)
            for record, suggested in class_report.label_errors[:MAX_LABEL_ERRORS_SHOWN]
        ]
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    return environment.get_template("report.html").render(
        **metrics,
        has_curves=[bool(run_curves) for run_curves in curves.values()],
        differences={name: [escape_text(str(value)) for value in values] for name, values in differences.items()},
        panels={title: base64.b64encode(figures.render_png(panel)).decode() for title, panel in panels.items()},
        colors=[to_hex(f"C{index}") for index in range(len(metrics["runs"]))],
        examples=examples,
        confusion_png=confusion_png and base64.b64encode(confusion_png).decode(),
        label_errors=label_errors,
        escape_text=escape_text,
        get_image_url=get_image_url,
        get_saliency_url=get_saliency_url,
    )


def render_figures(
    curves: RunCurves, examples: RetrievalExamples, class_report: ClassReport | None
) -> dict[str, bytes]:
    """Render the page's figures as PNG files, for a paper or a slide."""
    figures_by_name = {
        **({"curves": figures.draw_curves(curves)} if curves else {}),
        **figures.draw_overview(examples, count=6),
        "prediction_grid": figures.draw_prediction_grid(examples),
        "worst_images": figures.draw_image_to_text(examples, 4, worst=True),
        "worst_captions": figures.draw_text_to_image(examples, 4, worst=True),
    }
    if class_report:
        figures_by_name["confusion_matrix"] = figures.draw_confusion_matrix(class_report.classification)
    return {name: figures.render_png(figure) for name, figure in figures_by_name.items()}


def write_figures(output_directory: Path, pngs: dict[str, bytes]) -> None:
    for name in FIGURE_NAMES:
        if name in pngs:
            write_bytes(output_directory / f"{name}.png", pngs[name])
        else:  # a previous report's figure would be mistaken for this one's
            (output_directory / f"{name}.png").unlink(missing_ok=True)


def require_report_output(directory: Path) -> None:
    """Raise unless each file of the report is absent or from a previous report. Other files may share `directory`."""

    def is_report_page(path: Path) -> bool:
        return "<title>clipmini report" in path.read_text(encoding="utf-8")

    def is_report_metrics(path: Path) -> bool:
        return json.loads(path.read_text(encoding="utf-8")).keys() == {"runs", "matched_steps"}

    require(directory.is_dir() or not directory.exists(), f"--output is the file {directory}, but must be a directory.")
    kind = "part of a previous report"
    require_replaceable(directory / "report.html", is_report_page, kind)
    require_replaceable(directory / "metrics.json", is_report_metrics, kind)
    for name in FIGURE_NAMES:
        require_replaceable(directory / f"{name}.png", figures.is_clipmini_png, kind)


def read_curves(run_directory: Path) -> dict[str, Curve]:
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # it warns of the steps that a resume discards by design
    events = EventAccumulator(str(run_directory), size_guidance={"scalars": 0}).Reload()
    return {tag: {event.step: event.value for event in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


def build_recall_table(retrieval: Retrieval) -> dict[str, dict[str, Any]]:
    image_count = len(retrieval.i2t.queries)  # an image's captions are correlated, so they count as one trial
    return {
        f"{name}_r{k}": {
            "value": direction.compute_recall(k),
            "interval_95": compute_wilson_interval(
                direction.compute_recall(k), min(image_count, len(direction.queries))
            ),
            "chance": direction.compute_chance_recall(k),
        }
        for name, direction in retrieval.directions.items()
        for k in RECALL_KS
    }
