import json
import os
import shutil
from pathlib import Path

import pytest
from helpers import load_splits, write_captioned_shapes
from PIL import Image


def test_inspect_reports_training_data_without_training(run_cli):
    write_captioned_shapes(Path("mine"))
    shutil.copy("mine/000.png", "mine/uncaptioned.png")
    actual = json.loads(run_cli("inspect", "--data.source=mine", "--json").out)
    assert (actual["images"], actual["captions"]) == (60, 120)
    assert actual["splits"] == {split.name: len(split) for split in load_splits("mine").list_distinct()}
    first = next(record for record in actual["records"] if record["image"].endswith("002.png"))
    assert len(first["captions"]) == 3
    output = run_cli("inspect", "--data.source=mine").out
    assert "captions from column 'caption'" in output
    assert "uncaptioned.png: it has no caption" in output
    assert not Path("lightning_logs").exists()


def test_contact_sheet_overwrites_only_a_previous_one(run_cli, run_failing, image_directory):
    for _ in range(2):
        run_cli("inspect", f"--data.source={image_directory}", "--output=sheet.png")
    assert len(Image.open("sheet.png").getcolors(1 << 24)) > 100
    shutil.copy(image_directory / "000.png", "photo.png")
    assert "was not overwritten" in run_failing("inspect", f"--data.source={image_directory}", "--output=photo.png")


def test_fit_logs_source_description(run_cli, tiny):
    assert "as a table (captions.csv)" in run_cli(*tiny, "--trainer.max_steps=1").err


@pytest.mark.parametrize("ignored_directory", ["@eaDir", "Photos.photoslibrary/originals"])
def test_thumbnail_directories_are_skipped(run_cli, gallery, ignored_directory):
    shutil.copytree("gallery/red", f"gallery/{ignored_directory}")
    actual = json.loads(run_cli("inspect", "--data.source=gallery", "--data.caption_template=a {}", "--json").out)
    assert actual["images"] == 9
    assert "another program's" in actual["left_out"][0]


def test_unreadable_directory_is_reported(run_cli, run_failing, gallery, monkeypatch):
    scandir = os.scandir

    def scan_or_fail(path):
        if str(path).endswith("gallery/red"):
            raise PermissionError(1, "Operation not permitted", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scan_or_fail)
    args = ["inspect", "--data.source=gallery", "--data.caption_template=a {}"]
    assert "red: the directory cannot be read" in run_failing(*args)
    assert "red: the directory cannot be read" in run_cli(*args, "--data.skip_bad=true").out
