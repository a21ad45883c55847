"""The summary of the data and the model that is logged when a run starts."""

import logging
import shlex
import textwrap
from dataclasses import asdict
from typing import Any

from lightning.pytorch import Callback, Trainer

from clipmini.data.datamodule import ClipData
from clipmini.data.readers.options import ReadOptions
from clipmini.model.clip import CLIP
from clipmini.model.config import Architecture
from clipmini.reporting.summaries import describe_classes, describe_source, describe_split
from clipmini.training.callbacks.run_directory import RunDirectory

log = logging.getLogger(__name__)
MIN_IMAGES_FROM_SCRATCH = 3000


class StartupSummary(Callback):
    def __init__(self, run_directory: RunDirectory | None) -> None:
        self.run_directory = run_directory

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero and pl_module.data:
            log.info(describe_setup(pl_module.data, pl_module.clip, pl_module.architecture))
            if not (pl_module.initial_checkpoint or pl_module.architecture.backbones):
                warn_if_too_small(pl_module.data)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero and pl_module.data and self.run_directory:
            device_count = f"{trainer.world_size} x " if trainer.world_size > 1 else ""
            log.info(
                f"Training on {device_count}{trainer.strategy.root_device.type} ({trainer.precision}), "
                f"{pl_module.data.effective_batch_size} images a step, in {self.run_directory.path}"
            )


def describe_setup(data: ClipData, clip: CLIP, architecture: Architecture) -> str:
    splits, example = data.splits, data.splits.train.records[0]
    trainable_count = sum(parameter.numel() for parameter in clip.parameters() if not parameter.is_meta)
    frozen_count = sum(parameter.numel() for parameter in clip.parameters() if parameter.is_meta)
    sizes = [f"{len(architecture.vocabulary):,} words"] if architecture.vocabulary else []
    sizes.append(f"{trainable_count:,} parameters" + (f" and {frozen_count:,} frozen ones" if frozen_count else ""))
    sizes.append(f"{clip.image_tower.preprocessing.size} px images.")
    return "\n".join(
        [
            describe_source(data.dataset),
            f"For example, {example.image.name}: {textwrap.shorten(example.captions[0], 100)}",
            *(describe_split(split, clip) for split in splits.list_distinct()),
            *describe_classes(data.dataset, splits),
            *splits.notes,
            "; ".join(sizes),
        ]
    )


def warn_if_too_small(data: ClipData) -> None:
    """Log the fine-tuning command if there are too few images for training from scratch."""
    image_count = len(data.splits.train)
    if image_count >= MIN_IMAGES_FROM_SCRATCH or data.dataset.source.is_synthetic:
        return
    command = ["clipmini", "fit", "--config", "finetune", "--data.source", data.hparams["source"]]
    defaults = asdict(ReadOptions())
    for name, value in asdict(ReadOptions.from_settings(data.hparams)).items():
        if value != defaults[name]:
            command += [f"--data.{name}", str(value).lower() if isinstance(value, bool) else str(value)]
    log.warning(
        f"{image_count:,} images are too few to learn much from scratch. For a useful model, fine-tune a pretrained "
        f"one:\n  {shlex.join(command)}"
    )
