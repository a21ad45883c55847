"""Plants edited copies among photos, and measures what `clipmini duplicates` finds and how long it takes.

python benchmarks/duplicates.py PHOTO_DIRECTORY [--count 300] [--skip 0] [--size 8000]

With --size, mosaics of the photos pad the directory to that many images.
"""

import argparse
import json
import random
import tempfile
from collections import Counter
from pathlib import Path

from measure import CLIPMINI, measure_command
from PIL import Image, ImageOps


def crop_image(image: Image.Image, rng: random.Random) -> Image.Image:
    """Remove up to a tenth from each side."""
    left, top, right, bottom = (side * rng.uniform(0, 0.1) for side in image.size * 2)
    return image.crop((left, top, image.width - right, image.height - bottom))


EDITS = {
    "resized": lambda image, rng: ImageOps.scale(image, rng.uniform(0.4, 0.9)),
    "recompressed": lambda image, rng: image,
    "cropped": crop_image,
    "mirrored": lambda image, rng: ImageOps.mirror(image),
    "rotated": lambda image, rng: image.rotate(rng.choice([90, 180, 270]), expand=True),
    "straightened": lambda image, rng: image.rotate(rng.uniform(-6, 6), Image.Resampling.BICUBIC),
    "grayscale": lambda image, rng: image.convert("L"),
}


def write_images(photos: list[Path], directory: Path, size: int) -> None:
    rng, tiles = random.Random(0), []
    for index, path in enumerate(photos):
        image, name = Image.open(path).convert("RGB"), list(EDITS)[index % len(EDITS)]
        image.save(directory / f"{index}_original.jpg", quality=90)
        EDITS[name](image, rng).save(directory / f"{index}_{name}.jpg", quality=25 if name == "recompressed" else 85)
        tiles.append(image.resize((112, 112)))
    for index in range(2 * len(photos), size):
        mosaic = Image.new("RGB", (224, 224))
        for corner in ((0, 0), (0, 112), (112, 0), (112, 112)):
            mosaic.paste(rng.choice(tiles), corner)
        mosaic.save(directory / f"{index}_mosaic.jpg")


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("photos", type=Path)
for option, default in (("--count", 300), ("--skip", 0), ("--size", 0)):
    parser.add_argument(option, type=int, default=default)
args = parser.parse_args()
photos = sorted(args.photos.rglob("*.jpg"))[args.skip :][: args.count]
with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryDirectory() as cache:
    write_images(photos, Path(directory), args.size)
    run = measure_command([*CLIPMINI, "duplicates", "--json", "--images", directory], CLIPMINI_CACHE=cache)
output, _ = json.JSONDecoder().raw_decode(run.output[run.output.index('{\n  "groups"') :])
groups = [[Path(path).stem.split("_") for path in group] for group in output["groups"]]
found = Counter(
    name for group in groups for index, name in group if [index, "original"] in group and name != "original"
)
planted = Counter(list(EDITS)[index % len(EDITS)] for index in range(len(photos)))
false_groups = [group for group in groups if len({index for index, _ in group}) > 1]
print(f"{max(args.size, 2 * len(photos)):,} images in {run.seconds:.1f} s and {run.memory_gb:.1f} GB")
print(
    f"Found {found.total() / planted.total():.1%}:",
    ", ".join(f"{name} {found[name]}/{planted[name]}" for name in EDITS),
)
print(f"{len(false_groups)} groups join different photos", *false_groups[:5], sep="\n  ")
