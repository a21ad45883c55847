"""The run directory, and the TensorBoard log in it."""

import io
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock
from lightning.fabric.loggers.logger import _DummyExperiment
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import hparams

from clipmini.checkpoint import runs
from clipmini.checkpoint.settings import Settings
from clipmini.io.text import escape_text
from clipmini.io.writing import write_bytes, write_text

COMBINED_CHARTS = {name: ["Multiline", [f"train/{name}", f"val/{name}"]] for name in ("loss", "acc")}
COMBINED_CHARTS["recall sum, of 600"] = ["Multiline", ["val/recall_sum"]]
SETTINGS_FILE = "events.out.tfevents.0.settings"  # sorts before the other event files


class RunLogger(TensorBoardLogger):
    """Writes into the run directory, and discards everything until that exists."""

    def __init__(self) -> None:
        super().__init__(".", name="", version="", default_hp_metric=False)
        self.directory: Path | None = None

    def open_writer(self, directory: Path, resumed_step: int | None) -> None:
        """Start an event file. On resume, it purges what a crashed run logged after `resumed_step`."""
        # TensorBoard reads event files in the order of their names, whose timestamps are whole seconds.
        while any(directory.glob(f"events.out.tfevents.{int(time.time())}.*")):
            time.sleep(0.05)
        self.directory = directory
        self.writer = SummaryWriter(directory, purge_step=None if resumed_step is None else resumed_step + 1)
        self.writer.add_custom_scalars({"train and validation": COMBINED_CHARTS})

    @property
    def log_dir(self) -> str:
        return str(self.directory or ".")

    @property
    def experiment(self) -> Any:
        return self.writer if self.directory else _DummyExperiment()

    def write_settings(self, directory: Path, settings: Settings) -> None:
        """Write the hyperparameters to a file that a resume replaces, since TensorBoard keeps the first it reads."""
        values = {
            name: value if isinstance(value, int | float) else escape_text(str(value))
            for name, value in settings.items()
        }
        summaries = hparams(values, {"val/recall_sum": 0, "val/acc": 0})  # `log_hyperparams` would plot these zeros
        buffer = io.BytesIO()
        # TensorBoard's Python loader ignores the first START event, so without this one it would not purge on resume.
        start = Event(session_log=SessionLog(status=SessionLog.START))
        for event in (Event(file_version="brain.Event:2"), start, *(Event(summary=summary) for summary in summaries)):
            event.wall_time = time.time()
            RecordWriter(buffer).write(event.SerializeToString())
        write_bytes(directory / SETTINGS_FILE, buffer.getvalue())

    @rank_zero_only
    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """Do nothing, since `write_settings` replaces this."""

    @rank_zero_only
    def save(self) -> None:
        self.experiment.flush()

    @rank_zero_only
    def finalize(self, status: str) -> None:
        self.experiment.close()


class RunDirectory(Callback):
    """Creates and locks the directory when training starts, so that an error in the setup leaves no empty run.

    Args:
        root: The directory that contains `lightning_logs`.
        name: The recipe's name.
        path: The existing directory of a resumed run.
        get_settings: Returns the settings at the start of training, as YAML and as a flat dictionary.
    """

    def __init__(
        self,
        root: Path,
        name: str,
        path: Path | None,
        get_settings: Callable[[Trainer], tuple[str, Settings]],
        logger: RunLogger | None,
    ) -> None:
        self.root, self.name, self.path, self.get_settings, self.logger = root, name, path, get_settings, logger
        self.lock: FileLock | None = None
        self.run_id = uuid.uuid4().hex

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        self.path = self.path or runs.create_run_directory(self.root, self.name)
        self.lock = runs.lock_run(self.path)
        if (id_path := self.path / runs.ID_FILE).exists():
            self.run_id = id_path.read_text().strip()
        else:
            write_text(id_path, f"{self.run_id}\n")
        config_yaml, settings = self.get_settings(trainer)
        write_text(self.path / runs.CONFIG_FILE, config_yaml)
        if self.logger:
            self.logger.write_settings(self.path, settings)
            self.logger.open_writer(self.path, trainer.global_step if trainer.ckpt_path else None)

    def release_lock(self, *_: Any, **__: Any) -> None:
        if self.lock:
            self.lock.release()

    on_fit_end = on_exception = release_lock
