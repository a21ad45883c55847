"""A checkpoint loaded for inference."""

import hashlib
import logging
import uuid
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from itertools import batched
from os import PathLike
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from clipmini import devices
from clipmini.checkpoint.checkpoint import Checkpoint, load_weights
from clipmini.checkpoint.migrations.format_1 import upgrade_backbone_hashes
from clipmini.checkpoint.runs import resolve_model
from clipmini.errors import ClipminiError, require
from clipmini.factory import CustomComponents, build_clip, get_backbones, set_backbone_precision
from clipmini.io.cache import hash_values
from clipmini.io.discovery import map_in_threads
from clipmini.io.images import ImageDecodeError, ImageInput, load_image
from clipmini.model.losses import LOSSES
from clipmini.model.tokenizer import split_words
from clipmini.model.tower import Indexable, Tower

log = logging.getLogger(__name__)
IMAGE_BATCH_SIZE, TEXT_BATCH_SIZE, DECODE_BATCH_SIZE = 16, 512, 256
STOP_WORDS = {"a", "an", "the", "of", "in", "on", "at", "and", "with", "is", "photo", "picture", "image"}


def load_encoder(
    ckpt_path: str | PathLike[str] | None,
    device: str,
    pretrained: object,
    precision: str | None,
    custom_components: dict[str, Any],
) -> Encoder:
    """Implement `clipmini.load`."""
    require(precision in (None, "float32", "fast"), f"precision is '{precision}', but must be 'float32' or 'fast'.")
    checkpoint = resolve_model(ckpt_path, pretrained)
    if ckpt_path in ("best", "last"):
        log.warning(f"Using {checkpoint.describe()}.")  # a warning is shown even if logging is not configured
    return Encoder(checkpoint, device, CustomComponents(**custom_components), precision)


class Encoder:
    """Maps images and texts to unit-length embeddings, whose dot product is their similarity.

    Args:
        checkpoint: The model to load. Its optimizer state is dropped.
        precision: As in `clipmini.load`.

    Attributes:
        clip: The PyTorch model.
        loss: The loss that trained it. InfoNCE replaces a custom loss that was not passed.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: str = "auto",
        custom: CustomComponents = CustomComponents(),
        precision: str | None = None,
    ) -> None:
        self.checkpoint, self.custom_components = checkpoint, custom
        self.precision = precision or ("float32" if checkpoint.architecture.pretrained else "fast")
        checkpoint.drop_optimizer_state()
        self.device = devices.select_device(device)
        with torch.random.fork_rng(devices=[]):  # loading must not advance the caller's RNG
            self.clip = build_clip(upgrade_backbone_hashes(checkpoint.architecture), custom)
        if weights := checkpoint.weights:  # a zero-shot model has none
            load_weights(self.clip, weights)
        set_backbone_precision(self.clip, allow_bfloat16=self.precision == "fast")
        self.clip.to(self.device).eval().requires_grad_(False)
        self.preprocessing = self.clip.image_tower.preprocessing
        self.tokenizer = self.clip.text_tower.tokenizer
        self.loss = custom.loss or LOSSES[checkpoint.architecture.loss]

    # Images

    def encode_images(self, images: Sequence[ImageInput]) -> Tensor:
        """Return (N, D) float32 unit embeddings on the CPU, for paths, Pillow images or NumPy arrays."""
        is_single_array = isinstance(images, np.ndarray) and images.dtype.kind in "uifb" and images.ndim < 4
        if is_single_array or isinstance(images, str | PathLike | Image.Image):
            raise TypeError("encode_images takes a list of images.")
        return self._concatenate(
            [
                self.clip.encode_images(self.clip.image_tower.prepare(pixels))
                for chunk in batched(images, DECODE_BATCH_SIZE, strict=False)
                for pixels in self.decode_images(chunk).split(IMAGE_BATCH_SIZE)
            ]
        )

    def decode_images(self, images: Sequence[ImageInput]) -> Tensor:
        """Return (N, size, size, 3) uint8 pixels."""

        def decode_image(image: ImageInput) -> np.ndarray:
            try:
                return load_image(image, self.preprocessing)
            except ImageDecodeError as error:
                name = image if isinstance(image, str | PathLike) else "an image"
                raise ClipminiError(f"Cannot read {name}: {error}.") from error

        has_pillow_images = any(isinstance(image, Image.Image) for image in images)  # which are not thread-safe
        arrays = map(decode_image, images) if has_pillow_images else map_in_threads(decode_image, images)
        return torch.from_numpy(np.stack(list(arrays)))

    def encode_pixels(self, pixels: Indexable, description: str = "", for_search: bool = False) -> Tensor:
        """Embed decoded images through the feature cache. `for_search` allows the approximations of `fast`."""
        inputs = self.clip.image_tower.prepare_all(pixels, description)
        use_bfloat16, skip_flip = self._get_approximations(for_search)

        def run_tower(tower: Tower, batch: Tensor) -> Tensor:
            with torch.autocast(self.device.type, torch.bfloat16, enabled=use_bfloat16):
                return tower.embed(batch).float()

        batches = torch.arange(len(inputs)).split(IMAGE_BATCH_SIZE)
        return self._concatenate(
            [self.clip.encode_images(inputs[batch], run_tower, not skip_flip) for batch in batches]
        )

    def _get_approximations(self, for_search: bool) -> tuple[bool, bool]:
        """Return whether the image tower runs in bfloat16, and whether it skips the flipped pass."""
        if not (for_search and self.precision == "fast"):
            return False, False
        settings = self.checkpoint.run.settings
        may_have_trained_in_bfloat16 = bool(settings) and settings.get("trainer.precision") != "32-true"
        has_backbone = "image" in get_backbones(self.clip)  # which sets its own precision
        use_bfloat16 = may_have_trained_in_bfloat16 and not has_backbone and devices.has_fast_bfloat16(self.device)
        return use_bfloat16, self.clip.average_flip

    # Texts

    def encode_texts(self, texts: Sequence[str], warn: bool = True) -> Tensor:
        """Return (N, D) float32 unit embeddings on the CPU. With `warn`, the effects of dropped words are logged."""
        if isinstance(texts, str):
            raise TypeError("encode_texts takes a list of texts.")
        texts = list(texts)
        if warn:
            self.warn_about_dropped_words(texts)
        batches = batched(texts, TEXT_BATCH_SIZE, strict=False)
        return self._concatenate(
            [self.clip.encode_texts(self.clip.text_tower.prepare(list(batch))) for batch in batches]
        )

    def encode_captions(self, captions: Sequence[str]) -> Tensor:
        """Embed a split's captions through the feature cache."""
        inputs = self.clip.text_tower.prepare_all(captions, "Encoding captions")
        batches = torch.arange(len(inputs)).split(TEXT_BATCH_SIZE)
        return self._concatenate([self.clip.encode_texts(inputs[batch]) for batch in batches])

    def find_unknown_words(self, text: str) -> list[str]:
        """Return the distinct out-of-vocabulary words of `text`."""
        return list(dict.fromkeys(self.tokenizer.find_unknown_words(text)))

    def describe_unknown_words(self, text: str) -> str:
        unknown = self.find_unknown_words(text)
        return f"The model does not know: {', '.join(unknown)}" if unknown else ""

    def describe_truncation(self, texts: Sequence[str]) -> str:
        if not (truncated := list(filter(self.tokenizer.is_truncated, texts))):
            return ""
        subject = f"'{truncated[0][:40]}...' is" if len(truncated) == 1 else f"{len(truncated):,} texts are"
        return f"{subject} longer than the model's context, and truncated: the last words are dropped."

    def warn_about_dropped_words(self, texts: Sequence[str]) -> None:
        """Log which of `texts` are truncated, and which become equal once their unknown words are dropped."""
        if warning := self.describe_truncation(texts):
            log.warning(warning)
        texts_by_known_words: dict[tuple[str, ...], dict[tuple[str, ...], str]] = defaultdict(dict)
        for text in texts:
            words, unknown = split_words(text), self.tokenizer.find_unknown_words(text)
            texts_by_known_words[tuple(word for word in words if word not in unknown)][tuple(words)] = text
        if groups := [list(group.values()) for group in texts_by_known_words.values() if len(group) > 1]:
            log.warning(
                f"{sum(map(len, groups)):,} texts differ from another only in words that the model does not know, so "
                f"they share embeddings, such as '{groups[0][0][:60]}' and '{groups[0][1][:60]}'."
            )

    def require_known_word(self, text: str) -> None:
        """Raise if dropping the unknown words of `text` leaves nothing, or only stop words."""
        unknown = set(self.find_unknown_words(text))
        known = set(split_words(text)) - unknown
        exceptions = f" besides '{' '.join(sorted(known))}'" if known else ""
        require(
            known - STOP_WORDS if unknown else known,
            f"The model knows none of the words in '{text}'{exceptions}. Use words from its training captions.",
        )

    # Both modalities

    def compute_match_probabilities(self, similarities: Tensor) -> Tensor | None:
        """Map image-text cosines to probabilities. Only a model that the sigmoid loss trained last has them."""
        bias = self.clip.bias
        if not self.checkpoint.weights:  # a zero-shot SigLIP has a bias, and a CLIP does not
            bias = get_backbones(self.clip)["text"].base_model.weights.get("logit_bias")
        return None if bias is None else (self.clip.scale.item() * similarities + bias.item()).sigmoid()

    def _concatenate(self, batches: list[Tensor]) -> Tensor:
        return torch.cat([torch.empty(0, self.clip.embed_dim), *(embeddings.cpu() for embeddings in batches)])

    def count_parameters(self) -> int:
        frozen_count = sum(backbone.count_frozen_parameters() for backbone in get_backbones(self.clip).values())
        return frozen_count + sum(parameter.numel() for parameter in self.clip.parameters())

    def get_fingerprint(self, modality: str, for_search: bool = False) -> str:
        """Return a hash that changes whenever the embeddings of `modality`, `image` or `text`, could."""
        # Weights are hashed unless they are known to be irrelevant, so that a renamed one cannot cause stale results.
        irrelevant = ("text_" if modality == "image" else "image_", "logit_")
        weights_hash = hashlib.sha256()
        for name, tensor in self.clip.state_dict().items():
            if not name.startswith(irrelevant):
                weights_hash.update(tensor.cpu().numpy().tobytes())
        architecture, backbone = self.checkpoint.architecture, get_backbones(self.clip).get(modality)
        # A base model's files determine its architecture, so versions without adapters share its image embeddings.
        settings = None if architecture.pretrained else asdict(architecture)
        # Custom code can change while its weights do not, so its embeddings are never reused.
        nonce = uuid.uuid4().hex if f"{modality}_tower" in architecture.custom_components else None
        backbone_fingerprint = backbone.get_fingerprint() if backbone else None
        approximations = self._get_approximations(for_search)
        return hash_values(modality, weights_hash.hexdigest(), settings, backbone_fingerprint, nonce, approximations)
