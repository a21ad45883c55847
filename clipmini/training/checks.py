"""Rejection of settings that would silently give a wrong result, and of a non-finite loss."""

import logging
import math
from dataclasses import asdict

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from clipmini import devices
from clipmini.data.augmentation import Augmentation
from clipmini.data.datamodule import ClipData
from clipmini.data.records import has_distinct_captions
from clipmini.errors import require
from clipmini.factory import needs_vocabulary
from clipmini.model.clip import CLIP
from clipmini.model.config import Architecture

log = logging.getLogger(__name__)
MAX_PENDING_LOSSES = 100


def validate_training(trainer: Trainer, clip: CLIP, architecture: Architecture, data: ClipData | None) -> None:
    _validate_trainer(trainer)
    require(
        architecture.vocabulary or not needs_vocabulary(architecture),
        f"No word occurs {architecture.text.min_word_count} times in the captions. Lower --model.text.min_word_count.",
    )
    if data:
        if 0 < getattr(trainer, "overfit_batches", 0) < 1:  # that fraction of a small validation split is no batch
            trainer.limit_val_batches = 1.0
        _validate_epoch(trainer, data)
        _validate_augmentation(clip, architecture, data)
        if trainer.limit_val_batches and not has_distinct_captions(data.splits.val.records):
            log.warning("Validation is off: every validation image has the same captions, so any model scores 100%.")
            trainer.limit_val_batches = 0


def validate_labels(clip: CLIP, data: ClipData) -> None:
    """Raise if two classes of a labeled dataset would have the same text embedding."""
    if data.caption_template:
        captions = {caption.casefold(): caption for caption in data.splits.train.captions}.values()
        clip.text_tower.require_distinct_labels({caption: caption for caption in captions})


def require_step_limit(max_steps: int, max_epochs: int | None) -> None:
    require(
        max_steps > 0 or (max_epochs or 0) > 0,
        "The schedules need the total number of steps. Set --trainer.max_steps or --trainer.max_epochs.",
    )


def _validate_trainer(trainer: Trainer) -> None:
    require(
        trainer.accumulate_grad_batches == 1,
        f"--trainer.accumulate_grad_batches is {trainer.accumulate_grad_batches}, but must be 1, since accumulation "
        "adds no negatives. Raise --data.batch_size instead, and limit memory with --model.micro_batch_size.",
    )
    require(
        trainer.precision in ("32-true", "bf16-mixed", "16-mixed"),
        f"--trainer.precision is {trainer.precision}, but must be 32-true, bf16-mixed or 16-mixed, which keep the "
        "weights in float32.",
    )
    require_step_limit(trainer.max_steps, trainer.max_epochs)


def _validate_epoch(trainer: Trainer, data: ClipData) -> None:
    require(
        data.effective_batch_size % trainer.world_size == 0 and data.effective_batch_size > 0,
        f"--data.batch_size is {data.batch_size}, but must be a multiple of the {trainer.world_size} processes, since "
        "it is the global batch size.",
    )
    limit, interval = trainer.limit_train_batches, trainer.val_check_interval
    step_count = min(data.steps_per_epoch, limit) if isinstance(limit, int) else int(data.steps_per_epoch * limit)
    require(step_count, f"--trainer.limit_train_batches is {limit}, which leaves none of {data.steps_per_epoch} steps.")
    require(
        not (trainer.check_val_every_n_epoch and isinstance(interval, int) and interval > step_count),
        f"--trainer.val_check_interval is {interval}, longer than an epoch's {step_count} steps. "
        "To count across epochs, set --trainer.check_val_every_n_epoch to null.",
    )


def _validate_augmentation(clip: CLIP, architecture: Architecture, data: ClipData) -> None:
    if clip.image_tower.input_type == "pixels":
        min_size = round(architecture.image_size * min(data.augment.resolutions))
        require(
            min_size >= clip.image_tower.min_image_size,
            f"--data.augment.resolutions gives {min_size} px images, smaller than a patch of "
            f"{clip.image_tower.min_image_size} px.",
        )
        return
    defaults = asdict(Augmentation(mixup=data.augment.mixup))  # mixup also works on features
    settings = [(f"data.augment.{name}", value, defaults[name]) for name, value in asdict(data.augment).items()]
    for option, value, default in [*settings, ("model.image.average_mirror", clip.average_flip, False)]:
        require(
            value == default,
            f"--{option} is {value}, but must be {default} with a frozen image backbone, whose features are cached.",
        )


class FiniteLossMonitor:
    """Stops a run whose loss is not finite.

    Reading a loss blocks on an accelerator, so there the losses are read in groups, and always before a validation or
    a save.
    """

    def __init__(self) -> None:
        self.pending_losses: dict[int, Tensor] = {}

    def add_loss(self, step: int, loss: Tensor, synchronize: bool) -> None:
        self.pending_losses[step] = loss.detach()
        if synchronize or not devices.is_asynchronous(loss.device) or len(self.pending_losses) >= MAX_PENDING_LOSSES:
            self.require_finite()

    def require_finite(self) -> None:
        """Raise for the first non-finite loss. It stays pending, so that every later save raises too."""
        losses = torch.stack(list(self.pending_losses.values())).tolist() if self.pending_losses else []
        for step, loss in zip(self.pending_losses, losses, strict=True):
            require(
                math.isfinite(loss),
                f"The loss is {loss} at step {step}, which is not finite. The run stopped before that could reach "
                "a checkpoint. Start again with a lower --model.lr.",
            )
        self.pending_losses.clear()
