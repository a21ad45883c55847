import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageCms

from clipmini.io import images
from clipmini.io.discovery import is_image
from clipmini.io.images import ImageDecodeError, load_image
from clipmini.io.preprocessing import PreprocessingConfig

RAMP = np.linspace(20, 235, 96, dtype=np.uint8)
GRAY = Image.fromarray((RAMP[None] // 3 * 2 + RAMP[:64, None] // 3).astype(np.uint8))
COLOR = Image.merge("RGB", [GRAY, GRAY.transpose(Image.Transpose.ROTATE_180), GRAY.point(lambda v: v // 2)])


def encode_image(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return io.BytesIO(file.getvalue())


def assert_similar_image(file, original):
    actual, expected = (load_image(source, PreprocessingConfig(32)).astype(int) for source in (file, original))
    assert actual.shape == (32, 32, 3)
    assert abs(actual - expected).mean() < 3


@pytest.mark.parametrize(
    ("image", "kind", "original"),
    [
        (COLOR.convert("CMYK"), "JPEG", COLOR),
        (COLOR.quantize(), "GIF", COLOR),
        (COLOR, "WEBP", COLOR),
        (COLOR.resize((3000, 1000)), "JPEG", COLOR),
        (GRAY, "JPEG", GRAY.convert("RGB")),
        (Image.fromarray(np.asarray(GRAY).astype(np.uint16) * 257), "PNG", GRAY),
        (Image.fromarray(np.asarray(GRAY).astype(np.float32) / 255), "TIFF", GRAY),
        (Image.new("RGBA", (9, 9), (0, 0, 0, 0)), "PNG", Image.new("RGB", (9, 9), "white")),
    ],
)
def test_formats_and_modes_decode_correctly(image, kind, original):
    assert_similar_image(encode_image(image, kind), original)


@pytest.mark.parametrize("kind", ["JPEG", "TIFF", "HEIF"])
def test_exif_orientation_is_applied(kind):
    if kind == "HEIF":
        pytest.importorskip("pillow_heif")
    exif = Image.Exif()
    exif[0x0112] = 6
    file = encode_image(COLOR.transpose(Image.Transpose.ROTATE_90), kind, exif=exif.tobytes())
    assert_similar_image(file, COLOR)
    assert_similar_image(Image.open(file), COLOR)


@pytest.mark.parametrize(
    "exif", [b"Exif\0\0garbage", b"Exif\0\0II*\0\xff\xff\0\0", b"Exif\0\0MM\0*\0\0\0\x08\0\x05\x01"]
)
def test_malformed_exif_is_ignored(exif):
    assert_similar_image(encode_image(COLOR, "JPEG", exif=exif), COLOR)


def test_truncated_and_oversized_images_raise(monkeypatch):
    with pytest.raises(ImageDecodeError, match="truncated"):
        load_image(io.BytesIO(encode_image(COLOR, "JPEG").getvalue()[:-200]), PreprocessingConfig(32))
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    with pytest.raises(ImageDecodeError, match="limit"):
        load_image(encode_image(COLOR, "PNG"), PreprocessingConfig(32))


def test_array_layouts_and_dtypes_give_same_pixels():
    array = np.asarray(COLOR)
    for form in (array, array / 255, array.astype(np.int64), array.transpose(2, 0, 1).astype(np.float32) / 255):
        assert np.array_equal(load_image(form, PreprocessingConfig(32)), load_image(COLOR, PreprocessingConfig(32)))
    with pytest.raises(ImageDecodeError, match="floats from 0 to 1"):
        load_image(array / 127.5 - 1, PreprocessingConfig(32))


@pytest.mark.parametrize(
    "values", [np.asarray(GRAY).astype(np.uint16) * 16, np.asarray(GRAY).astype(np.float32) / 256 / 64]
)
def test_high_bit_depth_image_is_rescaled(values):
    assert_similar_image(encode_image(Image.fromarray(values), "TIFF"), GRAY)


def test_icc_profile_is_applied():
    """The profile has the red and green primaries swapped."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"????").replace(b"gXYZ", b"rXYZ").replace(b"????", b"gXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "mine".encode("utf-16-be"))
    red, green, blue = COLOR.split()
    assert_similar_image(encode_image(COLOR, "PNG", icc_profile=swapped), Image.merge("RGB", [green, red, blue]))
    assert_similar_image(encode_image(COLOR, "PNG", icc_profile=b"broken"), COLOR)


@pytest.mark.parametrize("image_format", ["GIF", "WEBP", "PNG", "TIFF"])
def test_blank_first_frame_is_skipped(image_format):
    first_frame = Image.new("RGB", COLOR.size)
    assert_similar_image(
        encode_image(first_frame, image_format, save_all=True, append_images=[COLOR.copy()], duration=100), COLOR
    )


def test_white_icon_and_unused_alpha_channel_are_not_blank():
    icon, transparent = Image.new("RGB", GRAY.size, "white"), COLOR.copy()
    icon.putalpha(GRAY)
    transparent.putalpha(0)
    assert_similar_image(encode_image(icon, "PNG"), GRAY)
    assert_similar_image(encode_image(transparent, "PNG"), COLOR)


@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg_with_a_trailer_in_place_of_its_end_marker_is_decoded_only_if_complete(progressive):
    content, trailer = (
        encode_image(COLOR, "JPEG", progressive=progressive).getvalue(),
        b"\0\0Image_UTC_Data\xff\x4e" + bytes(64),
    )
    assert_similar_image(io.BytesIO(content[:-2] + trailer), COLOR)
    with pytest.raises(ImageDecodeError):
        load_image(io.BytesIO(content[:-60] + trailer), PreprocessingConfig(32))


def test_hif_extension_is_an_image():
    assert is_image(Path("DSC0001.HIF"))
