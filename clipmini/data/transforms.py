"""Applying sampled augmentations to a batch, on any device."""

from typing import NamedTuple

import torch
from torch import Tensor

from clipmini.data.resampling import Crops, resize_crops


class Transforms(NamedTuple):
    """The augmentations of B square images. Those that are None are disabled.

    Attributes:
        crops: The random resized crops, with any padding.
        quarter_turns: (B,) counterclockwise, from 0 to 3.
        is_flipped: (B,) whether to flip horizontally.
        jitter: (2, B, 1, 1, 1) each image's multiplier, and then its offset.
        mixup_lambda: Weight of the preceding image in each image. If positive, the first image gives no result.
    """

    crops: Crops | None = None
    quarter_turns: Tensor | None = None
    is_flipped: Tensor | None = None
    jitter: Tensor | None = None
    mixup_lambda: float = 0.0

    def apply(self, pixels: Tensor) -> Tensor:
        """Transform (B, H, W, 3) images, which stay uint8 for as long as possible."""
        if self.crops is not None:
            pixels = resize_crops(pixels, self.crops)
        if self.quarter_turns is not None:
            pixels = _select_images(self.quarter_turns % 2 == 1, pixels.rot90(1, (1, 2)), pixels)
            pixels = _select_images(self.quarter_turns >= 2, pixels.flip(1, 2), pixels)
        if self.is_flipped is not None:
            pixels = _select_images(self.is_flipped, pixels.flip(2), pixels)
        if self.jitter is not None:
            pixels = pixels.float().mul_(self.jitter[0]).add_(self.jitter[1])
        if self.mixup_lambda:
            pixels = pixels[1:].float().lerp(pixels[:-1].float(), self.mixup_lambda)
        return pixels


def _select_images(mask: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    """Choose per image by a (B,) `mask`. Boolean indexing would wait for an accelerator."""
    return torch.where(mask.view(-1, 1, 1, 1), if_true, if_false)
