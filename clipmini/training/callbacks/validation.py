"""The validation schedule."""

import math
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer


class ValidationSchedule(Callback):
    """Validates at most `max_count` times, at evenly spaced epoch ends, and always after the last step."""

    def __init__(self, max_count: int | None) -> None:
        self.max_count = max_count

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        needs_every_epoch = any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs)
        if self.max_count and not needs_every_epoch:
            epoch_count = trainer.estimated_stepping_batches / trainer.num_training_batches
            trainer.check_val_every_n_epoch = math.ceil(epoch_count / self.max_count)

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step >= trainer.estimated_stepping_batches:
            trainer.should_stop = True
        if trainer.should_stop:  # Lightning validates a stopping run only in an epoch that is due
            trainer.check_val_every_n_epoch = 1
