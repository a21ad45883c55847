"""Resizing another crop of each image in a batch.

The filter is bicubic, as in decoding: a model trained on blurrier images does worse on sharp ones.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from clipmini import devices


class Crops(NamedTuple):
    """A crop of each of B square images, and its position in the result. The rest repeats the crop's edges.

    Attributes:
        spans: (B, 2, 4) for the rows and for the columns: the start and length in the input, then in the result.
        output_size: Side of the results, in pixels.
        max_scale: The largest ratio of those lengths, or 1. Reading it from `spans` would wait for an accelerator.
    """

    spans: Tensor
    output_size: int
    max_scale: float


def resize_crops(pixels: Tensor, crops: Crops) -> Tensor:
    """Crop and resize (B, H, W, 3) uint8 `pixels`.

    A CPU's uint8 kernel is fastest one image at a time. An accelerator needs a few large operations instead.
    """
    if devices.is_asynchronous(pixels.device):
        return resize_by_matrices(pixels, crops)
    return torch.stack([_resize_crop(*pair, crops.output_size) for pair in zip(pixels, crops.spans, strict=True)])


def _resize_crop(image: Tensor, spans: Tensor, output_size: int) -> Tensor:
    (y, crop_height, top, height), (x, crop_width, left, width) = spans.tolist()
    image = image[None, y : y + crop_height, x : x + crop_width].permute(0, 3, 1, 2)
    image = F.interpolate(image, (height, width), mode="bicubic", antialias=True)
    if any(padding := (left, output_size - left - width, top, output_size - top - height)):
        image = F.pad(image, padding, mode="replicate")
    return image[0].permute(1, 2, 0)


def resize_by_matrices(pixels: Tensor, crops: Crops) -> Tensor:
    """Compute `resize_crops` as two batched matrix products, since the filter is separable."""
    row_weights, column_weights = _build_resize_matrices(crops, pixels.shape[1]).unbind(1)
    x = pixels.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
    for weights in (column_weights, row_weights):  # (B, 3, H, W) -> (B, size, 3, H) -> (B, size, size, 3)
        x = (weights @ x.flatten(1, 2).mT).unflatten(2, x.shape[1:3]).clamp_(0, 255)
    return x.round_().byte()


def _build_resize_matrices(crops: Crops, input_size: int) -> Tensor:
    """Return the (B, 2, output_size, input_size) weight of each input position in each output position."""
    start, length, output_start, output_length = crops.spans.float()[..., None, None].unbind(2)  # each (B, 2, 1, 1)
    scale = length / output_length
    positions = torch.arange(crops.output_size, device=scale.device)[:, None] - output_start
    centers = (positions.clamp(min=0).minimum(output_length - 1) + 0.5) * scale - 0.5  # in the crop's pixels

    radius = math.ceil(2 * crops.max_scale)
    taps = centers.floor() + torch.arange(1 - radius, radius + 1, device=scale.device)  # (B, 2, output_size, T)
    distances = ((taps - centers) / scale.clamp(min=1)).abs().clamp(max=2)  # widening the filter antialiases
    near = (1.5 * distances - 2.5) * distances.square() + 1  # Keys's cubic, with a = -0.5
    far = 0.5 * (1 - distances) * (distances - 2).square()
    valid_taps = taps.clamp(min=0).minimum(length - 1)
    weights = torch.where(distances < 1, near, far) * (taps == valid_taps)

    matrices = weights.new_zeros(*taps.shape[:3], input_size)
    return matrices.scatter_add_(3, (start + valid_taps).long(), weights / weights.sum(3, keepdim=True))
