"""Occlusion saliency: mask each region of an image in turn, and measure the drop in similarity to a query."""

from itertools import product

import numpy as np
import torch
from torch import Tensor

from clipmini.factory import get_backbones
from clipmini.inference.encoder import Encoder


def compute_saliency_map(model: Encoder, pixels: np.ndarray, query: Tensor) -> np.ndarray:
    """Return a square grid of values in [0, 1], high where the image matters to `query`.

    Args:
        model: The result of `clipmini.load`.
        pixels: A (size, size, 3) uint8 image, preprocessed for the model.
        query: A unit embedding from `encode_texts` or `encode_images`.
    """
    # Each mask costs one forward pass, so a backbone gets fewer.
    grid_size, mask_size = (8, 2) if "image" in get_backbones(model.clip) else (12, 4)
    corners = product(range(0, grid_size - mask_size + 1, 2), repeat=2)
    regions = [(slice(row, row + mask_size), slice(column, column + mask_size)) for row, column in corners]
    edges = np.linspace(0, len(pixels), grid_size + 1).round().astype(int)

    occluded, fill_color = np.stack([pixels] * len(regions)), np.median(pixels, axis=(0, 1))
    for image, (rows, columns) in zip(occluded, regions, strict=True):
        image[edges[rows.start] : edges[rows.stop], edges[columns.start] : edges[columns.stop]] = fill_color
    baseline, *similarities = model.encode_images([pixels, *occluded]) @ query

    # Each cell gets the mean drop of the masks that cover it.
    drops, counts = torch.zeros(grid_size, grid_size), torch.zeros(grid_size, grid_size)
    for region, similarity in zip(regions, similarities, strict=True):
        drops[region] += baseline - similarity
        counts[region] += 1
    saliency = (drops / counts).clamp(min=0)
    return (saliency / saliency.max().clamp(min=1e-6)).numpy()
