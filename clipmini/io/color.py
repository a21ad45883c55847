"""Conversion of any Pillow mode, bit depth and ICC profile to 8-bit sRGB."""

import io
import math
from contextlib import suppress
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms, ImageStat

MIN_RANGE_FRACTION = 0.25  # a high-bit-depth image whose maximum is below this fraction of a range is not in that range


def convert_to_srgb(image: Image.Image, is_16_bit: bool = False) -> Image.Image:
    """Return `image` in RGB mode. Transparency is composited on white, unless that would hide the content."""
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")) or (is_16_bit and image.mode == "RGB"):
        image = _convert_to_8_bit(image)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("RGB", "CMYK", "L"):
        image = image.convert("L" if image.mode == "LA" else "RGB")
    if profile and (transform := _build_transform(profile, image.mode)):
        image = transform.apply(image)
    image = image.convert("RGB")
    return image if alpha is None else _remove_alpha(image, alpha)


def is_uniform(image: Image.Image) -> bool:
    """Return whether `image` is one color, up to compression noise."""
    return all(maximum - minimum <= 4 for minimum, maximum in ImageStat.Stat(image).extrema)


def _remove_alpha(image: Image.Image, alpha: Image.Image) -> Image.Image:
    on_white = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    if not is_uniform(on_white):
        return on_white
    if not is_uniform(alpha):  # white content, such as an icon
        return Image.composite(image, Image.new("RGB", image.size, "black"), alpha)
    return on_white if is_uniform(image) else image  # some writers leave an unused alpha channel at zero


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Scale by the range that the values use, so that 12-bit data in a 16-bit file does not become black."""
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    values -= min(0.0, float(values.min()))
    maximum = float(values.max())
    standard_ranges = {"F": (1, 256, 65536), "RGB": (256,)}.get(image.mode, (65536,))
    value_range = next((size for size in standard_ranges if MIN_RANGE_FRACTION * size < maximum <= size), None)
    value_range = value_range or 2 ** math.ceil(math.log2(maximum or 1))
    return Image.fromarray((values * (256 / value_range)).clip(0, 255).astype(np.uint8))


@lru_cache(maxsize=16)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform to sRGB, or None if `profile` is sRGB, is malformed, or does not match `mode`."""
    with suppress(ImageCms.PyCMSError, OSError):
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if not (source.profile.profile_description or "").startswith("sRGB"):
            # NOCACHE makes the transform thread-safe.
            return ImageCms.buildTransform(
                source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
            )
    return None
