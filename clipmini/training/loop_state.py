"""Access to the state of Lightning's loops, including all uses of their private attributes."""

import warnings
from typing import Any

from lightning.pytorch import Trainer


def is_logging_step(trainer: Any, step: int) -> bool:
    """Return whether `step` is logged. It synchronizes with the device anyway, so other reads are free."""
    return step % max(1, trainer.log_every_n_steps) == 0 or trainer.should_stop


def get_data_source(trainer: Trainer) -> Any:
    """Return the current loop's data source, whose `instance` is a DataLoader or a data module."""
    loops = {"validate": trainer.validate_loop, "test": trainer.test_loop, "predict": trainer.predict_loop}
    return loops.get(trainer.state.fn or "", trainer.fit_loop)._data_source  # type: ignore[attr-defined]


def normalize_loop_state(checkpoint: dict[str, Any], trainer: Trainer) -> None:
    """Record that all steps so far, and their validations, are complete.

    Lightning's counters depend on the hook that saved. From some it resumes by repeating a validation, skipping the
    rest of an epoch or adding one. With the same counters for every save, there is only one way to resume.
    """
    has_started = trainer.fit_loop.epoch_progress.total.ready > 0
    if not has_started or trainer.train_dataloader is None:
        return
    step = trainer.global_step
    epoch, batch_index = divmod(step, int(trainer.num_training_batches))

    def build_counters(count: int) -> dict[str, int]:  # as `on_train_batch_end` sees them
        return {"ready": count, "started": count, "processed": count, "completed": count - 1}

    epoch_counters = {"ready": epoch + 1, "started": epoch + 1, "processed": epoch, "completed": epoch}
    loop = checkpoint["loops"]["fit_loop"]
    loop["epoch_progress"] = {"total": epoch_counters, "current": dict(epoch_counters)}
    loop["epoch_loop.batch_progress"] = {
        "total": build_counters(step),
        "current": build_counters(batch_index),
        "is_last_batch": False,
    }
    loop["epoch_loop.state_dict"]["_batches_that_stepped"] = step - 1
    checkpoint["epoch"] = epoch


def restart_dataloader(trainer: Trainer) -> None:
    """Restart the iterator, which Lightning creates before it knows the total step count and the current step."""
    iter(trainer.fit_loop._data_fetcher)  # type: ignore[arg-type]
    # A batch is a function of the step, so the loader has no state to restore.
    warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")
