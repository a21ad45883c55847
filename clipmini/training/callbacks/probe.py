"""Deciding when to fit the text head to cached embeddings, and whether the image tower then needs adapting."""

import logging
from typing import Any

from lightning.pytorch import Callback, Trainer
from torch import Tensor

from clipmini.checkpoint.runs import METRIC_TITLES
from clipmini.data.split import Split
from clipmini.model.clip import CLIP
from clipmini.training.probe import find_symmetries, fit_text_head
from clipmini.training.selection import get_selection_metric

log = logging.getLogger(__name__)
MIN_CONCLUSIVE_IMAGES = 30
MIN_SYMMETRY_EPOCHS = 2  # until images repeat, other orientations only shift the distribution


class FitProbe(Callback):
    """Runs before a new run's first validation and checkpoint, so step 0 is the probe, and a resume skips it."""

    is_solved = False

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        clip, data, self.is_solved = pl_module.clip, pl_module.data, False
        is_debugging = trainer.fast_dev_run or trainer.overfit_batches
        if not data or trainer.ckpt_path or trainer.global_step or is_debugging:
            return
        train_images, val_images = (_encode_images(clip, split) for split in (data.splits.train, data.splits.val))
        before, after = fit_text_head(pl_module, data, train_images, val_images)
        is_solved = bool(data.caption_template) and after == 1 and len(val_images) >= MIN_CONCLUSIVE_IMAGES
        epoch_count = trainer.max_steps / data.steps_per_epoch if trainer.max_steps > 0 else trainer.max_epochs
        symmetries = [] if is_solved or epoch_count < MIN_SYMMETRY_EPOCHS else find_symmetries(clip, data, val_images)
        # Rounding may differ between devices, so all processes use rank 0's results.
        weights = {name: tensor.cpu() for name, tensor in clip.text_tower.state_dict().items()}
        weights, data.symmetries, self.is_solved = trainer.strategy.broadcast((weights, symmetries, is_solved))
        clip.text_tower.load_state_dict(weights)
        if trainer.is_global_zero:
            title = METRIC_TITLES[get_selection_metric(pl_module)]
            log.info(
                f"Fitting the text head takes the validation {title} from {100 * before:.1f} to {100 * after:.1f}."
            )
            if symmetries:
                log.info(
                    f"The classes do not depend on orientation, so training will {' and '.join(symmetries)} images."
                )

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if self.is_solved:  # validation could not show any further gain
            trainer.should_stop = True


def _encode_images(clip: CLIP, split: Split) -> Tensor:
    pixels = split.get_pixels(clip.image_tower.preprocessing)
    return clip.image_tower.prepare_all(pixels, f"Encoding {split.name} images")[range(len(split))]
