"""Support for a user's DataLoader, whose batches are (images, captions)."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor

from clipmini.data.batches import EvalBatch, GroundTruth, TrainBatch
from clipmini.errors import ClipminiError, require
from clipmini.io.discovery import MISSING, get_file_signature
from clipmini.io.images import ImageDecodeError, load_image, open_image
from clipmini.io.text import normalize_text
from clipmini.model.clip import CLIP
from clipmini.training.loop_state import get_data_source

INDICES_PER_BATCH = 1 << 20  # exceeds any batch size, so that the indices of different batches never collide
MAX_DEFAULT_IMAGE_SIZE = 224


class CustomData:
    """The properties of the current DataLoader that are needed to build a model."""

    def __init__(self, trainer: Trainer, image_size: int | None) -> None:
        self.trainer, self.image_size = trainer, image_size

    def get_image_size(self) -> int:
        if self.image_size:
            return self.image_size
        images, _ = next(self._iterate_batches())
        return min(*open_image(images[0], MAX_DEFAULT_IMAGE_SIZE).size, MAX_DEFAULT_IMAGE_SIZE)

    def read_captions(self) -> list[str]:
        """Return all captions, which takes one pass over the loader."""
        return [caption for _, captions in self._iterate_batches() for caption in captions]

    def _iterate_batches(self) -> Iterator[tuple[Any, list[str]]]:
        [loader] = CombinedLoader(get_data_source(self.trainer).dataloader()).flattened
        return map(_unpack_batch, loader)


def _unpack_batch(batch: Any) -> tuple[Any, list[str]]:
    """Accept (images, captions), or the list of pairs that `collate_fn=list` gives."""
    message = "Each item of your DataLoader must be an (image, caption) pair, with the caption as a str."
    require(isinstance(batch, list | tuple) and batch and isinstance(batch[0], Tensor | list | tuple), message)
    is_list_of_pairs = all(len(item) == 2 and isinstance(item[1], str) for item in batch)
    if is_list_of_pairs and len(batch) == 2:  # it may also be two paths followed by two captions
        is_list_of_pairs = get_file_signature(Path(batch[0][1])) == MISSING
    columns = list(zip(*batch, strict=True)) if is_list_of_pairs else batch
    require(len(columns) == 2 and all(isinstance(caption, str) for caption in columns[1]), message)
    return columns[0], [normalize_text(caption) for caption in columns[1]]


def convert_batch(module: LightningModule, clip: CLIP, batch: Any) -> TrainBatch | EvalBatch:
    """Preprocess a custom `batch`, and identify its positive pairs by content."""
    images, captions = _unpack_batch(batch)
    try:
        pixels = np.stack([load_image(image, clip.image_tower.preprocessing) for image in images])
    except ImageDecodeError as error:
        raise ClipminiError(f"An image from your DataLoader cannot be read: {error}.") from error
    inputs = clip.image_tower.prepare(torch.from_numpy(pixels)), clip.text_tower.prepare(captions)
    image_ids = _hash_to_ids([image.tobytes() for image in pixels])
    caption_ids = _hash_to_ids([caption.casefold().encode() for caption in captions])

    trainer = module.trainer
    if trainer.training:
        return TrainBatch(*inputs, _gather_ids(module, image_ids), _gather_ids(module, caption_ids)[None])
    batch_index = module.metric.update_count * trainer.world_size + trainer.global_rank  # type: ignore[union-attr,operator]
    indices = batch_index * INDICES_PER_BATCH + torch.arange(len(captions))
    return EvalBatch(*inputs, GroundTruth(indices, image_ids, indices, caption_ids, caption_to_image_index=indices))


def _hash_to_ids(contents: list[bytes]) -> Tensor:
    return torch.tensor([int.from_bytes(hashlib.sha256(content).digest()[:7]) for content in contents])


def _gather_ids(module: LightningModule, ids: Tensor) -> Tensor:
    return torch.as_tensor(module.all_gather(ids.to(module.device))).flatten().cpu()
