import csv
import itertools
import random
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from clipmini.checkpoint.checkpoint import Checkpoint
from clipmini.data.datamodule import ClipData
from clipmini.data.readers.shapes import COLORS, POSITIONS, SHAPES, draw_shape

REPOSITORY = Path(__file__).parent.parent
RECIPES = sorted(path.stem for path in (REPOSITORY / "configs").glob("*.yaml"))
CPU = ["--trainer.accelerator=cpu"]
TINY = Path(__file__).with_name("tiny.yaml")


def write_captioned_shapes(directory, count=60):
    directory.mkdir(parents=True, exist_ok=True)
    rows = []
    combinations = random.Random(0).sample(list(itertools.product(COLORS, SHAPES, POSITIONS)), count)
    for index, (color, shape, position) in enumerate(combinations):
        draw_shape(color, shape, position).resize((48, 40)).save(directory / f"{index:03}.png")
        captions = [f"{color} {shape} {position}", f"a {shape} in {color}", f"at the {position} is a {color} thing"]
        rows += [(f"{index:03}.png", caption) for caption in captions[: 1 + index % 3]]
    write_table(directory / "captions.csv", [("image", "caption"), *rows])
    return directory


def make_noise_image(seed, size=48):
    """Return a smooth random image, which is neither a copy nor a mirror image of any other seed's."""
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((size, size), Image.Resampling.BICUBIC)


def write_noise_images(directory, captions, size=48, first_seed=0):
    """Write one image per caption and captions.csv into `directory`, and return the image paths."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    paths = [Path(directory, f"{index:03}.png") for index in range(len(captions))]
    for seed, path in enumerate(paths, first_seed):
        make_noise_image(seed, size).save(path)
    rows = [(path.name, caption) for path, caption in zip(paths, captions, strict=True)]
    write_table(Path(directory, "captions.csv"), [("image", "caption"), *rows])
    return paths


def write_class_directories(root, directories, count=24):
    """Distribute `count` images over `directories`, which are relative to `root`."""
    for index in range(count):
        (directory := Path(root, directories[index % len(directories)])).mkdir(parents=True, exist_ok=True)
        make_noise_image(index).save(directory / f"{index:03}.png")
    return Path(root)


def write_table(path, rows, **dialect):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def load_splits(source, **settings):
    return ClipData(str(source), **settings).splits


def list_splits(splits):
    return [splits.train, splits.val, splits.test]


def get_contents(splits):
    """Return the hashes and captions of each split, without file names."""
    return {
        split.name: sorted(zip(split.hashes, (record.captions for record in split.records), strict=True))
        for split in list_splits(splits)
    }


def find_checkpoint(root, name="last"):
    return sorted(Path(root).absolute().glob(f"lightning_logs/*/version_*/checkpoints/{name}.ckpt"))[-1]


def assert_same_checkpoint(one, other):
    one, other = Checkpoint.read(one).contents, Checkpoint.read(other).contents
    assert one["global_step"] == other["global_step"]
    torch.testing.assert_close(one["state_dict"], other["state_dict"], rtol=0, atol=0)


def read_events(checkpoint):
    return EventAccumulator(str(checkpoint.parent.parent), size_guidance={"scalars": 0}).Reload()


def read_curve(checkpoint, tag):
    return [(event.step, event.value) for event in read_events(checkpoint).Scalars(tag)]


def get_recipe_args(recipe, image_directory, encoders):
    """Return the arguments that run a built-in recipe on local data and tiny backbones."""
    args = ["--config", recipe] + ([] if recipe.startswith("shapes") else [f"--data.source={image_directory}"])
    if "pretrained" in recipe:
        args += [f"--model.{modality}.pretrained={encoders[modality]}" for modality in ("image", "text")]
    if recipe.startswith("finetune"):
        args += [f"--model.pretrained={encoders['siglip']}"]
    return args


def assert_same_run(root, other):
    for name in ("last", "best"):
        assert_same_checkpoint(find_checkpoint(root, name), find_checkpoint(other, name))
    for tag in ("train/loss", "val/rsum"):
        assert read_curve(find_checkpoint(root), tag) == read_curve(find_checkpoint(other), tag)


def score_largest_projection(projection, *_):
    """Replace `evaluate_projection`, so that a run keeps the projection with stem statistics."""
    return len(projection.image_mean) if projection else 0
