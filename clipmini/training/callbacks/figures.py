"""Figures in TensorBoard. They are drawn after the checkpoint is saved, and a failure never stops the run."""

import logging
import textwrap
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from lightning.pytorch import Callback, Trainer
from torch.utils.tensorboard import SummaryWriter

from clipmini.data.split import Split
from clipmini.evaluation.retrieval import Retrieval
from clipmini.io.text import escape_text
from clipmini.reporting.examples import RetrievalExamples
from clipmini.training.callbacks.run_directory import RunLogger

log = logging.getLogger(__name__)
MAX_TIME_FRACTION = 0.015
INITIAL_ESTIMATE_SECONDS = 0.6
MAX_PROJECTOR_IMAGES, THUMBNAIL_SIZE = 256, 48

type LogFunction = Callable[[Any, Retrieval, Split, int], None]


class FigureLogger(Callback):
    """Logs figures at the end, and after earlier validations while that costs under `MAX_TIME_FRACTION` of the run."""

    def __init__(self, logger: RunLogger) -> None:
        self.logger, self.start_time = logger, time.monotonic()
        self.total_seconds, self.last_seconds = 0.0, INITIAL_ESTIMATE_SECONDS

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        now = time.monotonic()
        is_within_budget = self.total_seconds + self.last_seconds < MAX_TIME_FRACTION * (now - self.start_time)
        if is_within_budget and trainer.state.fn == "fit" and not (trainer.should_stop or trainer.sanity_checking):
            self._call_safely(log_examples, trainer, pl_module)
            self.last_seconds = time.monotonic() - now
            self.total_seconds += self.last_seconds

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._call_safely(log_examples, trainer, pl_module)
        self._call_safely(log_projector_embeddings, trainer, pl_module)

    def _call_safely(self, function: LogFunction, trainer: Trainer, module: Any) -> None:
        if not (trainer.is_global_zero and module.data and hasattr(module, "retrieval")):
            return
        try:
            function(self.logger.experiment, module.retrieval, module.data.splits.val, trainer.global_step)
        except Exception as error:  # the run matters more than any figure
            log.warning(f"A figure could not be drawn, which does not affect the run: {error}")


def log_examples(writer: Any, retrieval: Retrieval, split: Split, step: int) -> None:
    from clipmini.reporting import figures  # matplotlib is slow to import

    examples = RetrievalExamples(retrieval, split)
    for name, figure in figures.draw_overview(examples).items():
        writer.add_image(f"val/{name}", figures.render_array(figure), step, dataformats="HWC")
    lines = []  # as text too, since a browser has fonts that Matplotlib cannot use
    for number, result in enumerate(examples.select_queries("i2t", figures.OVERVIEW_COUNT), 1):
        lines.append(f"Image {number}, expected at rank {result.rank}: {examples.get_caption(result.positive)}")
        lines += [f"  {'✓' if is_positive else '✗'} {examples.get_caption(i)}" for i, is_positive in result.top_results]
    writer.add_text("val/captions", _format_code_block(lines), step)


def _format_code_block(lines: list[str]) -> str:
    """Indent every line, so that TensorBoard does not interpret a caption as Markdown or HTML."""
    return textwrap.indent("\n".join(lines), "    ")


def log_projector_embeddings(writer: Any, retrieval: Retrieval, split: Split, step: int) -> None:
    count = min(len(retrieval.images), MAX_PROJECTOR_IMAGES)
    pixels = split.pixels[range(count)].permute(0, 3, 1, 2)
    thumbnails = F.interpolate(pixels, THUMBNAIL_SIZE, mode="bilinear", antialias=True) / 255
    captions = [record.captions[0] for record in split.records[:count]]
    writer.add_embedding(retrieval.images[:count], captions, thumbnails, step, tag="val_images")
    # A running TensorBoard looks for embeddings again only when a new run appears, which this subdirectory is.
    with SummaryWriter(Path(writer.get_logdir(), f"projector_{step}")) as subdirectory_writer:
        subdirectory_writer.add_text(
            "val/projector_captions", _format_code_block(list(map(escape_text, captions))), step
        )
