"""Images for web pages: thumbnails and saliency overlays."""

import base64
import io

import numpy as np
from PIL import Image, ImageEnhance
from torch import Tensor

from clipmini.inference.encoder import Encoder
from clipmini.inference.saliency import compute_saliency_map
from clipmini.io.images import load_image, open_image

HIGHLIGHT_COLOR = (255, 210, 0)


def make_thumbnail(content: bytes, size: int) -> Image.Image:
    """Decode `content` with a longer side of `size` pixels. EXIF is dropped, or a browser would rotate it again."""
    image = open_image(io.BytesIO(content), size // 2)
    scale = size / max(image.size)
    resample = Image.Resampling.NEAREST if max(image.size) < 100 else Image.Resampling.BICUBIC  # keeps tiny ones sharp
    image = image.resize((max(1, round(scale * image.width)), max(1, round(scale * image.height))), resample)
    image.info.clear()
    return image


def overlay_saliency(model: Encoder, content: bytes, query: Tensor, size: int) -> Image.Image:
    """Return a thumbnail that is highlighted where it matters to `query`, and dimmed elsewhere."""
    image = make_thumbnail(content, size)
    saliency = compute_saliency_map(model, load_image(io.BytesIO(content), model.preprocessing), query)
    crop_size = image.size
    if shortest_edge := model.preprocessing.shortest_edge:  # the model sees only a center crop
        crop_size = (round(min(image.size) * model.preprocessing.size / shortest_edge),) * 2
    mask = Image.new("L", image.size)
    grid = Image.fromarray((255 * saliency**2).astype(np.uint8)).resize(crop_size, Image.Resampling.BICUBIC)
    mask.paste(grid, ((image.width - crop_size[0]) // 2, (image.height - crop_size[1]) // 2))
    highlighted = Image.blend(image, Image.new("RGB", image.size, HIGHLIGHT_COLOR), 0.4)
    return Image.composite(highlighted, ImageEnhance.Brightness(image).enhance(0.45), mask)


def encode_data_url(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
