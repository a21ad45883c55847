"""Deciding when to fit the post-hoc CCA projection, and whether to keep it."""

import logging
from typing import Any, cast

from lightning.pytorch import Callback, Trainer

from clipmini.data.datamodule import ClipData
from clipmini.model.cca import CCAProjection
from clipmini.model.clip import CLIP
from clipmini.model.tokenizer import WordTokenizer
from clipmini.training.cca import MAX_IMAGES, embed_pairs, evaluate_projection, fit_logit_bias, fit_projections

log = logging.getLogger(__name__)


class FitCCAProjection(Callback):
    """Fitting costs a pass over the training images, so it is done only after a step that may be the last."""

    def __init__(self) -> None:
        self.last_fitted_step: int | None = None

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        if trainer.should_stop or trainer.global_step >= trainer.estimated_stepping_batches:
            self.update_projection(trainer, pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        """With early stopping, any validation may turn out to be the best."""
        if trainer.early_stopping_callbacks and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.update_projection(trainer, pl_module)

    def update_projection(self, trainer: Any, module: Any) -> None:
        clip, data = module.clip, module.data
        if trainer.fast_dev_run or self.last_fitted_step == trainer.global_step:
            return
        self.last_fitted_step = trainer.global_step
        if not data or clip.text_tower.input_type != "tokens":
            log.info("--model.refit is skipped: it needs ClipData, and a text tower with its own vocabulary.")
            return
        # BatchNorm statistics differ between processes, so all of them use rank 0's result.
        projection = _fit_and_validate(trainer, clip, data) if trainer.is_global_zero else None
        projection = trainer.strategy.broadcast(projection)
        clip.cca = projection and projection.to(module.device)


def _fit_and_validate(trainer: Trainer, clip: CLIP, data: ClipData) -> CCAProjection | None:
    """Return the projection with the best validation recall sum, or None if the towers alone do as well."""
    training_modes = {layer: layer.training for layer in clip.modules()}
    clip.eval()
    with trainer.precision_plugin.forward_context():
        train_pairs = embed_pairs(clip, data.get_inputs("train"), data.splits.train.pairs, MAX_IMAGES)
        val_pairs = embed_pairs(clip, data.get_inputs("val"), data.splits.val.pairs)
    for layer, is_training in training_modes.items():
        layer.training = is_training
    projections = fit_projections(train_pairs, len(cast(WordTokenizer, clip.text_tower.tokenizer)))
    before, *scores = (evaluate_projection(p, val_pairs, data.splits.val.eval_pairs) for p in (None, *projections))
    after = max(scores)
    projection = projections[scores.index(after)]
    if clip.logit_bias is not None:
        fit_logit_bias(projection, val_pairs, data.effective_batch_size)
    without_statistics = f" ({scores[0]:.0f} without stem statistics)" if projection.uses_statistics else ""
    log.info(
        f"The CCA projection (--model.refit) takes the validation recall sum from about {before:.0f} to {after:.0f}"
        f"{without_statistics}, so it is {'kept' if after > before else 'discarded'}."
    )
    return projection if after > before else None
