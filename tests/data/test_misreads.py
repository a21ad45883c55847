"""Inputs that a naive reader would misread without an error."""

import csv
import io
import json
import tarfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from helpers import get_contents, load_splits, write_class_directories, write_table

from clipmini.data.readers.options import ReadOptions
from clipmini.data.readers.source import read_source
from clipmini.data.readers.tables import read_captions
from clipmini.errors import ClipminiError


def read_labels(directories, **options):
    source = read_source(
        str(write_class_directories("root", directories)), ReadOptions(caption_template="{}", **options)
    )
    return sorted({caption for row in source.rows for caption in row.captions})


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (
            ["library/indoor", "market/indoor", "market/outdoor", "motel"],
            ["library indoor", "market indoor", "motel", "outdoor"],
        ),
        (["train/cat", "train/dog", "test/cat", "test/dog"], ["cat", "dog"]),
        (["Photos from 2020", "Fotos von 2021", "Rome 2020", "Beach"], ["Beach", "Rome 2020"]),
        (["2020/Beach", "2021/Beach", "2021/2021-05-01", "Rome"], ["Beach", "Rome"]),
        (["1990", "2020"], ["1990", "2020"]),
        (["1990", "3105", "other"], ["1990", "3105", "other"]),
    ],
)
def test_labels_from_directories(directories, expected):
    assert read_labels(directories) == expected


def test_label_depth_merges_nested_directories():
    assert read_labels(["phone/cat", "camera/cat", "camera/dog"], label_depth=1) == ["cat", "dog"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,caption,subset\na.png,x,\nb.png,y,train\nc.png,z,val", "line 2: the split is blank"),
        ("image,caption,notes\na.png,a dog, running,\nb.png,a cat,\nc.png,a hen,", "line 2: it has more cells"),
        ("image,caption,notes\na.png,a dog, running\nb.png,a cat\nc.png,a hen", "line 2: it has more cells"),
        ("image,caption,\na.png,a dog, running\nb.png,a cat,", "line 2: it has more cells"),
        ("image,caption\na.png,#N/A\nb.png,x\nc.png,y", "line 2: .*spreadsheet error #N/A"),
        ("image,caption\na.png,#REF!\nb.png,x\nc.png,y", "line 2: .*spreadsheet error #REF!"),
        ('image,caption\na.png,"{""box"": 1}"\nb.png,x\nc.png,y', "line 2: its caption is JSON"),
    ],
)
def test_malformed_cell_is_reported_with_its_line(text, message):
    Path("t.csv").write_text(text)
    with pytest.raises(ClipminiError, match=message):
        load_splits("t.csv")


@pytest.mark.parametrize("cell", ['{"choices": ["red", "small"]}', "[{'text': 'red'}, {'text': 'small'}]"])
def test_serialized_object_in_a_cell_gives_its_captions(cell):
    write_table("t.csv", [("image", "caption"), ("a.png", cell), ("b.png", "#sunset {at} sea")])
    assert [row.captions for row in read_source("t.csv", ReadOptions()).rows] == [
        ["red", "small"],
        ["#sunset {at} sea"],
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"a.png": "x", "a.png": "y"}', "occurs twice"), ("[" * 500_000, "nested")],
    ids=["duplicate", "nested"],
)
def test_malformed_json_is_refused(text, message):
    Path("t.json").write_text(text)
    with pytest.raises(ClipminiError, match=message):
        load_splits("t.json")


@pytest.mark.parametrize("text", ["data:\n  source: a\ndata:\n  batch_size: 4", "data.source: a\ndata:\n  source: b"])
def test_duplicate_yaml_key_is_refused(run_failing, text):
    Path("duplicate.yaml").write_text(text)
    assert "twice, on lines 1 and 3" in run_failing("fit", "--config=duplicate.yaml")


def write_workbook(path, rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save(path)
    return path


def test_xlsx_table_matches_csv(image_directory):
    rows = list(csv.reader((image_directory / "captions.csv").read_text().splitlines()))
    write_workbook("t.xlsx", [["My photos"], [], *rows])
    assert get_contents(load_splits("t.xlsx", image_folder=str(image_directory))) == get_contents(
        load_splits(image_directory)
    )
    Path("t.xlsx").write_text("not a workbook")
    with pytest.raises(ClipminiError, match=r"t\.xlsx is not a readable"):
        load_splits("t.xlsx")


CAPTION_FILES = {
    "t.csv": 'image,caption\na.png,"red, circle"\nb.png,blue',
    "no_images.csv": "id2;caption\n1;red, circle\n2;blue",
    "captions.txt": "a.png#0\tred, circle\nb.png#0\tblue",
    "lines.txt": "red, circle\nblue",
    "t.jsonl": '{"image": "a.png", "text": "red, circle"}\n{"image": "b.png", "text": "blue"}',
}


@pytest.mark.parametrize("name", CAPTION_FILES)
def test_captions_option_reads_the_caption_column(run_cli, shapes_model, name):
    Path(name).write_text(CAPTION_FILES[name])
    run_cli("embed", "--ckpt_path", shapes_model, "--captions", name, "--output=out.npz")
    assert np.load("out.npz")["captions"].tolist() == ["red, circle", "blue"]


@pytest.mark.parametrize("damage", ["truncated at a header", "truncated inside a header", "corrupted header"])
def test_damaged_shard_is_refused(image_directory, damage):
    with tarfile.open("shard.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
        for index in range(20):
            if index == 10:
                offset = archive.offset
            archive.add(image_directory / f"{index:03}.png", f"{index}.png")
            (info := tarfile.TarInfo(f"{index}.txt")).size = len(caption := f"image {index}".encode())
            archive.addfile(info, io.BytesIO(caption))
    content = Path("shard.tar").read_bytes()
    tails = {"truncated at a header": b"", "truncated inside a header": content[offset : offset + 100]}
    Path("shard.tar").write_bytes(content[:offset] + tails.get(damage, b"X" + content[offset + 1 :]))
    with pytest.raises(ClipminiError, match=r"shard\.tar: it is damaged"):
        load_splits("shard.tar")


def test_skipped_images_are_counted_by_reason(run_cli, tiny, shapes_model):
    write_class_directories("root", ["cat", "dog"])
    for name in ("a.CR2", "b.cr2", "c.jxl", "clip.mov"):
        Path("root/cat", name).write_bytes(b"raw")
    data = ["--data.source=root", "--data.caption_template=a {}"]
    assert len(json.loads(run_cli("inspect", "--json", *data).out)["left_out"]) == 3
    for output in (
        run_cli(*tiny, *data, "--trainer.max_steps=1"),
        run_cli("search", "--ckpt_path", shapes_model, "--images=root", "--text=red"),
    ):
        [line] = [line for line in output.err.splitlines() if "not supported" in line]
        assert "a.CR2 and 1 more (the camera RAW format .cr2" in line
        assert "c.jxl (the image format .jxl" in line


@pytest.mark.parametrize(("name", "header"), [("texts.txt", ""), ("texts.csv", "caption\n")])
def test_caption_file_is_normalized_as_in_training(name, header):
    Path(name).write_text(f"{header}a\xa0guide  dog\nthe cafe\u0301\n", encoding="utf-8")
    assert read_captions(Path(name)) == ["a guide dog", "the caf\xe9"]
