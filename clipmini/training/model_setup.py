"""Building the model from the training data or a checkpoint, and preprocessing splits for it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from clipmini.checkpoint.checkpoint import Checkpoint, load_weights
from clipmini.checkpoint.migrations.format_1 import upgrade_backbone_hashes
from clipmini.data.batches import LazyInputs, ModelInputs
from clipmini.data.datamodule import ClipData
from clipmini.data.split import Split
from clipmini.errors import require
from clipmini.factory import CustomComponents, build_clip, get_backbones, needs_vocabulary
from clipmini.model.clip import CLIP
from clipmini.model.config import Architecture
from clipmini.model.tokenizer import build_vocabulary
from clipmini.model.tower import Indexable
from clipmini.training.custom_dataloader import CustomData


class InitialCheckpoint(NamedTuple):
    """The source of a module's initial weights. `is_new_run` is false when it is resumed or evaluated."""

    checkpoint: Checkpoint
    is_new_run: bool


def resolve_architecture(
    requested: Architecture, data: ClipData | CustomData, initial: InitialCheckpoint | None
) -> Architecture:
    """Complete `requested` with the image size and vocabulary of `data` or of the initial checkpoint."""
    if initial:
        architecture = merge_architecture(requested, initial.checkpoint, initial.is_new_run)
    else:
        image_size = data.hparams["image_size"] if isinstance(data, ClipData) else data.get_image_size()
        architecture = replace(requested, image_size=image_size)
    if not needs_vocabulary(architecture) or (initial and not initial.is_new_run):
        return architecture
    captions = data.splits.train.captions if isinstance(data, ClipData) else data.read_captions()
    # Even the rarest class needs the words of its label.
    has_labels = isinstance(data, ClipData) and data.caption_template
    min_count = 1 if has_labels else architecture.text.min_word_count
    vocabulary = build_vocabulary(captions, min_count, architecture.text.stemmer, architecture.vocabulary)
    return replace(architecture, vocabulary=vocabulary)


def merge_architecture(requested: Architecture, checkpoint: Checkpoint, is_new_run: bool = False) -> Architecture:
    """Return the checkpoint's architecture, with those `requested` settings that its weights do not depend on."""
    stored = checkpoint.architecture
    fixed = ("embed_dim", "lora_rank", "lora_depth", *(() if is_new_run else ("loss",)))
    differences = [name for name in fixed if getattr(requested, name) != getattr(stored, name)]
    differences += ["pretrained"] if bool(requested.pretrained) != bool(stored.pretrained) else []
    for modality in ("image", "text"):
        actual, expected = (getattr(config, modality).get_structural_settings() for config in (requested, stored))
        differences += [f"{modality}.{name}" for name in expected if actual[name] != expected[name]]
    require(
        not differences,
        f"This module differs from its checkpoint in {', '.join(differences)}. "
        "Give it the same settings, or create it with ClipModule.load_from_checkpoint.",
    )
    inherited = [name for name in stored.custom_components if name != "loss" or not is_new_run]
    merged = replace(
        stored,
        image=requested.image,
        text=requested.text,
        custom_components=list(dict.fromkeys([*inherited, *requested.custom_components])),
        loss=requested.loss,
        pretrained=requested.pretrained,
    )
    return upgrade_backbone_hashes(merged)


def build_trainable_clip(
    architecture: Architecture, custom: CustomComponents, settings: Mapping[str, Any]
) -> tuple[Architecture, CLIP]:
    """Return `architecture` with its backbones' metadata, and a model configured by the module's `settings`."""
    clip = build_clip(architecture, custom, settings["temperature"])
    clip.logit_scale.requires_grad_(settings["learn_temperature"])
    backbones = get_backbones(clip)
    for backbone in backbones.values():
        backbone.frozen.set_parameter_count(backbone.count_frozen_parameters())
    if settings["compile"]:
        clip.image_tower.compile()
        clip.text_tower.compile(dynamic=True)
    metadata = {modality: backbone.get_metadata() for modality, backbone in backbones.items()}
    return replace(architecture, backbones=metadata), clip


def load_initial_weights(clip: CLIP, initial: InitialCheckpoint) -> None:
    """Load the checkpoint's weights. Rows for words that are new to the vocabulary keep their random values."""
    new_weights, weights = clip.state_dict(), initial.checkpoint.weights
    if initial.is_new_run:
        # A CCA projection lacks the new words, and training would discard it anyway.
        weights = {name: tensor for name, tensor in weights.items() if not name.startswith("cca.")}
        if not clip.logit_scale.requires_grad:  # a fixed temperature is a setting of the new run
            weights["logit_scale"] = new_weights["logit_scale"]
        # The new run may have another loss.
        if clip.logit_bias is None:
            weights.pop("logit_bias", None)
        else:
            weights.setdefault("logit_bias", new_weights["logit_bias"])
    for name, tensor in weights.items():
        if name in new_weights and tensor.ndim and len(tensor) < len(new_weights[name]):
            weights[name] = torch.cat([tensor, new_weights[name][len(tensor) :]])
    load_weights(clip, weights)


def configure_preprocessing(data: ClipData, clip: CLIP) -> None:
    data.configure_preprocessing(partial(preprocess_split, clip), clip.text_tower.trim_padding)


def preprocess_split(clip: CLIP, split: Split) -> ModelInputs:
    tower, pixels = clip.image_tower, split.get_pixels(clip.image_tower.preprocessing)
    if tower.has_adapters:
        images: Indexable = pixels if split.name == "train" else LazyInputs(pixels, tower.prepare_all)
    else:
        images = tower.prepare_all(pixels, f"Encoding {split.name} images")
    return ModelInputs(
        images,
        clip.text_tower.prepare_all(split.captions, f"Encoding {split.name} captions"),
    )
