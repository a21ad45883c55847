"""The progress bar and the throughput metric."""

import sys
import time
from contextlib import suppress
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from clipmini.data.batches import TrainBatch
from clipmini.training.loop_state import is_logging_step
from clipmini.training.metrics import prefix_metrics


class ThroughputMonitor(Callback):
    """Logs image-caption pairs per second, including data loading and excluding validation."""

    def __init__(self) -> None:
        self.pair_count, self.seconds, self.start_time = 0, 0.0, 0.0

    def restart_timer(self, *_: Any, **__: Any) -> None:
        self.start_time = time.perf_counter()

    on_train_start = on_train_epoch_start = on_validation_end = restart_timer

    def on_train_batch_end(
        self, trainer: Any, pl_module: LightningModule, outputs: Any, batch: TrainBatch, batch_idx: int
    ) -> None:
        self.pair_count += batch.caption_ids.numel()
        self.seconds += time.perf_counter() - self.start_time
        if is_logging_step(trainer, trainer.global_step):
            pl_module.log("train/pairs_per_s", self.pair_count / self.seconds)
            self.pair_count, self.seconds = 0, 0.0
        self.restart_timer()


class RunProgressBar(ProgressBar):
    """One bar for the whole run, and one line per validation. A closed terminal does not stop the run."""

    def __init__(self) -> None:
        super().__init__()
        self.is_enabled = True
        self.bar: tqdm[Any] | None = None

    def disable(self) -> None:
        self.is_enabled = False

    def enable(self) -> None:
        self.is_enabled = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.is_enabled:
            total = trainer.estimated_stepping_batches
            self.bar = tqdm(total=total, initial=trainer.global_step, unit="step", dynamic_ncols=True, disable=None)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        if self.bar is not None and outputs:
            with suppress(OSError):
                if is_logging_step(trainer, trainer.global_step):
                    self.bar.set_postfix_str(f"loss {outputs['loss']:.3f}", refresh=False)
                self.bar.update()

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self.bar is not None:
            scores = prefix_metrics("val", pl_module.scores)
            names = (
                ("loss", "class_acc", "balanced_acc")
                if pl_module.classification
                else ("loss", "acc", "recall_sum", "swap_acc")
            )
            values = [
                f"val/{name} {scores[f'val/{name}']:.{1 if name == 'recall_sum' else 3}f}"
                for name in names
                if f"val/{name}" in scores
            ]
            with suppress(OSError):
                step = f"step {trainer.global_step:>5}/{trainer.estimated_stepping_batches}"
                tqdm.write("  ".join([step, *values]), file=sys.stderr)

    def close_bar(self, *_: Any, **__: Any) -> None:
        if self.bar is not None:
            with suppress(OSError):
                self.bar.close()
        self.bar = None

    on_train_end = on_exception = close_bar
