"""Writes 500 images in five class directories, with invented class names.

python benchmarks/synthetic_classes.py DIRECTORY
"""

import math
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

# Each class is a polygon: its vertex count, and the relative radius of every second vertex.
CLASSES = {"florp": (3, 1), "zindle": (4, 1), "quabbet": (40, 1), "mervo": (10, 0.45), "tarnick": (32, 0.75)}


def draw_sample(vertex_count: int, inner_radius: float, rng: random.Random) -> Image.Image:
    def sample_color(low: int, high: int) -> tuple[int, ...]:
        return tuple(rng.randrange(low, high) for _ in range(3))

    image = Image.new("RGB", (320, 240), sample_color(0, 110))
    canvas = ImageDraw.Draw(image)
    for _ in range(12):
        canvas.line([rng.randrange(320) for _ in range(4)], sample_color(0, 160), rng.randint(1, 6))
    x, y, size, rotation = rng.uniform(90, 230), rng.uniform(85, 155), rng.uniform(40, 85), rng.uniform(0, 7)
    polar_vertices = [
        (size * inner_radius ** (n % 2), rotation + 2 * math.pi * n / vertex_count) for n in range(vertex_count)
    ]
    canvas.polygon(
        [(x + r * math.cos(angle), y + r * math.sin(angle)) for r, angle in polar_vertices], sample_color(100, 256)
    )
    return image


def write_classes(directory: Path, images_per_class: int = 100, seed: int = 0) -> Path:
    rng = random.Random(seed)
    for name, outline in CLASSES.items():
        (directory / name).mkdir(parents=True, exist_ok=True)
        for index in range(images_per_class):
            draw_sample(*outline, rng).save(directory / name / f"{index}.jpg", quality=90)
    return directory


if __name__ == "__main__":
    write_classes(Path(sys.argv[1]))
