"""Which validation metric selects a run's best checkpoint, and when a new checkpoint replaces the best."""

from typing import Any

from clipmini.checkpoint.checkpoint import RunMetadata

TIE_TOLERANCE = 1e-9


def get_selection_metric(module: Any) -> str:
    """Return `balanced_acc` for labeled data, and otherwise `rsum`. A resumed run keeps its original metric."""
    initial = module.initial_checkpoint
    if initial and not initial.is_new_run:
        return initial.checkpoint.run.selection_metric
    return "balanced_acc" if module.data and module.data.caption_template else "rsum"


def is_near_peak(score: float, peak_score: float, noise: float) -> bool:
    """Return whether weights with `score` replace the best earlier ones, which scored `peak_score`.

    On a small validation split, the peak accuracy is often an early checkpoint's luck. So a later checkpoint, which has
    trained longer, replaces it unless it is below the peak by more than the split's sampling `noise`.
    """
    return score >= peak_score - noise - TIE_TOLERANCE


def update_best(metadata: RunMetadata, module: Any) -> bool:
    """Record the module's last validation in `metadata`, and return whether it is now the best."""
    metric, metadata.latest = metadata.selection_metric, {"step": module.global_step, **module.scores}
    score = module.scores[metric]
    previous_scores = [value for value in (metadata.peak_score, (metadata.best or {}).get(metric)) if value is not None]
    metadata.peak_score = max([score, *previous_scores])
    noise = 0 if metric == "rsum" else module.classification.estimate_noise()
    if not is_near_peak(score, metadata.peak_score, noise):
        return False
    metadata.best = metadata.latest
    return True
