"""Flat settings with dotted names, such as `{"model.lr": 0.001}`."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from clipmini.errors import require

type Settings = dict[str, Any]

CLASS_SETTINGS = ("optimizer", "lr_scheduler")
MAX_SETTINGS_ACROSS_RECIPES = 6


def flatten_settings(nested: Mapping[str, Any], prefix: str = "") -> Settings:
    """Join nested keys with dots. A jsonargparse class specification stays one value."""
    flat: Settings = {}
    for key, value in nested.items():
        is_group = isinstance(value, dict) and "class_path" not in value
        flat |= flatten_settings(value, f"{prefix}{key}.") if is_group else {f"{prefix}{key}": value}
    return flat


def find_differing_settings(runs: Sequence[Settings]) -> dict[str, list[Any]]:
    """Map each setting that differs between `runs` to its values. A class specification counts by its arguments."""
    runs = [_expand_class_specifications(run) for run in runs]
    names = dict.fromkeys(name for run in runs for name in run)
    # Any other setting that a run lacks is newer than that run, and has an unknown default.
    comparable = [name for name in names if name.startswith(CLASS_SETTINGS) or all(name in run for run in runs)]
    values_by_name = {name: [run.get(name) for run in runs] for name in comparable}
    return {name: values for name, values in values_by_name.items() if any(value != values[0] for value in values)}


def _expand_class_specifications(settings: Settings) -> Settings:
    expanded = dict(settings)
    for name in CLASS_SETTINGS:
        if specification := settings.get(name):
            expanded[name] = specification["class_path"].rpartition(".")[2]
            arguments = flatten_settings(specification.get("init_args", {}), f"{name}.")
            expanded |= {key: value for key, value in arguments.items() if value}  # most are off by default
    return expanded


def describe_distinguishing_settings(recipe_names: Sequence[str], runs: Sequence[Settings]) -> list[str]:
    """Describe each run by the settings that differ between `runs` or, if those are many, within its recipe."""
    is_short = len(find_differing_settings(runs)) <= MAX_SETTINGS_ACROSS_RECIPES
    groups: dict[str, list[int]] = {}
    for index, recipe_name in enumerate(recipe_names):
        groups.setdefault("" if is_short else recipe_name, []).append(index)
    descriptions = [""] * len(runs)
    for indices in groups.values():
        differing = find_differing_settings([runs[index] for index in indices])
        for position, index in enumerate(indices):
            values = {name: values[position] for name, values in differing.items() if values[position] is not None}
            if "data.source" in values:
                values["data.source"] = Path(values["data.source"]).name
            descriptions[index] = ", ".join(f"{name} {value}" for name, value in values.items())
    return descriptions


def require_known_names(stored_names: Iterable[str], known_names: Collection[str], kind: str) -> None:
    """Raise for a stored name that no code uses. Ignoring it would silently reset a renamed value to its default."""
    unknown = sorted(name for name in stored_names if name not in known_names)
    require(
        not unknown,
        f"The checkpoint has the unknown {kind} {', '.join(unknown[:5])}. It may come from a newer clipmini, or from "
        "a subclass that has to be loaded from Python.",
    )


def build_dataclass[Instance](cls: type[Instance], stored: Mapping[str, Any]) -> Instance:
    """Instantiate the dataclass `cls` from `stored` values, all of which must be its fields."""
    require_known_names(stored, [field.name for field in fields(cls)], "setting")  # type: ignore[arg-type]
    return cls(**stored)
