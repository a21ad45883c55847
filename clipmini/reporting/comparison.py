"""Comparing runs: the settings that differ, and their metrics at matched steps."""

from typing import Any

import numpy as np

from clipmini.checkpoint.settings import Settings, describe_distinguishing_settings
from clipmini.io.text import escape_text
from clipmini.reporting.figures import RunCurves


def build_run_labels(names: list[str], recipes: list[str], settings: list[Settings]) -> list[str]:
    """Label each run by its recipe and the settings that distinguish it, adding its name if those are not enough."""
    descriptions = describe_distinguishing_settings(recipes, settings)
    labels = [escape_text(", ".join(filter(None, parts))) for parts in zip(recipes, descriptions, strict=True)]
    return [
        label if labels.count(label) == 1 else f"{label} ({name})" for label, name in zip(labels, names, strict=True)
    ]


def match_validation_steps(curves_by_run: RunCurves) -> list[dict[str, Any]]:
    """Return each run's metrics at every validation step in the range that all runs cover, interpolating if needed."""
    runs = {name: curves for name, curves in curves_by_run.items() if "val/rsum" in curves}
    if len(runs) < 2:
        return []
    steps_by_run = [list(curves["val/rsum"]) for curves in runs.values()]
    first_step, last_step = max(map(min, steps_by_run)), min(map(max, steps_by_run))
    return [
        {
            "step": step,
            "run": name,
            "interpolated": step not in curves["val/rsum"],
            **{
                tag: float(np.interp(step, list(curves[tag]), list(curves[tag].values())))
                for tag in ("val/loss", "val/acc", "val/rsum")
            },
        }
        for step in sorted({step for steps in steps_by_run for step in steps if first_step <= step <= last_step})
        for name, curves in runs.items()
    ]
