"""Migration from format 1 (clipmini 0.1.0 and 0.2.0) to format 2.

Format 1 lacks some metadata that can be recovered only from the run's data, base models or directory. Those parts are
functions and classes of their own, which are used once the files are available.
"""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from clipmini.backbones.hub import CONFIG_PATTERNS, resolve_snapshot
from clipmini.backbones.snapshot import Snapshot, combine_hashes, hash_file_cached
from clipmini.data.labels import extract_classes
from clipmini.data.provenance import SplitProvenance
from clipmini.data.readers.options import ReadOptions
from clipmini.data.readers.source import try_read_records
from clipmini.data.records import Record
from clipmini.data.sample_order import SampleOrder
from clipmini.data.split import Split
from clipmini.data.split_names import SPLIT_NAMES
from clipmini.io.cache import hash_values
from clipmini.model.config import Architecture

MAX_OPTIONAL_FILES = 16


def upgrade_contents(contents: dict[str, Any]) -> None:
    for optimizer_state in contents.get("optimizer_states", []):
        for group, names in zip(optimizer_state["param_groups"], _list_parameter_groups(contents), strict=True):
            group["param_names"] = list(map(_rename_parameter, names))
    contents["state_dict"] = {_rename_parameter(name): tensor for name, tensor in contents["state_dict"].items()}

    for metadata in contents["clipmini"]["model"]["encoders"].values():
        metadata["folder_sha256"] = metadata.pop("sha256")
    for key in ("hyper_parameters", "datamodule_hyper_parameters"):
        contents.get(key, {}).pop("_instantiator", None)  # added by LightningCLI

    data_state = contents.get("ClipData", {})
    contents["clipmini"]["trained_on"] = data_state.pop("trained_on", "")
    contents["clipmini"]["held_out"] = None
    fingerprints = data_state.pop("fingerprints", {})
    data_state["order"] = {name: {"fingerprint_as_listed": value} for name, value in fingerprints.items()}

    contents.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).pop("combined_loader", None)  # always empty

    if run := contents.get("clipmini_run"):
        run["planned_steps"] = _infer_planned_steps(contents)
        contents["callbacks"].pop("Timer", None)  # a resumed run gets its full time limit


def _rename_parameter(name: str) -> str:
    """Name the layers of a tower on an image backbone, which were numbered."""
    return name.replace("image_tower.0.", "image_tower.input.").replace("image_tower.1.", "image_tower.transformer.")


def _list_parameter_groups(contents: dict[str, Any]) -> list[list[str]]:
    """Return the parameter names of each optimizer group, which were stored only by position."""
    settings = contents["hyper_parameters"]
    buffer_suffixes = ("running_mean", "running_var", "num_batches_tracked")
    groups: dict[str, list[str]] = {name: [] for name in ("plain", "undecayed", "words", "image", "text")}
    for name, tensor in contents["state_dict"].items():
        if name.endswith(buffer_suffixes) or (name == "clip.log_scale" and not settings["learn_temperature"]):
            continue
        is_input_layer = tensor.ndim == 4 and tensor.shape[1] == 3
        is_hidden = name.endswith(".weight") and "projection" not in name and not is_input_layer
        if tensor.ndim < 2:
            group = "undecayed"
        elif name == "clip.text_tower.words.weight":
            group = "words"
        elif is_hidden and settings["optimizer"]["muon_lr_scale"]:
            group = "image" if name.startswith("clip.image") else "text"
        else:
            group = "plain"
        groups[group].append(name)
    return [names for names in groups.values() if names]


def _infer_planned_steps(contents: dict[str, Any]) -> int | None:
    """Return the run's total steps. `max_epochs` determines them only after a complete epoch."""
    settings = contents["clipmini_run"].get("settings", {})
    limits = [settings["trainer.max_steps"]] if settings.get("trainer.max_steps", -1) > 0 else []
    if (settings.get("trainer.max_epochs") or 0) > 0 and contents["epoch"]:
        steps_in_epoch = contents["loops"]["fit_loop"]["epoch_loop.batch_progress"]["current"]["ready"]
        steps_per_epoch = (contents["global_step"] - steps_in_epoch) // contents["epoch"]
        limits.append(settings["trainer.max_epochs"] * steps_per_epoch)
    return min(limits, default=None)


# Data


class InferredProvenance(SplitProvenance):
    """Only the training hashes were stored, so the evaluation splits are recomputed with the format 1 rule."""

    def get_split_names(self, records: Sequence[Record] = ()) -> dict[str, str]:
        candidates = (
            [record.split for record in records],
            [None] * len(records),  # split directories in a table's paths were ignored
            [_find_split_word(record.image.name) for record in records],  # an album named 'Test' was a split
        )
        for predefined in candidates:
            split_names = self._assign_splits([record.content_hash for record in records], predefined)
            if all((name == "train") == (key in self.train_hashes) for key, name in split_names.items()):
                return split_names
        return super().get_split_names()

    def _assign_splits(self, hashes: list[str], predefined: Sequence[str | None]) -> dict[str, str]:
        """In a shuffled order, the first tenth was validation and the second tenth was test."""
        split_names = {key: name or "train" for key, name in zip(hashes, predefined, strict=True)}
        if "val" in predefined:
            return split_names
        generated = ["val"] if "test" in predefined else ["val", "test"]
        pool = [key for key, name in split_names.items() if name == "train"]
        pool.sort(key=lambda key: (key in self.train_hashes, hash_values(0, key)))
        count = min(1000, max(2, round(0.1 * len(pool))))
        return split_names | {key: generated[rank // count] for rank, key in enumerate(pool[: count * len(generated)])}


def _find_split_word(image_name: str) -> str | None:
    words = re.split(r"[^a-z]+", str(PurePosixPath(image_name).parent).lower())
    return next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), None)


class FixedSampleOrder(SampleOrder):
    """No permutation was stored, so only data in the same order is recognized."""

    def __init__(self, fingerprint: str) -> None:
        self.fingerprint = fingerprint

    def restore(self, split: Split) -> Split | None:
        fingerprint = hash_values(split.hashes, [record.captions for record in split.records])
        return split if fingerprint == self.fingerprint else None


def parse_order(stored: dict[str, Any]) -> SampleOrder | None:
    """Return the order if `stored` was migrated from format 1."""
    return FixedSampleOrder(stored["fingerprint_as_listed"]) if "fingerprint_as_listed" in stored else None


def read_classes(source: str, options: ReadOptions) -> list[str]:
    """Recover the classes, which were not stored, from `source` if it still exists."""
    return extract_classes(try_read_records(source, options), options.caption_template) if Path(source).exists() else []


# Base models


def upgrade_backbone_hashes(architecture: Architecture) -> Architecture:
    """Replace each hash of a whole model directory with the hash of the required files, if the directory matches."""
    backbones = dict(architecture.backbones)
    for modality, metadata in architecture.backbones.items():
        if stored_hash := metadata.get("folder_sha256"):
            snapshot = resolve_snapshot(getattr(architecture, modality).pretrained, (modality,), metadata["revision"])
            is_match = _matches_directory_hash(snapshot, stored_hash)
            backbones[modality] = metadata | {"sha256": snapshot.sha256 if is_match else stored_hash}
    return replace(architecture, backbones=backbones)


def _matches_directory_hash(snapshot: Snapshot, stored_hash: str) -> bool:
    """Try each subset of the optional files, since some may have been added after the hash was computed."""
    patterns = [*CONFIG_PATTERNS, "model*.safetensors"]
    paths = sorted({path for pattern in patterns for path in snapshot.directory.glob(pattern)})
    hashes = {path: hash_file_cached(path) for path in paths}
    optional_paths = [path for path in paths if path not in snapshot.get_weight_files()][:MAX_OPTIONAL_FILES]
    return any(
        combine_hashes([hashes[path] for path in paths if path not in excluded]) == stored_hash
        for count in range(len(optional_paths) + 1)
        for excluded in itertools.combinations(optional_paths, count)
    )


# Run directories


def is_run_directory(directory: Path, checkpoint: Any) -> bool:
    """Return whether `directory` belongs to a `Checkpoint` with no run id, judging by its files and settings."""
    has_run_files = (directory / ".lock").exists() or any(directory.glob("events.out.tfevents.*"))
    config = yaml.safe_load((directory / "config.yaml").read_text(encoding="utf-8"))
    best_path = directory / "checkpoints" / "best.ckpt"
    return (
        has_run_files
        and config["seed_everything"] == checkpoint.run.settings["seed_everything"]
        and _matches_config(config["model"], checkpoint.model_settings)
        and _matches_config(config["data"], checkpoint.data_settings)
        and (
            not best_path.exists()
            or checkpoint.read(best_path).provenance.train_hashes == checkpoint.provenance.train_hashes
        )
    )


def _matches_config(config: Any, stored: Any) -> bool:
    """config.yaml omits null values, has paths as they were typed, and predates some settings."""
    if not isinstance(stored, dict):
        return config == stored
    ignored_names = ("pretrained", "image_folder", "label_depth", "stratify")
    return all(_matches_config(config.get(name), value) for name, value in stored.items() if name not in ignored_names)
