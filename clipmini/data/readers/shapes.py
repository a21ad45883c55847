"""243 synthetic images: 9 colors x 3 shapes x 9 positions."""

import io
import itertools
import random

import numpy as np
from PIL import Image

from clipmini.data.records import Row, Source
from clipmini.io.cache import hash_values
from clipmini.io.discovery import ImageFile

IMAGE_SIZE, RADIUS, EVAL_FRACTION = 32, 5, 0.2
COLORS = {
    "red": (230, 30, 30),
    "green": (30, 190, 50),
    "blue": (40, 70, 240),
    "yellow": (245, 235, 40),
    "orange": (250, 140, 20),
    "purple": (140, 40, 190),
    "pink": (255, 150, 200),
    "cyan": (40, 225, 230),
    "white": (255, 255, 255),
}
SHAPES = ("circle", "square", "triangle")
POSITIONS = ("top-left", "top", "top-right", "left", "center", "right", "bottom-left", "bottom", "bottom-right")


def draw_shape(color: str, shape: str, position: str) -> Image.Image:
    row, column = divmod(POSITIONS.index(position), 3)
    y, x = np.mgrid[:IMAGE_SIZE, :IMAGE_SIZE] + 0.5
    y, x = y - (6 + 10 * row), x - (6 + 10 * column)
    mask = {
        "circle": x**2 + y**2 <= RADIUS**2,
        "square": np.maximum(abs(x), abs(y)) <= RADIUS,
        "triangle": (y <= RADIUS) & (2 * abs(x) <= y + RADIUS + 0.5),
    }[shape]
    return Image.fromarray(mask[..., None] * np.array(COLORS[color], dtype=np.uint8))


def read_shapes() -> Source:
    combinations = list(itertools.product(COLORS, SHAPES, POSITIONS))
    val_combinations = random.Random(0).sample(combinations, round(EVAL_FRACTION * len(combinations)))
    rows = []
    for combination in combinations:
        file = io.BytesIO()
        draw_shape(*combination).save(file, "BMP")  # uncompressed, so the bytes are machine-independent
        image = ImageFile("_".join(combination), hash_values(file.getvalue().hex()), file.getvalue)
        split = "val" if combination in val_combinations else "train"
        rows.append(Row(image, [" ".join(combination)], split, "shapes"))
    return Source(rows, "the generated shapes", {}, is_synthetic=True)
