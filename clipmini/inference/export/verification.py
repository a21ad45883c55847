"""Synthetic inputs and their embeddings, for verifying an export without using the user's data."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from clipmini.inference.encoder import Encoder
from clipmini.io.images import load_image
from clipmini.model.tokenizer import get_example_words

MIN_COSINE = 0.9999


class Examples(NamedTuple):
    """The field names are the array names in an ONNX export's examples.npz."""

    pixels: np.ndarray
    texts: list[str]
    tokens: Tensor
    image_embeddings: Tensor
    text_embeddings: Tensor


class ReloadedModel(NamedTuple):
    """An export's functions of (B, H, W, 3) uint8 pixels, and of a list of texts."""

    encode_images: Callable[[Any], Tensor]
    encode_texts: Callable[[list[str]], Tensor]


def make_examples(model: Encoder) -> Examples:
    """Generate three smooth random images, and texts of a few words, one word, and the maximum length."""
    rng = np.random.default_rng(0)
    noise_images = [rng.integers(0, 256, (side, side, 3), dtype=np.uint8) for side in (2, 5, 12)]
    pixels = np.stack([load_image(image, model.preprocessing) for image in noise_images])

    vocabulary = get_example_words(model.checkpoint.architecture.vocabulary)
    words = [vocabulary[index] for index in rng.integers(0, len(vocabulary), 100)]
    while model.tokenizer.is_truncated(" ".join(words)):
        words.pop()
    texts = [" ".join(words[:5]).capitalize() + ".", vocabulary[-1], " ".join(words)]
    input_ids, _ = model.tokenizer.encode_batch(texts)
    return Examples(
        pixels, texts, input_ids.long(), model.encode_images(list(pixels)), model.encode_texts(texts, False)
    )


def compute_min_cosine(reloaded: ReloadedModel, examples: Examples) -> float:
    """Compare on the whole batch and on each example alone, so that a graph sees shapes other than its traced ones."""
    modalities: list[tuple[Callable[[Any], Any], Any, Tensor]] = [
        (reloaded.encode_images, examples.pixels, examples.image_embeddings),
        (reloaded.encode_texts, examples.texts, examples.text_embeddings),
    ]
    return min(
        F.cosine_similarity(encode(inputs[batch]), expected[batch]).nan_to_num(-1).min().item()
        for encode, inputs, expected in modalities
        for batch in (slice(None), *(slice(index, index + 1) for index in range(len(inputs))))
    )
