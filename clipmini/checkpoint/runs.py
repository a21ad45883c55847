"""Run directories, which are <root>/lightning_logs/<recipe name>/version_N, and the aliases `last` and `best`."""

import itertools
import logging
import shlex
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from clipmini.checkpoint.checkpoint import Checkpoint
from clipmini.checkpoint.migrations import format_1
from clipmini.errors import ClipminiError, require

log = logging.getLogger(__name__)
METRIC_TITLES = {"rsum": "recall sum", "balanced_acc": "balanced accuracy"}
ID_FILE, LOCK_FILE, CONFIG_FILE = "run_id.txt", ".lock", "config.yaml"


def get_checkpoint_path(run_directory: Path, name: str = "last") -> Path:
    return run_directory / "checkpoints" / f"{name}.ckpt"


def resolve_checkpoint(
    ckpt_path: str | PathLike[str], root: Path = Path(), recipe_name: str | None = None, source: str | None = None
) -> Checkpoint:
    """Read a path, or `last` or `best` of the newest run of `recipe_name`. Runs on `source` take precedence."""
    if ckpt_path not in ("last", "best"):
        return Checkpoint.read(ckpt_path)
    runs = list_runs(root, recipe_name)
    require(
        runs,
        f"There is no run with a checkpoint under {root / 'lightning_logs' / (recipe_name or '')}. "
        "Set --ckpt_path to a file, or start a run with `clipmini fit` and no --ckpt_path.",
    )
    runs_on_source = [run for run in runs if source and _was_trained_on(run, source)]
    path = get_checkpoint_path(_get_newest_run(runs_on_source or runs), str(ckpt_path))
    require(path.exists(), f"The run in {path.parents[1]} has not been validated, so it has only 'last'.")
    checkpoint = Checkpoint.read(path)
    if ckpt_path == "best":
        _warn_if_outscored(checkpoint, runs)
    return checkpoint


def resolve_model(ckpt_path: str | PathLike[str] | None, pretrained: object, source: str | None = None) -> Checkpoint:
    """Return a checkpoint or a zero-shot model. Given both, `pretrained` is the new location of the base model."""
    if ckpt_path is None:
        require(pretrained, "Name a model with --ckpt_path or --model.pretrained.")
        return Checkpoint.from_pretrained(str(pretrained))
    checkpoint = resolve_checkpoint(ckpt_path, source=source)
    if pretrained:
        checkpoint.relocate_base_model(str(pretrained))
    return checkpoint


def _warn_if_outscored(checkpoint: Checkpoint, runs: list[Path]) -> None:
    """Name the run with the highest validation score on the same validation images, if that is not `checkpoint`'s."""
    val_hashes = (checkpoint.provenance.eval_hashes or {}).get("val")
    if not (val_hashes and checkpoint.run.best):
        return
    metric = checkpoint.run.selection_metric
    scores = {checkpoint.path: checkpoint.run.best[metric]}
    for path in {get_checkpoint_path(run, "best") for run in runs} - {checkpoint.path}:
        with suppress(ClipminiError):  # not validated, or damaged
            other = Checkpoint.read(path, metadata_only=True)
            has_same_images = (other.provenance.eval_hashes or {}).get("val") == val_hashes
            if (
                other.run.best
                and has_same_images
                and other.run.selection_metric == metric
                and other.classes == checkpoint.classes
            ):
                scores[path] = other.run.best[metric]
    if (best_path := max(scores, key=scores.__getitem__)) != checkpoint.path:
        log.warning(
            f"'best' is the newest run's, with a {METRIC_TITLES[metric]} of {100 * scores[checkpoint.path]:.1f}. "
            f"Another run scored {100 * scores[best_path]:.1f} on the same validation images: "
            f"--ckpt_path {shlex.quote(str(best_path))}"
        )


def list_runs(root: Path, recipe_name: str | None = None) -> list[Path]:
    """Return the run directories that have a checkpoint, sorted by recipe and then by version."""
    logs_directory = root.absolute() / "lightning_logs"
    parents = [logs_directory / recipe_name] if recipe_name else sorted(logs_directory.glob("*/"))
    return [run for parent in parents for run in _list_versions(parent) if get_checkpoint_path(run).exists()]


def get_save_time(run_directory: Path) -> float:
    return get_checkpoint_path(run_directory).stat().st_mtime


def _get_newest_run(runs: list[Path]) -> Path:
    """Return the most recently saved of each recipe's highest version."""
    return max({run.parent: run for run in runs}.values(), key=get_save_time)


def _was_trained_on(run_directory: Path, source: str) -> bool:
    try:
        stored_source = Checkpoint.read(get_checkpoint_path(run_directory), metadata_only=True).source
    except ClipminiError:  # a damaged run must not block the others
        return False
    return stored_source is not None and is_same_source(stored_source, source)


def is_same_source(first: str, second: str) -> bool:
    """Return whether two sources are the same path, or are a table and its directory."""
    a, b = (Path(source).expanduser().resolve() for source in (first, second))
    return a == b or (a.is_file() and a.parent == b) or (b.is_file() and b.parent == a)


def find_run_directory(checkpoint: Checkpoint) -> Path | None:
    """Return the directory that contains `checkpoint`, if it belongs to the checkpoint's run."""
    parent = checkpoint.path.resolve().parent
    directory = parent.parent
    with suppress(OSError, ValueError, KeyError, TypeError, yaml.YAMLError, ClipminiError):
        if parent.name == "checkpoints" and (
            (directory / ID_FILE).read_text().strip() == checkpoint.run.id
            if checkpoint.run.id
            else format_1.is_run_directory(directory, checkpoint)
        ):
            return directory
    return None


def get_recipe_name(config_path: Path) -> str:
    """Return the file's stem or, for a run's config.yaml, the name of the recipe that it came from."""
    directory = config_path.absolute().parent
    is_run_config = config_path.name == CONFIG_FILE and _parse_version(directory) >= 0
    return directory.parent.name if is_run_config else config_path.stem


def create_run_directory(root: Path, recipe_name: str) -> Path:
    parent = root.absolute() / "lightning_logs" / recipe_name
    parent.mkdir(parents=True, exist_ok=True)
    versions = itertools.count(max(map(_parse_version, _list_versions(parent)), default=-1) + 1)
    while True:
        directory = parent / f"version_{next(versions)}"
        with suppress(FileExistsError):  # another run may be starting concurrently
            directory.mkdir()
            return directory


def _list_versions(parent: Path) -> list[Path]:
    return sorted((run for run in parent.glob("version_*") if _parse_version(run) >= 0), key=_parse_version)


def _parse_version(directory: Path) -> int:
    """Return N for version_N, and otherwise -1."""
    digits = directory.name.removeprefix("version_")
    return int(digits) if digits != directory.name and digits.isdecimal() else -1


def lock_run(directory: Path) -> FileLock:
    """Acquire the run's lock, which the operating system releases when the process ends."""
    lock = FileLock(directory / LOCK_FILE, timeout=0, thread_local=False)
    try:
        lock.acquire()
    except Timeout as error:
        raise ClipminiError(f"Another process is training in {directory}. Stop it first.") from error
    return lock


def is_training(directory: Path) -> bool:
    try:
        if (directory / LOCK_FILE).exists():
            lock_run(directory).release()
    except ClipminiError:
        return True
    except OSError:  # a read-only directory
        pass
    return False


def describe_run(directory: Path) -> dict[str, Any]:
    """Return one entry of `clipmini runs --json`, with all of its settings."""
    entry = {"folder": str(directory), "recipe": directory.parent.name}
    try:
        checkpoint = Checkpoint.read(get_checkpoint_path(directory))
        run, best = checkpoint.run, checkpoint.run.best or {}
    except ClipminiError:
        return (
            entry
            | dict.fromkeys(["data", "steps", "planned_steps", "best_rsum", "best_class_acc", "best_step"])
            | {"state": "damaged", "settings": {}}
        )
    if is_training(directory):
        state = "training"
    elif run.planned_steps and checkpoint.step >= run.planned_steps:
        state = "finished"
    else:
        state = "stopped early" if run.stopped_early else "stopped"
    return entry | {
        "data": checkpoint.source,
        "steps": checkpoint.step,
        "planned_steps": run.planned_steps,
        "best_rsum": best.get("rsum"),
        "best_class_acc": best.get("class_acc"),
        "best_step": best.get("step"),
        "state": state,
        "settings": checkpoint.settings,
    }
