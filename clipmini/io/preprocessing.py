"""The geometry that turns an image of any aspect ratio into a square model input."""

from typing import NamedTuple

BICUBIC = 3  # Image.Resampling.BICUBIC


class PreprocessingConfig(NamedTuple):
    """By default the whole image is resized to a square, so that no captioned object is cropped.

    Attributes:
        size: Side of the output, in pixels.
        shortest_edge: If set, resize to this shortest edge, preserving the aspect ratio, and then center-crop.
        resample: Pillow resampling filter.
        reducing_gap: Pillow's optimization that first reduces by an integer factor. None is slower and exact.
    """

    size: int
    shortest_edge: int | None = None
    resample: int = BICUBIC
    reducing_gap: float | None = 3
