"""Synthetic scenes of two objects, such as 'a small red star left of a large blue circle'.

Reordering a caption's words describes another scene, so a bag of words cannot solve this dataset.
"""

import io
import itertools
import math
import random
from functools import partial
from typing import NamedTuple

from PIL import Image, ImageDraw

from clipmini.data.readers import shapes
from clipmini.data.records import Row, Source
from clipmini.io.discovery import ImageFile

VERSION = "1"  # the images' signature: increment it when a scene would be drawn differently
IMAGE_SIZE, SUPERSAMPLING = 48, 3
SCENE_COUNTS = {"train": 12_000, "val": 500, "test": 500}
EVAL_FRACTION = 0.1
COLORS = ("red", "green", "blue", "yellow", "purple", "white")
RADIUS_RANGES = {"small": (5.5, 6.5), "large": (9, 10.5)}
# Each polygon's vertex count, and the relative radius of every second vertex.
POLYGONS = {"circle": (24, 1), "square": (4, 1), "triangle": (3, 1), "pentagon": (5, 1), "star": (10, 0.45)}
INVERSE_RELATIONS = {"left of": "right of", "above": "below"}


class SceneObject(NamedTuple):
    size: str
    color: str
    shape: str


def format_caption(first: SceneObject, relation: str, second: SceneObject) -> str:
    return f"a {' '.join(first)} {relation} a {' '.join(second)}"


def get_swapped_captions(caption: str) -> list[str]:
    """Return the false captions that result from swapping the objects of `caption`, their colors or their sizes."""
    words = caption.split()
    first, relation, second = SceneObject(*words[1:4]), " ".join(words[4:-4]), SceneObject(*words[-3:])
    swaps = [
        (second, first),
        (first._replace(color=second.color), second._replace(color=first.color)),
        (first._replace(size=second.size), second._replace(size=first.size)),
    ]
    return [format_caption(swap[0], relation, swap[1]) for swap in swaps if swap != (first, second)]


def draw_scene(first: SceneObject, relation: str, second: SceneObject, seed: str) -> bytes:
    """Return a BMP file. `seed` perturbs each object's position, radius, angle and brightness."""
    rng = random.Random(seed)
    image = Image.new("RGB", (IMAGE_SIZE * SUPERSAMPLING,) * 2)
    axis_position = rng.uniform(15, 33)
    for scene_object, center in ((first, 12.5), (second, 35.5)):
        along, across = center + rng.uniform(-1.5, 1.5), axis_position + rng.uniform(-4, 4)
        x, y = (along, across) if relation == "left of" else (across, along)
        radius = rng.uniform(*RADIUS_RANGES[scene_object.size])
        vertex_count, inner_radius = POLYGONS[scene_object.shape]
        angle = rng.uniform(-0.25, 0.25) + (math.pi / 4 if scene_object.shape == "square" else -math.pi / 2)
        polar = [(radius * inner_radius ** (n % 2), angle + math.tau * n / vertex_count) for n in range(vertex_count)]
        vertices = [(SUPERSAMPLING * (x + r * math.cos(a)), SUPERSAMPLING * (y + r * math.sin(a))) for r, a in polar]
        brightness = rng.uniform(0.8, 1)
        color = tuple(int(brightness * value) for value in shapes.COLORS[scene_object.color])
        ImageDraw.Draw(image).polygon(vertices, color)
    file = io.BytesIO()
    image.reduce(SUPERSAMPLING).save(file, "BMP")
    return file.getvalue()


def read_scenes() -> Source:
    """Generate the scenes. A pair of colored shapes in an evaluation split never occurs in training."""
    rng = random.Random(0)
    object_types = itertools.product(COLORS, POLYGONS)
    pairs = [(a, b) for a, b in itertools.combinations(object_types, 2) if a[0] != b[0] and a[1] != b[1]]
    rng.shuffle(pairs)
    count = round(EVAL_FRACTION * len(pairs))
    pairs_by_split = {"val": pairs[:count], "test": pairs[count : 2 * count], "train": pairs[2 * count :]}
    rows = []
    for split, scene_count in SCENE_COUNTS.items():
        for index in range(scene_count):
            pair = rng.sample(rng.choice(pairs_by_split[split]), 2)
            first, second = (SceneObject(rng.choice(list(RADIUS_RANGES)), *object_type) for object_type in pair)
            relation, name = rng.choice(list(INVERSE_RELATIONS)), f"{split}_{index:05}"
            image = ImageFile(name, VERSION, partial(draw_scene, first, relation, second, name))
            captions = [
                format_caption(first, relation, second),
                format_caption(second, INVERSE_RELATIONS[relation], first),
            ]
            rows.append(Row(image, captions, split, "shapes_scenes"))
    return Source(rows, "generated scenes", {}, is_synthetic=True, get_swapped_captions=get_swapped_captions)
