"""`clipmini classify`."""

from pathlib import Path
from typing import Any

from clipmini.cli.model_loading import load_model
from clipmini.cli.terminal import format_table, print_json, print_lines
from clipmini.inference.classify import classify_directory


def run_command(
    images: Path,
    labels: list[str] | None = None,
    templates: list[str] | None = None,
    as_json: bool = False,
    **model_options: Any,
) -> None:
    output = classify_directory(load_model(**model_options), images, labels, templates)
    rows = list(map(_format_row, output["results"]))
    if as_json:
        print_json(output)
    elif count := output["scored_images"]:
        chance = 1 / len(output["results"][0]["probabilities"])
        print_lines(
            format_table(rows, ["image", "label", "probability", "correct"]),
            "",
            f"Accuracy: {output['accuracy']:.1%} on {count} images in class directories; chance is {chance:.1%}.",
        )
    else:
        print_lines(format_table((row[:3] for row in rows), ["image", "label", "probability"]))


def _format_row(result: dict[str, Any]) -> list[str]:
    label, true_label = result["label"], result["true_label"]
    outcome = "yes" if label == true_label else "NO"
    return [result["image"], label, f"{result['probabilities'][label]:.1%}", outcome if true_label else ""]
