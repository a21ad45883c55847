"""The augmentation settings, and sampling a batch's transforms from them."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from clipmini.data.resampling import Crops
from clipmini.data.transforms import Transforms
from clipmini.errors import require, require_range

MAX_LOG_ASPECT_RATIO = np.log(4 / 3)
RANDOM_VALUES_PER_IMAGE = 7
LABELED_MIN_CROP = 0.6


@dataclass
class Augmentation:
    """Augmentation of training images. Everything is off by default.

    Args:
        flip: Flip half of the images horizontally. Wrong if captions say left or right. With `auto`, only if the
            data is labeled and `--model.probe_steps` finds that flips keep the validation images' classes.
        min_crop: Minimum fraction of the image area in a random resized crop. `auto` is 0.6 for labeled data, and 1
            for captions, which a crop can make false.
        jitter: Maximum change of brightness and of contrast.
        mixup: Probability of applying mixup to a batch.
        resolutions: Training resolutions, as fractions of the image size, for equal parts of the run.
        shrink: Random resize and pad: the maximum fraction by which each side shrinks. Nothing is cropped.
        rotate: Rotate images by a random multiple of 90 degrees, as suits aerial images. `auto` is as for `flip`.
    """

    flip: bool | Literal["auto"] = False
    min_crop: float | Literal["auto"] = 1.0
    jitter: float = 0.0
    mixup: float = 0.0
    resolutions: list[float] = field(default_factory=lambda: [1.0])
    shrink: float = 0.0
    rotate: bool | Literal["auto"] = False

    def __post_init__(self) -> None:
        require(0 < self.crop_fraction <= 1, f"--data.augment.min_crop is {self.min_crop}, but must be in (0, 1].")
        require(
            self.resolutions and all(0 < fraction <= 1 for fraction in self.resolutions),
            f"--data.augment.resolutions is {self.resolutions}, but must list one or more values in (0, 1].",
        )
        require_range("data.augment.jitter", self.jitter, 0, 1)
        require_range("data.augment.mixup", self.mixup, 0, 1)
        require(0 <= self.shrink < 1, f"--data.augment.shrink is {self.shrink}, but must be in [0, 1).")

    @property
    def crop_fraction(self) -> float:
        return 1.0 if self.min_crop == "auto" else self.min_crop

    def resolve_automatic(self, is_labeled: bool, symmetries: list[str]) -> Self:
        """Replace each `auto`, which is otherwise off. `symmetries` names those that validation has enabled."""
        return replace(
            self,
            min_crop=LABELED_MIN_CROP if self.min_crop == "auto" and is_labeled else self.crop_fraction,
            flip=self.flip is True or "flip" in symmetries,
            rotate=self.rotate is True or "rotate" in symmetries,
        )

    def get_resolution(self, progress: float) -> float:
        return self.resolutions[min(int(progress * len(self.resolutions)), len(self.resolutions) - 1)]

    def sample_transforms(
        self, random_values: np.ndarray, progress: float, mixup_lambda: float, input_size: int
    ) -> Transforms:
        """Choose the transforms of a batch deterministically.

        Args:
            random_values: (B, RANDOM_VALUES_PER_IMAGE) uniform samples from [0, 1).
            progress: The completed fraction of the run.
            mixup_lambda: See `Transforms`.
            input_size: Side of the images, in pixels.
        """
        flip = random_values[:, 4]
        output_size = max(1, round(input_size * self.get_resolution(progress)))
        is_resized = output_size < input_size or self.crop_fraction < 1 or self.shrink
        return Transforms(
            crops=self._sample_crops(input_size, output_size, random_values[:, :4]) if is_resized else None,
            # The turns are independent of the flip, which uses the leading bit.
            quarter_turns=torch.from_numpy((flip * 8).astype(int) % 4) if self.rotate is True else None,
            is_flipped=torch.from_numpy(flip < 0.5) if self.flip is True else None,
            jitter=self._sample_jitter(random_values[:, 5:]) if self.jitter else None,
            mixup_lambda=mixup_lambda,
        )

    def _sample_crops(self, input_size: int, output_size: int, random_values: np.ndarray) -> Crops:
        amounts, offsets = random_values[:, :2], random_values[:, 2:]  # (B, 2), as are the rest: rows, then columns
        lengths = np.stack(self._get_crop_sizes(input_size, *amounts.T), 1)
        starts = (offsets * (input_size + 1 - lengths)).astype(int)
        paddings = (output_size * self.shrink * amounts).astype(int)
        output_starts, output_lengths = (offsets * (paddings + 1)).astype(int), output_size - paddings
        spans = torch.from_numpy(np.stack([starts, lengths, output_starts, output_lengths], 2))
        return Crops(spans, output_size, max(1.0, float((lengths / output_lengths).max())))

    def _get_crop_sizes(self, size: int, area: np.ndarray, aspect: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (B,) heights and (B,) widths."""
        side = size * np.sqrt(1 - area * (1 - self.crop_fraction))
        stretch = np.exp((aspect - 0.5) * MAX_LOG_ASPECT_RATIO) if self.crop_fraction < 1 else 1
        return np.clip(side * stretch, 1, size).astype(int), np.clip(side / stretch, 1, size).astype(int)

    def _sample_jitter(self, random_values: np.ndarray) -> Tensor:
        """Map (B, 2) values in [0, 1) to (2, B, 1, 1, 1) multipliers and offsets. Contrast pivots on mid-gray."""
        changes = self.jitter * torch.from_numpy((2 * random_values.T - 1).astype(np.float32))
        contrast, brightness = changes[..., None, None, None]
        return torch.stack([1 + contrast, 127.5 * (brightness - contrast)])
