"""The image towers: a vision transformer, and a small CNN for comparison."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clipmini.errors import require
from clipmini.model.config import ImageTowerConfig
from clipmini.model.tower import ImageTower
from clipmini.model.transformer import Transformer


class VisionTransformer(ImageTower):
    """Embeds an image as a grid of tokens, adds position embeddings, and applies a transformer."""

    def __init__(self, config: ImageTowerConfig, image_size: int, embed_dim: int) -> None:
        super().__init__(image_size)
        require(
            image_size % config.stride == 0,
            f"--data.image_size is {image_size}, but must be a multiple of the {config.stride} pixels per token.",
        )
        if config.stem:
            self.stem = build_conv_stem(config.patch_size, [*config.stem, config.width], config.residual_stem)
        else:  # the original ViT: one linear projection per patch
            self.stem = nn.Sequential(nn.Conv2d(3, config.width, config.patch_size, stride=config.patch_size))
        self.min_image_size = config.patch_size
        grid_size = image_size // config.stride
        self.position_embedding = nn.Parameter(0.02 * torch.randn(1, config.width, grid_size, grid_size))
        self.transformer = Transformer(config, config.pooling, causal=False, embed_dim=embed_dim)

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.encode_grid(self.stem(pixel_values))  # (B, 3, H, W) -> (B, width, rows, columns) -> (B, embed_dim)

    def encode_grid(self, grid: Tensor) -> Tensor:
        # Training may use a lower resolution.
        positions = F.interpolate(self.position_embedding, grid.shape[2:], mode="bilinear")
        tokens = grid.flatten(2).mT + positions.flatten(2).mT.to(grid.dtype)  # (B, rows * columns, width)
        return self.transformer(tokens)

    def outer_layers(self) -> list[nn.Module]:
        return [*self.stem[0].modules(), self.transformer.projection]


class ConvNet(ImageTower):
    """Four stride-2 convolutions, then global average pooling."""

    def __init__(self, width: int, image_size: int, embed_dim: int) -> None:
        super().__init__(image_size)
        channels = [3, *(max(1, width // divisor) for divisor in (8, 4, 2, 1))]
        self.layers = nn.Sequential(*(build_conv_block(*pair, stride=2) for pair in pairwise(channels)))
        self.projection = nn.Linear(width, embed_dim, bias=False)

    def forward(self, pixel_values: Tensor) -> Tensor:
        grid = self.layers(pixel_values)  # (B, 3, H, W) -> (B, width, H / 16, W / 16)
        return self.projection(grid.mean((2, 3)))

    def outer_layers(self) -> list[nn.Module]:
        return [*self.layers[0].modules(), self.projection]


def build_conv_stem(patch_size: int, channels: list[int], residual: bool) -> nn.Sequential:
    """Build a stem that beats linear patches on small datasets. Each stage after the first halves the resolution."""
    stem = nn.Sequential(build_conv_block(3, channels[0], max(3, patch_size), max(1, patch_size // 2), pool=True))
    for in_channels, out_channels in pairwise(channels):
        if residual:
            stem.append(Residual(build_conv_block(in_channels, in_channels)))
        stem.append(build_conv_block(in_channels, out_channels, pool=True))
    return stem


def build_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, pool: bool = False
) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=1, bias=False),
        nn.MaxPool2d(2, ceil_mode=True) if pool else nn.Identity(),  # pooling first makes the next layers cheaper
        nn.BatchNorm2d(out_channels),
        nn.GELU(),
    )


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)
