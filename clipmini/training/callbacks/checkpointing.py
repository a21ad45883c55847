"""Saving last.ckpt and best.ckpt."""

import time
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import CheckpointIO

from clipmini.checkpoint.checkpoint import Checkpoint, RunMetadata, store_run_metadata
from clipmini.checkpoint.runs import get_checkpoint_path
from clipmini.training.callbacks.run_directory import RunDirectory
from clipmini.training.callbacks.stopping import SignalHandler, TrainingInterrupted
from clipmini.training.metrics import prefix_metrics
from clipmini.training.selection import get_selection_metric, update_best

SAVE_INTERVAL_SECONDS = 90  # including the current step or validation, a crash loses under two minutes
SLOW_SAVE_SECONDS = 0.1


class AtomicCheckpointIO(CheckpointIO):
    """Writes checkpoints atomically, and reads them without running code."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        Checkpoint(checkpoint).write(Path(path))

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        return Checkpoint.read(path).contents

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)


class RunCheckpointer(Callback):
    """Saves between steps and after any validation, which is the only time that the run's state is consistent."""

    def __init__(self, run_directory: RunDirectory, signal_handler: SignalHandler, metadata: RunMetadata) -> None:
        self.run_directory, self.signal_handler, self.metadata = run_directory, signal_handler, metadata
        self.last_save_time, self.save_seconds = -float("inf"), 0.0

    def get_path(self, name: str) -> Path:
        """Return the path of `last` or `best`. Only rank 0 has the run directory, and only rank 0 writes."""
        return get_checkpoint_path(self.run_directory.path or Path(), name)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        # After a crash, best.ckpt can be newer than last.ckpt, so its own metadata is read.
        has_best = trainer.is_global_zero and self.get_path("best").exists()
        stored = trainer.strategy.broadcast(Checkpoint.read(self.get_path("best")).run if has_best else RunMetadata())
        self.metadata.best, self.metadata.peak_score = stored.best, stored.peak_score
        self.metadata.id, self.metadata.selection_metric = self.run_directory.run_id, get_selection_metric(pl_module)
        self.metadata.planned_steps = int(trainer.estimated_stepping_batches)
        has_initial_validation = trainer.num_sanity_val_steps == float("inf") and hasattr(pl_module, "scores")
        if has_initial_validation and trainer.global_step == 0 and not self.metadata.best:
            for logger in trainer.loggers:  # Lightning does not log a validation that precedes training
                logger.log_metrics(prefix_metrics("val", pl_module.scores), step=0)
            self._save_if_best(trainer, pl_module)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        def reduce_any(condition: bool) -> bool:
            return trainer.strategy.reduce_boolean_decision(condition, all=False)

        should_stop = reduce_any(self.signal_handler.received_signal is not None)
        now = time.monotonic()
        if should_stop or reduce_any(self._is_save_due(now - self.last_save_time, is_epoch_start=batch_idx == 0)):
            self._save_checkpoint(trainer, "last")
            self.last_save_time = time.monotonic()
            self.save_seconds = self.last_save_time - now
        if should_stop:
            raise TrainingInterrupted(self.signal_handler.received_signal, trainer.global_step)

    def _is_save_due(self, elapsed_seconds: float, is_epoch_start: bool) -> bool:
        """Skip the per-epoch save if a large model's short epochs would spend over 5% of their time on it."""
        is_cheap = self.save_seconds < SLOW_SAVE_SECONDS or elapsed_seconds > 20 * self.save_seconds
        return elapsed_seconds > SAVE_INTERVAL_SECONDS or (is_epoch_start and is_cheap)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._save_if_best(trainer, pl_module)

    def _save_if_best(self, trainer: Trainer, module: Any) -> None:
        if update_best(self.metadata, module):
            self._save_checkpoint(trainer, "best")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        callbacks = trainer.early_stopping_callbacks
        self.metadata.stopped_early = any(callback.wait_count >= callback.patience for callback in callbacks)
        self._save_checkpoint(trainer, "last")

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        store_run_metadata(checkpoint, self.metadata)

    def _save_checkpoint(self, trainer: Trainer, name: str) -> None:
        for logger in trainer.loggers:
            logger.save()  # so that the logged curves reach the checkpoint's step
        trainer.save_checkpoint(self.get_path(name), weights_only=False)
