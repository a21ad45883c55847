"""Exporting a model. Each export is reloaded, and compared with the original before it is kept."""

import statistics
import timeit
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from clipmini.checkpoint.native_export import write_classes_file
from clipmini.errors import require
from clipmini.inference.encoder import Encoder
from clipmini.inference.export.card import write_model_card
from clipmini.inference.export.onnx import export_onnx
from clipmini.inference.export.pytorch import export_adapter, export_native, export_transformers
from clipmini.inference.export.verification import MIN_COSINE, compute_min_cosine, make_examples
from clipmini.io.writing import replace_directory

type ExportFormat = Literal["clipmini", "adapter", "onnx", "transformers"]

EXPORTERS = {
    "clipmini": export_native,
    "adapter": export_adapter,
    "onnx": export_onnx,
    "transformers": export_transformers,
}


@dataclass
class ExportSummary:
    """`min_cosine` compares the export's embeddings with the model's. The latencies are for one item."""

    byte_count: int
    parameter_count: int
    min_cosine: float
    image_seconds: float
    text_seconds: float


def export_model(model: Encoder, output_directory: Path, export_format: ExportFormat) -> ExportSummary:
    """Export `model`, which must be on the CPU and in float32."""
    with replace_directory(output_directory, f"export in the {export_format} format") as directory:
        examples = make_examples(model)
        reloaded = EXPORTERS[export_format](model, directory, examples)
        min_cosine = compute_min_cosine(reloaded, examples)
        require(
            min_cosine > MIN_COSINE,
            f"The export's embeddings have a cosine of {min_cosine:.5f} with the model's, but need {MIN_COSINE}, so "
            "nothing was written.",
        )
        if model.checkpoint.classes and (template := model.checkpoint.caption_template):
            write_classes_file(directory, model.checkpoint.classes, template)
        write_model_card(model, directory, export_format)
        image_times = timeit.repeat(lambda: reloaded.encode_images(examples.pixels[:1]), number=1)
        text_times = timeit.repeat(lambda: reloaded.encode_texts(examples.texts[:1]), number=1)
        byte_count = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
    latencies = statistics.median(image_times), statistics.median(text_times)
    return ExportSummary(byte_count, model.count_parameters(), min_cosine, *latencies)
