"""Selecting and embedding the split that a command evaluates."""

import torch
from torch import Tensor

from clipmini.checkpoint.checkpoint import Checkpoint
from clipmini.checkpoint.runs import is_same_source
from clipmini.data.dataset import CaptionDataset
from clipmini.data.labels import ClassSet
from clipmini.data.loading import load_dataset
from clipmini.data.readers.options import ReadOptions
from clipmini.data.readers.source import adapt_read_options, resolve_source
from clipmini.data.split import Split
from clipmini.errors import require
from clipmini.evaluation.classification import Classification
from clipmini.evaluation.retrieval import Retrieval
from clipmini.inference.encoder import Encoder


def resolve_evaluation_source(checkpoint: Checkpoint, source: str | None) -> tuple[str, ReadOptions]:
    """Return the location of `source`, which defaults to the run's data, and the options to read it with."""
    require(source or checkpoint.source, f"{checkpoint.path} does not name its data. Add --data.source.")
    location, options = resolve_source(str(source or checkpoint.source)), checkpoint.read_options
    if location != checkpoint.source:
        options = adapt_read_options(location, options, checkpoint.classes)
    return location, options


def load_evaluation_dataset(model: Encoder, source: str | None) -> CaptionDataset:
    return load_dataset(*resolve_evaluation_source(model.checkpoint, source), model.preprocessing.size)


def resolve_split_name(dataset: CaptionDataset, checkpoint: Checkpoint, name: str) -> str:
    """Return the split that every command evaluates for `name`.

    Nothing has to be held out of a new source without predefined splits, so its `test` split is all `unseen` images.
    """
    is_training_source = checkpoint.source and is_same_source(checkpoint.source, dataset.location)
    if name != "test" or is_training_source or dataset.has_predefined_splits:
        return name
    return name if dataset.matches_provenance(checkpoint.provenance) else "unseen"


def classify_split(model: Encoder, split: Split, classes: ClassSet, image_embeddings: Tensor) -> Classification:
    similarities = image_embeddings @ model.encode_captions(classes.captions).T
    return Classification(classes.names, similarities, classes.build_targets(split.records))


def embed_split(model: Encoder, split: Split) -> Retrieval:
    images = model.encode_pixels(split.get_pixels(model.preprocessing), f"Encoding {split.name} images")
    texts, pairs = model.encode_captions(split.captions), split.eval_pairs
    return Retrieval(images, texts, torch.from_numpy(pairs.caption_to_image_index), pairs.image_ids, pairs.caption_ids)
