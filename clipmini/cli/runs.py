"""`clipmini runs`."""

from pathlib import Path
from typing import Any

from clipmini.checkpoint.runs import describe_run, get_save_time, list_runs
from clipmini.checkpoint.settings import describe_distinguishing_settings, find_differing_settings
from clipmini.cli.terminal import format_table, print_json, print_lines


def run_command(root: Path = Path(), sort: str = "time", as_json: bool = False) -> None:
    runs = [describe_run(directory) for directory in sorted(list_runs(root), key=get_save_time)]
    if sort == "score":  # accuracies and recall sums are not comparable, so labeled runs come first
        runs.sort(key=lambda run: (run["best_class_acc"] or 0, run["best_rsum"] or 0), reverse=True)
    readable = [run for run in runs if run["settings"]]
    settings = [{name: value for name, value in run["settings"].items() if name != "data.source"} for run in readable]
    if as_json:
        differing = find_differing_settings(settings)
        for index, run in enumerate(readable):
            run["settings"] = {name: values[index] for name, values in differing.items()}
        print_json(runs)
    elif runs:
        descriptions = describe_distinguishing_settings([run["recipe"] for run in readable], settings)
        by_directory = {run["folder"]: text for run, text in zip(readable, descriptions, strict=True)}
        rows = [[*_format_row(run), by_directory.get(run["folder"], "")] for run in runs]
        print_lines(
            format_table(rows, ["run", "data", "steps", "state", "best validation score", "differing settings"])
        )
    else:
        print_lines(f"There are no runs under {root / 'lightning_logs'}. Start one with `clipmini fit`.")


def _format_row(run: dict[str, Any]) -> list[str]:
    steps = "" if run["steps"] is None else f"{run['steps']} of {run['planned_steps'] or '?'}"
    best = ""
    if run["best_class_acc"] is not None:
        best = f"accuracy {run['best_class_acc']:.1%} at step {run['best_step']}"
    elif run["best_rsum"] is not None:
        best = f"recall sum {100 * run['best_rsum']:.1f} at step {run['best_step']}"
    return [f"{run['recipe']}/{Path(run['folder']).name}", run["data"], steps, run["state"], best]
