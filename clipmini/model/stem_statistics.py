"""Extra image features for the CCA projection: the texture, coarse layout and colors that mean pooling discards."""

import math
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from clipmini.errors import require
from clipmini.model.image_towers import Residual, VisionTransformer
from clipmini.model.tower import ImageTower

# Stored models depend on these constants.
BAND_COUNT = 3  # the bands are horizontal, so a flip does not permute them
COLOR_BIN_COUNT, COLOR_GRID_SIZE = 6, 32


class StemStatistics(ImageTower):
    """Runs `tower`, and appends statistics of its stem and its input to the embedding: (B, embed_dim + S)."""

    def __init__(self, tower: ImageTower) -> None:
        require(
            isinstance(tower, VisionTransformer),
            f"The CCA projection was fitted to the built-in ViT's stem, but the image tower is {type(tower).__name__}.",
        )
        super().__init__(tower.preprocessing.size)
        self.tower = cast(VisionTransformer, tower)

    def forward(self, pixel_values: Tensor) -> Tensor:
        grid, statistics = pixel_values, []
        for block in self.tower.stem:
            grid = block(grid)
            if not isinstance(block, Residual):  # their statistics gain nothing more
                statistics.append(compute_statistics(grid.float()))
        return torch.cat([self.tower.encode_grid(grid).float(), *statistics, compute_color_histograms(pixel_values)], 1)


def compute_statistics(grid: Tensor) -> Tensor:
    """Map (B, C, H, W) to each channel's standard deviation, followed by its mean in each band of rows."""
    row_count = grid.shape[2]
    # Rounding outwards leaves no band empty. `adaptive_avg_pool2d` would too, but MPS needs divisible sizes.
    bands = [
        grid[:, :, index * row_count // BAND_COUNT : math.ceil((index + 1) * row_count / BAND_COUNT)]
        for index in range(BAND_COUNT)
    ]
    deviations = (grid - grid.mean((2, 3), keepdim=True)).square().mean((2, 3)).sqrt()
    statistics = torch.cat([deviations, *(band.mean((2, 3)) for band in bands)], 1)
    return statistics.sign() * statistics.abs().sqrt()  # power normalization, since activations have heavy tails


def compute_color_histograms(pixel_values: Tensor) -> Tensor:
    """Map (B, 3, H, W) in [-1, 1] to joint RGB histograms of the whole image and of its center: (B, 2 * bins^3)."""
    image = F.avg_pool2d(pixel_values, max(1, pixel_values.shape[2] // COLOR_GRID_SIZE))
    margin, histograms = image.shape[2] // 4, []
    for region in (image, image[..., margin:-margin, margin:-margin]):
        # Each value is shared between its two nearest bins, so that the histogram is continuous in the pixels.
        positions = (region.flatten(2)[..., None] + 1) * (COLOR_BIN_COUNT - 1) / 2
        weights = (1 - (positions - torch.arange(COLOR_BIN_COUNT, device=image.device)).abs()).clamp(min=0)
        red, green, blue = weights.unbind(1)  # each (B, pixels, bins)
        counts = (red[..., None] * green[:, :, None]).flatten(2).mT @ blue
        histograms.append(counts.flatten(1).float() / blue.shape[1])
    return (torch.cat(histograms, 1) + 1e-5) ** 0.25  # a small area of an unusual color is what captions mention
