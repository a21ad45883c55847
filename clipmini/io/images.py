"""Image decoding, orientation and resizing, shared by training and inference."""

import io
import re
import struct
import warnings
from contextlib import suppress
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageSequence

from clipmini.errors import ClipminiError
from clipmini.io.color import convert_to_srgb, is_uniform
from clipmini.io.preprocessing import PreprocessingConfig

with suppress(ImportError):
    import pillow_heif

    pillow_heif.register_heif_opener()

type ImageInput = str | PathLike[str] | Image.Image | np.ndarray

DECODER_VERSION = 3  # part of cache keys: increment it when the output of `load_image` changes
MAX_PIXELS = 250_000_000  # phone cameras reach 200 million
MAX_FRAMES_SEARCHED = 100
INVALID_SCAN_MARKER = re.compile(rb"\xff[^\x00\xc4\xd0-\xd7\xda\xdb\xdd\xff]|\Z")
Image.MAX_IMAGE_PIXELS = MAX_PIXELS

# ImageOps.exif_transpose also rewrites the EXIF block, which raises if the block is malformed.
EXIF_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # malformed EXIF
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # `open_image` raises instead


class ImageDecodeError(ClipminiError):
    """The message is only the reason. The caller adds the image's name."""


def load_image(source: ImageInput | BinaryIO, config: PreprocessingConfig) -> np.ndarray:
    """Decode and resize `source` to a (size, size, 3) uint8 array."""
    size, shortest_edge, resample, reducing_gap = config
    image = open_image(source, shortest_edge or size)
    if shortest_edge is None:
        return np.asarray(image.resize((size, size), resample, reducing_gap=reducing_gap))
    width, height = (int(shortest_edge * side / min(image.size)) for side in image.size)
    left, top = (width - size) // 2, (height - size) // 2
    resized = image.resize((width, height), resample, reducing_gap=reducing_gap)
    return np.asarray(resized.crop((left, top, left + size, top + size)))


def open_image(source: ImageInput | BinaryIO, size: int) -> Image.Image:
    """Return `source` as an upright sRGB image. A JPEG is decoded at a reduced scale of at least 2 * `size` pixels."""
    try:
        if isinstance(source, Image.Image):
            return _select_frame(source)
        if hasattr(source, "__array__") and not isinstance(source, str):  # np.str_ is a path
            return _select_frame(_convert_array(np.asarray(source)))
        with Image.open(source) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.draft(None, (2 * size, 2 * size))
            try:
                return _select_frame(image)
            except OSError:
                if image.format == "JPEG" and (recovered := _decode_unterminated_jpeg(source, size)):
                    return recovered
                raise
    except Image.DecompressionBombError as error:
        raise ImageDecodeError(f"larger than the limit of {MAX_PIXELS // 10**6} megapixels") from error
    except Image.UnidentifiedImageError as error:
        if ".heic" not in Image.registered_extensions() and _read_bytes(source)[4:8] == b"ftyp":
            raise ImageDecodeError('HEIF needs the heic extra; run pip install -e ".[heic]"') from error
        raise ImageDecodeError("not an image that can be decoded") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise ImageDecodeError(getattr(error, "strerror", None) or str(error)) from error


def _read_bytes(source: Any) -> bytes:
    if isinstance(source, str | PathLike):
        return Path(source).read_bytes()
    source.seek(0)
    return source.read()


def _decode_unterminated_jpeg(source: Any, size: int) -> Image.Image | None:
    """Decode a JPEG that has other data in place of its end marker, as some phones write. Return None if truncated.

    libjpeg pads a truncated scan silently, so the scan counts as complete only if the padding has no effect.
    """
    file = io.BytesIO(content := _read_bytes(source))
    Image.open(file)  # reads up to the first scan
    scan_end = next(INVALID_SCAN_MARKER.finditer(content, file.tell())).start()
    images = []
    for padding in (b"\x00", b"\xaa"):
        with Image.open(io.BytesIO(content[:scan_end] + 256 * padding + b"\xff\xd9")) as image:
            image.draft(None, (2 * size, 2 * size))
            images.append(_convert_frame(image))
    return images[0] if images[0].tobytes() == images[1].tobytes() else None


def _convert_array(array: np.ndarray) -> Image.Image:
    """Convert an (H, W), (H, W, C) or (C, H, W) array of integers in [0, 255] or floats in [0, 1]."""
    if array.ndim == 3 and array.shape[2] > 4 and array.shape[0] <= 4:
        array = array.transpose(1, 2, 0)
    if array.ndim not in (2, 3) or array.size == 0 or (array.ndim == 3 and array.shape[2] > 4):
        raise ImageDecodeError(f"an array must be (height, width) or (height, width, channels), not {array.shape}")
    max_value = 1 if array.dtype.kind in "fb" else 255
    if not 0 <= array.min() <= array.max() <= max_value * 1.001:
        raise ImageDecodeError(
            f"an array must contain integers from 0 to 255 or floats from 0 to 1, not {array.dtype} "
            f"from {array.min():g} to {array.max():g}"
        )
    pixels = (array * 255.0).round().astype(np.uint8) if max_value == 1 else array.astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _select_frame(image: Image.Image) -> Image.Image:
    """Return the first frame or, if that is blank, the non-blank frame that is displayed longest."""
    selected = _convert_frame(image)
    if getattr(image, "is_animated", False) and is_uniform(selected):
        max_duration = -1
        for frame in islice(ImageSequence.Iterator(image), MAX_FRAMES_SEARCHED):
            candidate, duration = _convert_frame(frame), frame.info.get("duration", 0)
            if duration > max_duration and not is_uniform(candidate):
                selected, max_duration = candidate, duration
    return selected


def _convert_frame(image: Image.Image) -> Image.Image:
    """Convert the current frame to sRGB, and apply its EXIF orientation."""
    is_16_bit = any(";16" in str(tile.args) for tile in getattr(image, "tile", []))  # `load` keeps only 8 bits
    image.load()
    transposition = None
    with suppress(SyntaxError, ValueError, TypeError, struct.error):
        transposition = EXIF_TRANSPOSITIONS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    image = convert_to_srgb(image, is_16_bit)
    return image if transposition is None else image.transpose(transposition)
