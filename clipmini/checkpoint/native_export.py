"""The native export format: safetensors and JSON, with no optimizer state, local paths or pickle."""

import copy
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from clipmini.checkpoint.migrations import CHECKPOINT_FORMAT_BY_EXPORT_VERSION
from clipmini.errors import ClipminiError, require
from clipmini.io.text import read_text
from clipmini.io.writing import verify_manifest

EXPORT_VERSION = 2
SETTINGS_FILE, VOCABULARY_FILE, WEIGHTS_FILE = "clipmini.json", "tokenizer.json", "model.safetensors"
HASHES_FILE, SKETCHES_FILE = "images_seen.json", "image_sketches.safetensors"
CLASSES_FILE = "classes.json"
BASE_MODEL_DIRECTORIES = {("image",): "image_encoder", ("text",): "text_encoder", ("image", "text"): "base_model"}


def write_export(
    directory: Path,
    contents: dict[str, Any],
    weights: dict[str, Tensor],
    backbone_metadata: dict[str, Any],
    is_adapter: bool = False,
) -> None:
    """Write a checkpoint's `contents` and `weights`.

    The caller copies the base models to `BASE_MODEL_DIRECTORIES`. An adapter names them by id instead.
    """
    header, run = contents["clipmini"], contents.get("clipmini_run", {})
    architecture = copy.deepcopy(header["model"]) | {"backbones": backbone_metadata}
    model_settings = copy.deepcopy(dict(contents.get("hyper_parameters", {})))
    for group in (architecture, model_settings):
        _relocate_base_models(group, Path(), backbone_metadata if is_adapter else None)
    data_settings = {
        name: value
        for name, value in contents.get("datamodule_hyper_parameters", {}).items()
        if not (isinstance(value, str) and Path(value).is_absolute())
    }
    vocabulary = architecture.pop("vocabulary")
    settings = {
        "export_version": EXPORT_VERSION,
        "is_adapter": is_adapter,
        "step": contents["global_step"],
        "epoch": contents["epoch"],
        "architecture": architecture,
        "model": model_settings,
        "data": data_settings,
        "run": {name: run[name] for name in ("name", "version", "settings", "best", "latest") if name in run},
    }
    sketches = {} if header["image_sketches"] is None else {"image_sketches": header["image_sketches"]}
    files = {
        SETTINGS_FILE: json.dumps(settings, indent=2).encode(),
        VOCABULARY_FILE: json.dumps({"words": vocabulary}, ensure_ascii=False).encode(),
        HASHES_FILE: json.dumps({name: header[name] for name in ("trained_on", "held_out")}).encode(),
        SKETCHES_FILE: safetensors.torch.save(sketches),
        WEIGHTS_FILE: safetensors.torch.save({name: tensor.contiguous().clone() for name, tensor in weights.items()}),
    }
    for name, content in files.items():
        (directory / name).write_bytes(content)


def read_export(directory: Path) -> dict[str, Any]:
    """Return the export as unmigrated checkpoint contents, without the training state."""
    require(
        (directory / SETTINGS_FILE).is_file(),
        f"{directory} is a directory, but not one that `clipmini export` wrote in its default format. Give a .ckpt "
        "file, or give a transformers model as --model.pretrained.",
    )
    try:
        names = (SETTINGS_FILE, VOCABULARY_FILE, HASHES_FILE, SKETCHES_FILE, WEIGHTS_FILE, CLASSES_FILE)
        verify_manifest(directory, [directory / name for name in names])
        settings = json.loads(read_text(directory / SETTINGS_FILE))
        require(
            settings["export_version"] <= EXPORT_VERSION,
            f"{directory} was exported by a newer clipmini. Upgrade clipmini to open it.",
        )
        for group in () if settings.get("is_adapter") else ("architecture", "model"):
            _relocate_base_models(settings[group], directory)
        header = json.loads(read_text(directory / HASHES_FILE)) | {
            "format_version": CHECKPOINT_FORMAT_BY_EXPORT_VERSION[settings["export_version"]],
            "model": settings["architecture"]
            | {"vocabulary": json.loads(read_text(directory / VOCABULARY_FILE))["words"]},
            "image_sketches": None,
        }
        if (directory / SKETCHES_FILE).exists():
            header |= safetensors.torch.load((directory / SKETCHES_FILE).read_bytes())
        weights = safetensors.torch.load((directory / WEIGHTS_FILE).read_bytes())
        return {
            "clipmini": header,
            "state_dict": {f"clip.{name}": x.float() if x.is_floating_point() else x for name, x in weights.items()},
            "global_step": settings["step"],
            "epoch": settings["epoch"],
            "hyper_parameters": settings["model"],
            "datamodule_hyper_parameters": settings["data"],
            "clipmini_data": {"classes": settings.get("classes", [])} | read_classes_file(directory),
            "clipmini_run": settings["run"],
        }
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise ClipminiError(f"The exported model in {directory} is incomplete or damaged: {error}") from error


def write_classes_file(directory: Path, classes: list[str], caption_template: str) -> None:
    content = json.dumps({"classes": classes, "caption_template": caption_template}, indent=2, ensure_ascii=False)
    (directory / CLASSES_FILE).write_bytes(content.encode())


def read_classes_file(directory: Path) -> dict[str, Any]:
    """Return the classes and caption template of an export in any format, or nothing if `directory` has none."""
    with suppress(OSError, ValueError, KeyError, TypeError):  # another program's model may have a file of this name
        content = json.loads((directory / CLASSES_FILE).read_bytes())
        return {"classes": list(map(str, content["classes"])), "caption_template": str(content["caption_template"])}
    return {}


def _relocate_base_models(settings: dict[str, Any], directory: Path, metadata: dict[str, Any] | None = None) -> None:
    """Point every `pretrained` setting at its subdirectory of `directory` or, given their `metadata`, at its id."""
    for modalities, name in BASE_MODEL_DIRECTORIES.items():
        group = settings if len(modalities) > 1 else settings.get(modalities[0])
        if group and group.get("pretrained"):
            group["pretrained"] = metadata[modalities[0]]["id"] if metadata else str(directory / name)
