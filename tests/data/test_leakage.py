"""No command scores an image that the model has trained on."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import load_splits, make_noise_image, write_class_directories, write_noise_images, write_table
from PIL import Image, ImageOps, PngImagePlugin

CAPTIONS = [f"a {color} {noun}" for color in ("red", "blue", "green") for noun in ("cat", "dog")] * 4


def save_with_metadata(image, stem):
    (metadata := PngImagePlugin.PngInfo()).add_text("Rating", "5")
    image.save(f"{stem}.png", pnginfo=metadata)


COPIES = {
    "edited metadata": save_with_metadata,
    "mirrored": lambda image, stem: ImageOps.mirror(image).save(f"{stem}.jpg", quality=95),
    "resized": lambda image, stem: image.resize((120, 90)).save(f"{stem}.jpg"),
}


@pytest.mark.parametrize("copy_type", COPIES)
def test_copies_of_training_images_are_excluded_by_every_command(run_cli, tiny, copy_type):
    paths = write_noise_images("originals", CAPTIONS)
    run_cli(*tiny, "--data.source=originals", "--trainer.max_steps=1")
    run_cli("export", "--ckpt_path=last", "--output=exported")
    expected = {path.stem for path in paths} - {r.image.name[:3] for r in load_splits("originals").train.records}
    for path, caption in zip(paths, CAPTIONS, strict=True):
        Path("copies", caption).mkdir(parents=True, exist_ok=True)
        COPIES[copy_type](Image.open(path), f"copies/{caption}/{path.stem}")
        Path(f"copies/{caption}/{path.stem}.txt").write_text(caption)
    for checkpoint in ("--ckpt_path=last", "--ckpt_path=exported"):
        run_cli("predict", checkpoint, "--data.source=copies")
        assert {Path(name).stem for name in np.load("embeddings.npz")["image_ids"]} == expected
        output = run_cli("classify", checkpoint, "--images=copies", "--json")
        assert json.loads(output.out)["scored_images"] == len(expected)
        assert f"excludes {len(paths) - len(expected)} images" in output.err
    run_cli("report", "--ckpt_path=last", "--data.source=copies", "--output=report")
    assert json.loads(Path("report/metrics.json").read_text())["runs"][0]["images"] == len(expected)


@pytest.mark.parametrize("copy_type", COPIES)
def test_copies_in_a_predefined_split_are_excluded_and_the_run_resumes(run_cli, run_interrupted, tiny, copy_type):
    paths = write_noise_images(".", CAPTIONS)
    COPIES[copy_type](Image.open(paths[0]), "copy")
    rows = [(path, CAPTIONS[n], "train" if n < 18 else "val") for n, path in enumerate(paths)]
    write_table("t.csv", [("image", "caption", "split"), *rows, (next(Path().glob("copy.*")), CAPTIONS[0], "val")])
    assert len(load_splits("t.csv").val) == 6
    run_interrupted(1, *tiny, "--data.source=t.csv", "--trainer.max_steps=2")
    run_cli("fit", "--ckpt_path=last")
    assert "Excluded 1 held-out images" in run_cli("validate", "--ckpt_path=last").out


def test_mirrored_copies_share_a_generated_split():
    for index in range(40):
        for name, image in {"a": make_noise_image(index), "b": ImageOps.mirror(make_noise_image(index))}.items():
            image.save(f"{index:03}{name}.png")
            Path(f"{index:03}{name}.txt").write_text(f"image {index}")
    for split in load_splits(".").list_distinct():
        assert len({record.image.name[:3] for record in split.records}) == len(split) / 2


def test_split_with_a_single_caption_is_not_scored(run_cli, run_failing, tiny):
    write_class_directories("classes", ["train/cat", "train/dog", "train/hen", "test/unknown"])
    run_cli(*tiny, "--data.source=classes", "--data.caption_template=a {}", "--trainer.max_steps=1")
    assert "same captions" in run_failing("test", "--ckpt_path=last")
    assert "same captions" in run_failing("report", "--ckpt_path=last", "--split=test", "--output=report")
    Path("classes/test").rename("classes/val")
    output = run_cli(*tiny, "--data.source=classes", "--data.caption_template=a {}", "--trainer.max_steps=1")
    assert "Validation is off" in output.err
    assert "Recall sum" not in output.out


def test_generated_splits_have_two_classes():
    splits = load_splits(write_class_directories("classes", ["cat"] * 3 + ["dog"]), caption_template="a {}")
    assert set(splits.val.captions) == set(splits.test.captions) == {"a cat", "a dog"}
