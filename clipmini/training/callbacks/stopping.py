"""Stopping a run before its last step: on a signal, at a time limit, or by early stopping."""

import os
import signal
import threading
from contextlib import suppress
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, Timer

from clipmini.io.cleanup import STOP_SIGNALS, exit_on_signal
from clipmini.training.selection import get_selection_metric


class TrainingInterrupted(Exception):
    """Raised once a run that received a signal has saved its checkpoint."""

    def __init__(self, signal_number: int | None, step: int) -> None:
        super().__init__(f"Stopped, and saved at step {step}.")
        self.signal_number = signal_number or signal.SIGTERM  # another process may have received the signal
        self.step = step


class SignalHandler(Callback):
    """Records a signal, so that the current step can finish. `RunCheckpointer` then saves and stops."""

    def __init__(self) -> None:
        self.received_signal: int | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.received_signal = signal.SIGTERM if trainer.received_sigterm else None
        if threading.current_thread() is not threading.main_thread():
            return
        for signal_number in STOP_SIGNALS:  # Lightning restores the previous handlers when the run ends
            if signal_number == signal.SIGINT or signal.getsignal(signal_number) != signal.SIG_IGN:  # respects nohup
                signal.signal(signal_number, self.handle_signal)

    def handle_signal(self, signal_number: int, frame: object) -> None:
        if signal_number == signal.SIGINT == self.received_signal:
            exit_on_signal(signal_number)  # safe, since files are replaced atomically
        self.received_signal = signal_number
        with suppress(OSError):
            os.write(2, b"\nFinishing this step and saving. Press Ctrl-C again to quit at once.\n")


class TimeLimit(Timer):
    """A timer that stores no state. Lightning's accumulates over resumes, so a resumed run would stop at once."""

    def state_dict(self) -> dict[str, Any]:
        return {}


class ResumableEarlyStopping(EarlyStopping):
    """Early stopping on the selection metric, whose `patience` comes from the config, so that a resume can raise it."""

    def __init__(self, patience: int) -> None:
        super().__init__("val/rsum", patience=patience, mode="max", check_on_train_epoch_end=False)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.monitor = f"val/{get_selection_metric(pl_module)}"

    @property
    def state_key(self) -> str:
        """A constant, since the default contains this class's name."""
        return "EarlyStopping{'monitor': 'val/rsum', 'mode': 'max'}"

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"patience": self.patience})
