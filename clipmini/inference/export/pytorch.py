"""The export formats that remain PyTorch models: clipmini's native and adapter formats, and transformers'."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from clipmini.backbones.snapshot import PROCESSOR_FILES
from clipmini.checkpoint.checkpoint import Checkpoint
from clipmini.checkpoint.native_export import BASE_MODEL_DIRECTORIES, write_export
from clipmini.errors import require
from clipmini.factory import CustomComponents, get_backbones
from clipmini.inference.encoder import Encoder
from clipmini.inference.export.verification import Examples, ReloadedModel


def export_native(model: Encoder, directory: Path, examples: Examples) -> ReloadedModel:
    backbones = get_backbones(model.clip)
    for base_model in {backbone.base_model for backbone in backbones.values()}:
        base_model.copy_files(directory / BASE_MODEL_DIRECTORIES[base_model.modalities])
    write_export(directory, model.checkpoint.contents, model.clip.state_dict(), _get_public_metadata(model))
    return _reload_model(Checkpoint.read(directory), model.custom_components)


def export_adapter(model: Encoder, directory: Path, examples: Examples) -> ReloadedModel:
    """Write only the trained weights, with the id, revision and hash of each base model."""
    architecture, metadata = model.checkpoint.architecture, _get_public_metadata(model)
    require(metadata, "--format adapter needs a pretrained base model. The default format of this one is as small.")
    require(
        architecture.pretrained or all(entry["revision"] for entry in metadata.values()),
        "--format adapter needs backbones from the Hub, but this model's are local directories. "
        "Use the default format.",
    )
    write_export(directory, model.checkpoint.contents, model.clip.state_dict(), metadata, is_adapter=True)
    checkpoint = Checkpoint.read(directory)
    checkpoint.architecture = replace(  # verified against the local base models, which need no download
        checkpoint.architecture, pretrained=architecture.pretrained, image=architecture.image, text=architecture.text
    )
    return _reload_model(checkpoint, model.custom_components)


def _get_public_metadata(model: Encoder) -> dict[str, Any]:
    """Return the backbones' metadata without local paths."""
    return {
        modality: backbone.get_metadata() | {"id": backbone.base_model.public_name}
        for modality, backbone in get_backbones(model.clip).items()
    }


def export_transformers(model: Encoder, directory: Path, examples: Examples) -> ReloadedModel:
    require(
        model.checkpoint.architecture.pretrained,
        "--format transformers needs a fine-tuned CLIP or SigLIP. For this model, use --format clipmini or onnx.",
    )
    backbones = get_backbones(model.clip)
    base_model = backbones["text"].base_model
    merged = base_model.load_module()
    for backbone in backbones.values():
        backbone.merge_weights(merged)
    if hasattr(merged, "logit_bias"):
        # Without a trained bias, keep the cosine at which SigLIP's sigmoid is one half, under the new temperature.
        rescaled_bias = merged.logit_bias.item() * (model.clip.logit_scale - merged.logit_scale).exp().item()
        merged.logit_bias.data.fill_(rescaled_bias if model.clip.bias is None else model.clip.bias)
    merged.logit_scale.data.fill_(model.clip.logit_scale)
    merged.save_pretrained(directory)
    model.tokenizer.save_pretrained(directory)
    for path in base_model.snapshot.find_files(PROCESSOR_FILES):
        shutil.copyfile(path, directory / path.name)
    return _reload_model(Checkpoint.from_pretrained(str(directory)))


def _reload_model(checkpoint: Checkpoint, custom: CustomComponents = CustomComponents()) -> ReloadedModel:
    model = Encoder(checkpoint, "cpu", custom, precision="float32")
    return ReloadedModel(model.encode_images, partial(model.encode_texts, warn=False))
