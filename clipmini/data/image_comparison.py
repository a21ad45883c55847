"""Deciding whether two thumbnails are near-duplicates or only similar.

One is aligned to the other by a small translation, rotation, zoom and exposure change. The maximum difference decides,
not the mean: two products on white agree almost everywhere, and differ sharply in one region.
"""

from enum import IntEnum
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

THUMBNAIL_SIZE, BORDER = 32, 2
MAX_GAIN = 0.25
UNALIGNED_TOLERANCE, ALIGNED_TOLERANCE, BURST_TOLERANCE = 0.03, 0.11, 0.08  # fractions of the image's contrast
MAX_MOVING_FRACTION, MIN_TEXTURED_FRACTION = 0.04, 0.6
EDITED_TOLERANCE, MAX_GRAYSCALE_CHROMA = 0.15, 3
LUMA_WEIGHTS = torch.tensor([0.299, 0.587, 0.114])
COORDINATES = (torch.arange(THUMBNAIL_SIZE) + 0.5) * 2 / THUMBNAIL_SIZE - 1  # of pixel centers, in [-1, 1]
POINTS = F.pad(torch.cartesian_prod(COORDINATES, COORDINATES).flip(1), (0, 1), value=1)  # (pixels, 3): x, y and 1


class MotionModel(NamedTuple):
    """The warps that an alignment may use.

    Attributes:
        basis: (K, 2, 3) affine matrices, of which a weighted sum is added to the identity.
        limits: (K,) the largest magnitude of each weight.
        region: (pixels,) mask of the pixels that are compared.
    """

    basis: Tensor
    limits: Tensor
    region: Tensor
    step_count: int


CAMERA_MOTION = MotionModel(  # two translations, a zoom and a rotation
    basis=torch.tensor([[0, 0, 1, 0, 0, 0], [0, 0, 0, 0, 0, 1], [1, 0, 0, 0, 1, 0], [0, -1, 0, 1, 0, 0.0]]).view(
        -1, 2, 3
    ),
    limits=torch.tensor([0.16, 0.16, 0.08, 0.08]),
    region=POINTS[:, :2].abs().amax(1) < 1 - 2 * BORDER / THUMBNAIL_SIZE,
    step_count=4,
)
EDITING_MOTION = MotionModel(  # any affine warp, within a disk, since a rotation fills the corners
    basis=torch.eye(6).view(-1, 2, 3),
    limits=torch.full((6,), 0.35),
    region=POINTS[:, :2].norm(dim=1) < 0.85,
    step_count=12,
)


class DuplicateType(IntEnum):
    NONE = 0
    COPY = 1  # equal everywhere
    BURST = 2  # a textured scene that is equal except in a small region


def compare_images(firsts: Tensor, seconds: Tensor) -> list[DuplicateType]:
    """Compare two (P, 3, THUMBNAIL_SIZE, THUMBNAIL_SIZE) uint8 batches pairwise."""
    firsts, seconds = _blur_images(firsts), _blur_images(seconds)
    contrast = (firsts.amax((2, 3)) - firsts.amin((2, 3))).amax(1)
    types = ((firsts - seconds).abs().amax((1, 2, 3)) <= UNALIGNED_TOLERANCE * contrast).long()
    if len(remaining := (types == DuplicateType.NONE).nonzero()[:, 0]):
        firsts, contrast = firsts[remaining], contrast[remaining].clamp(min=1)
        seconds = seconds[remaining]
        residuals = _crop_border(
            firsts - _warp_images(seconds, _fit_warp(seconds, firsts, CAMERA_MOTION), CAMERA_MOTION)[0]
        )
        differences = residuals.abs().amax(1).flatten(1) / contrast[:, None]
        gradient_y, gradient_x = torch.gradient(firsts, dim=(2, 3))
        is_textured = (_crop_border(gradient_y.abs() + gradient_x.abs()).amax(1) > 1.5).flatten(1)
        is_burst = differences.quantile(1 - MAX_MOVING_FRACTION, dim=1) < BURST_TOLERANCE
        is_burst &= is_textured.float().mean(1) > MIN_TEXTURED_FRACTION
        is_copy = differences.amax(1) < ALIGNED_TOLERANCE
        types[remaining] = torch.where(is_copy, DuplicateType.COPY, is_burst * DuplicateType.BURST)
    return list(map(DuplicateType, types.tolist()))


def compare_edited_images(firsts: Tensor, seconds: Tensor) -> Tensor:
    """Return which pairs are copies up to a crop, a small rotation or grayscale. The arguments are as above."""
    chromas = [(images.amax(1) - images.amin(1)).amax((1, 2)) for images in (firsts, seconds)]
    is_grayscale = (torch.minimum(*chromas) <= MAX_GRAYSCALE_CHROMA).view(-1, 1, 1, 1)
    firsts, seconds = (_blur_images(convert_to_grayscale(x).where(is_grayscale, x)) for x in (firsts, seconds))
    parameters = _fit_warp(convert_to_grayscale(seconds), convert_to_grayscale(firsts), EDITING_MOTION)
    aligned, is_inside = _warp_images(seconds, parameters, EDITING_MOTION)
    region = firsts.flatten(2)[..., EDITING_MOTION.region]
    contrast = (region.amax(2) - region.amin(2)).amax(1)
    differences = (firsts - aligned).abs().amax(1).flatten(1) * (is_inside & EDITING_MOTION.region)
    return differences.amax(1) < EDITED_TOLERANCE * contrast


def convert_to_grayscale(images: Tensor) -> Tensor:
    """Map (P, 3, H, W) to (P, 1, H, W) floats."""
    return (images * LUMA_WEIGHTS[:, None, None]).sum(1, keepdim=True)


def _blur_images(images: Tensor) -> Tensor:
    """Apply a 3 x 3 binomial filter, which hides differences in sharpness from resizing."""
    padded = F.pad(images.float(), (1, 1, 1, 1), mode="replicate")
    rows = padded[..., :-2, :] + 2 * padded[..., 1:-1, :] + padded[..., 2:, :]
    return (rows[..., :-2] + 2 * rows[..., 1:-1] + rows[..., 2:]) / 16


def _crop_border(images: Tensor) -> Tensor:
    """Remove the border, where a translated image has no data."""
    return images[..., BORDER:-BORDER, BORDER:-BORDER]


def _fit_warp(images: Tensor, targets: Tensor, motion: MotionModel) -> Tensor:
    """Align `images` with `targets` by Lucas-Kanade. Return (P, K + 2): the basis weights, gain and brightness."""
    gradients = (
        torch.stack(torch.gradient(targets, dim=(3, 2)), -1).flatten(2, 3) * THUMBNAIL_SIZE / 2
    )  # (P, C, pixels, 2)
    displacements = POINTS @ motion.basis.mT  # (K, pixels, 2)
    values = targets.flatten(2)[:, None]
    derivatives = [torch.einsum("pcni,kni->pkcn", gradients, displacements), values, torch.full_like(values, 255)]
    jacobian = (torch.cat(derivatives, 1) * motion.region).flatten(2)  # (P, K + 2, C * pixels)
    pseudoinverse = torch.linalg.solve(jacobian @ jacobian.mT + 100 * torch.eye(jacobian.shape[1]), jacobian)
    limits = torch.cat([motion.limits, torch.tensor([MAX_GAIN, MAX_GAIN / 2])])

    parameters = torch.zeros(len(images), len(limits))
    for step in range(motion.step_count):
        aligned = _warp_images(images, parameters, motion)[0] if step else images
        parameters += (pseudoinverse @ (targets - aligned).flatten(1)[..., None])[..., 0]
        parameters.clamp_(-limits, limits)
    return parameters


def _warp_images(images: Tensor, parameters: Tensor, motion: MotionModel) -> tuple[Tensor, Tensor]:
    """Return the warped images, and a (P, pixels) mask of the pixels that come from within the source."""
    matrices = torch.eye(2, 3) + torch.tensordot(parameters[:, :-2], motion.basis, 1)
    grid = POINTS @ matrices.mT  # (P, pixels, 2)
    warped = F.grid_sample(images, grid[:, None], padding_mode="border", align_corners=False).view_as(images)
    gain, brightness = parameters[:, -2:].T[..., None, None, None]
    return warped * (1 + gain) + 255 * brightness, (grid.abs() < 1 - 2 * BORDER / THUMBNAIL_SIZE).all(2)
