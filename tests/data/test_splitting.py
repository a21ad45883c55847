"""Generated splits have no train/test leakage, and are stable as a dataset grows."""

import io
import itertools
import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import load_splits, write_table
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageEnhance

from clipmini.data import deduplication
from clipmini.data.datamodule import ClipData
from clipmini.data.readers.shapes import COLORS, POSITIONS, SHAPES, draw_shape
from clipmini.data.records import Record
from clipmini.data.splitting import assign_splits


def assign_split_names(hashes, known=None):
    records = [Record(None, ["a"], None, "", content) for content in hashes]
    return dict(zip(hashes, assign_splits(records, list(map(hash, hashes)), known or {})[0], strict=True))


@settings(derandomize=True, database=None)
@given(st.lists(st.integers(0, 99).map(str), min_size=6, unique=True), st.randoms())
def test_small_dataset_gets_all_splits_in_any_order(distinct, random):
    hashes = distinct + random.choices(distinct, k=10)
    first = assign_split_names(hashes)
    random.shuffle(hashes)
    assert first == assign_split_names(hashes)
    assert min(Counter(first.values())[name] for name in ("train", "val", "test")) >= 2


def test_adding_images_keeps_existing_assignments():
    hashes = [f"{n}" for n in range(3000)]
    everything = assign_split_names(hashes)
    assert 250 < Counter(everything.values())["val"] < 350
    for count in (60, 200, 1000):
        assert assign_split_names(hashes[:count]).items() <= everything.items()


def test_trained_images_stay_in_training_split():
    hashes = [f"{n}" for n in range(100)]
    held_out = [content for content, name in assign_split_names(hashes).items() if name != "train"]
    again = assign_split_names(hashes, dict.fromkeys(held_out, "train"))
    assert {again[content] for content in held_out} == {"train"}
    assert set(again.values()) == {"train", "val", "test"}


def make_scene(seed):
    """Return a smooth image with texture everywhere, like a photograph."""
    coarse = np.random.default_rng(seed).integers(0, 256, (9, 12, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((240, 180), Image.Resampling.BICUBIC)


def recompress_image(image):
    file = io.BytesIO()
    image.save(file, "JPEG", quality=30)
    return Image.open(file)


NEAR_DUPLICATES = {
    "resized": lambda image: image.resize((120, 90)),
    "re-encoded": recompress_image,
    "the next frame of a burst": lambda image: ImageEnhance.Brightness(image.crop((5, 3, 238, 178))).enhance(1.05),
}


def write_captioned(images):
    for number, image in enumerate(images):
        image.save(f"{number:03}.png")
        Path(f"{number:03}.txt").write_text(f"photo {number}")
    return "."


@pytest.mark.parametrize("search", ["every pair", "a forest"])
@pytest.mark.parametrize("change", NEAR_DUPLICATES)
def test_near_duplicates_share_a_split(change, search, monkeypatch):
    if search == "a forest":
        monkeypatch.setattr(deduplication, "MAX_EXHAUSTIVE_PAIRS", 0)
        monkeypatch.setattr(deduplication, "LEAF_SIZE", 20)
    originals = list(map(make_scene, range(40)))
    data = ClipData(write_captioned([*originals, *map(NEAR_DUPLICATES[change], originals)]))
    assert data.dataset.group_ids[:40] == data.dataset.group_ids[40:]
    assert len(set(data.dataset.group_ids)) == 40
    split_names = {
        int(record.image.name[:3]): split.name for split in data.splits.list_distinct() for record in split.records
    }
    assert all(split_names[number] == split_names[number + 40] for number in range(40))


def draw_product(color, width, height):
    image = Image.new("RGB", (200, 200), "white")
    ImageDraw.Draw(image).rounded_rectangle((100 - width, 100 - height, 100 + width, 100 + height), 10, color)
    return image


def test_similar_images_are_not_grouped():
    shapes = [draw_shape(*kind) for kind in itertools.product(COLORS, SHAPES, POSITIONS) if "right" not in kind[2]]
    products = [draw_product(*kind) for kind in itertools.product(["navy", "red", "gray"], [20, 40], [25, 45, 70])]
    assert len(set(ClipData(write_captioned(shapes + products)).dataset.group_ids)) == len(shapes + products)


def test_cross_split_duplicates_are_reported(run_cli):
    write_captioned([*map(make_scene, range(10)), recompress_image(make_scene(0))])
    rows = [(f"{n:03}.png", f"photo {n}", "train" if n < 7 else "val") for n in range(11)]
    write_table("t.csv", [("image", "caption", "split"), *rows])
    assert "1 images have near-duplicates on both sides" in " ".join(load_splits("t.csv").notes)
    [pair] = json.loads(run_cli("inspect", "--data.source=t.csv", "--json").out)["duplicates_across_splits"]
    assert [Path(name).name for name in pair] == ["000.png", "010.png"]


@pytest.mark.parametrize("album", ["Test", "test tubes", "Train"])
def test_album_name_is_not_a_split(album, image_directory):
    for number, image in enumerate(sorted(image_directory.glob("*.png"))):
        (directory := Path("albums", [album, "Beach", "Rome"][number % 3])).mkdir(parents=True, exist_ok=True)
        shutil.copy(image, directory)
    assert set(load_splits("albums", caption_template="{}").train.captions) == {album, "Beach", "Rome"}


def test_split_directories_apply_to_table_paths(image_directory):
    rows = []
    for number, image in enumerate(sorted(image_directory.glob("*.png"))):
        (directory := Path("train" if number < 40 else "val" if number < 52 else "test")).mkdir(exist_ok=True)
        rows.append((shutil.copy(image, directory), f"photo {number}"))
    write_table("t.csv", [("image", "caption"), *rows])
    assert list(map(len, load_splits("t.csv").list_distinct())) == [40, 12, 8]
