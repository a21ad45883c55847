"""`clipmini export`."""

from pathlib import Path
from typing import Any

from clipmini.cli.model_loading import load_model
from clipmini.cli.terminal import print_lines
from clipmini.inference.export import ExportFormat, export_model


def run_command(output: Path, export_format: ExportFormat = "clipmini", **model_options: Any) -> None:
    summary = export_model(load_model(device="cpu", precision="float32", **model_options), output, export_format)
    image_time, text_time = (f"{1000 * seconds:.1f} ms" for seconds in (summary.image_seconds, summary.text_seconds))
    print_lines(
        f"Wrote {output} in the {export_format} format: {summary.byte_count / 1e6:,.2f} MB, "
        f"{summary.parameter_count:,} parameters.",
        f"On this CPU, one image takes {image_time} and one text {text_time}.",
        f"Its embeddings agree with the model's to a cosine of {min(summary.min_cosine, 1):.6f}. "
        "README.md says how to use it.",
    )
