"""Labeled data: detection without options, the exports of labeling tools, and stratification."""

import json
from collections import Counter
from itertools import cycle
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from helpers import load_splits, make_noise_image, write_class_directories, write_table

from clipmini.data.batches import Step
from clipmini.data.datamodule import ClipData
from clipmini.data.loading import load_dataset
from clipmini.data.readers.options import ReadOptions
from clipmini.errors import ClipminiError
from clipmini.model.losses import build_positive_mask

CLASSES = ["cat", "guide_dog", "hen"]
LABELS = {f"{index:02}.png": [CLASSES[index % 3], *(["hen"] if index == 0 else [])] for index in range(24)}


def write_json(name, content):
    Path(name).write_text(json.dumps(content))
    return name


def write_one_hot(name, zero="0", one="1", separator=","):
    rows = [[image, *(one if label in labels else zero for label in CLASSES)] for image, labels in LABELS.items()]
    Path(name).write_text("\n".join(separator.join(row) for row in [["filename", *CLASSES], *rows]))
    return name


def write_label_studio(get_url):
    def build_annotation(labels, was_cancelled):
        return {"was_cancelled": was_cancelled, "result": [{"type": "choices", "value": {"choices": labels}}]}

    tasks = [
        {
            "id": 1,
            "data": {"image": get_url(name)},
            "annotations": [build_annotation(labels, False), build_annotation(["x"], True)],
        }
        for name, labels in LABELS.items()
    ]
    return write_json("tasks.json", tasks)


def write_label_studio_csv():
    cells = {
        name: labels[0] if len(labels) == 1 else json.dumps({"choices": labels}) for name, labels in LABELS.items()
    }
    rows = [(7, cell, 3, f"/data/upload/1/0a1b2c3d-{name}") for name, cell in cells.items()]
    return write_table("t.csv", [("annotation_id", "choice", "id", "image"), *rows])


def write_cvat():
    tags = {
        name: "".join(f'<tag label="{label}" source="manual"/>' for label in labels) for name, labels in LABELS.items()
    }
    images = "".join(f'<image id="0" name="{name}">{tags[name]}</image>' for name in LABELS)
    Path("annotations.xml").write_text(f"<annotations><version>1.1</version>{images}</annotations>")
    return "."


def write_saved_dataset():
    features = datasets.Features(
        {"image": datasets.Image(), "labels": datasets.List(datasets.ClassLabel(names=CLASSES))}
    )
    images = [{"bytes": Path("images", name).read_bytes(), "path": name} for name in LABELS]
    ids = [list(map(CLASSES.index, labels)) for labels in LABELS.values()]
    datasets.Dataset.from_dict({"image": images, "labels": ids}, features).save_to_disk("saved")
    return "saved"


LAYOUTS = {
    "label column": lambda: write_table(
        "t.csv", [("image", "Label"), *((n, x) for n, xs in LABELS.items() for x in xs)]
    ),
    "label lists": lambda: write_json("t.json", [{"image": name, "labels": labels} for name, labels in LABELS.items()]),
    "roboflow": lambda: write_one_hot("images/_classes.csv", separator=", ") and "images",
    "one-hot floats": lambda: write_one_hot("t.csv", "0.0", "1.0"),
    "one-hot booleans": lambda: write_one_hot("t.csv", "False", "True", ";"),
    "label studio uploads": lambda: write_label_studio(lambda name: f"/data/upload/1/0a1b2c3d-{name}"),
    "label studio local files": lambda: write_label_studio(
        lambda name: f"/data/local-files/?d=my%20data/images/{name}"
    ),
    "label studio csv": write_label_studio_csv,
    "cvat": write_cvat,
    "create ml": lambda: write_json(
        "t.json", [{"image": name, "annotations": [{"label": x} for x in labels]} for name, labels in LABELS.items()]
    ),
    "hugging face": write_saved_dataset,
}


@pytest.fixture
def images():
    Path("images").mkdir()
    for seed, name in enumerate(LABELS):
        make_noise_image(seed).save(f"images/{name}")


@pytest.mark.parametrize("options", [[], ["--data.caption_template=a photo of {}"]], ids=["no option", "template"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_labeled_layouts_give_the_same_records(run_cli, images, layout, options):
    records = json.loads(run_cli("inspect", "--json", f"--data.source={LAYOUTS[layout]()}", *options).out)["records"]
    by_name = {record["image"][-6:]: record for record in records}
    assert {name: record["labels"] for name, record in by_name.items()} == LABELS
    assert (by_name["01.png"]["label"], by_name["01.png"]["captions"]) == ("guide_dog", ["a photo of guide dog"])


def test_caption_column_takes_precedence_over_labels(images):
    write_table("t.csv", [("image", "label", "caption"), *((n, xs[0], f"image {n}") for n, xs in LABELS.items())])
    assert ClipData("t.csv").caption_template is None
    assert ClipData("t.csv", caption_template="a {}").dataset.get_classes().names == ["cat", "guide dog", "hen"]


@pytest.mark.parametrize(
    ("row", "message"), [("01.png,0,2,0", "'guide_dog' is '2'"), ("01.png,0,0,0", "01.png has an empty")]
)
def test_invalid_one_hot_row_is_reported(images, row, message):
    table = Path(write_one_hot("t.csv"))
    table.write_text(table.read_text().replace("01.png,0,1,0", row))
    with pytest.raises(ClipminiError, match=f"line 3: .*{message}"):
        load_splits("t.csv")


@pytest.mark.parametrize(
    ("extra_column", "expected"),
    [("source", "a photo of class 0"), ("caption", "camera"), ("label", "a photo of camera")],
)
def test_binary_columns_are_classes_only_without_caption_or_label_column(images, extra_column, expected):
    header = ["filename", extra_column, *(f"class {index}" for index in range(40))]
    rows = [[name, f"camera {name}", *"0" * index, "1", *"0" * (39 - index)] for index, name in enumerate(LABELS)]
    Path("t.csv").write_text("\n".join(map(",".join, [header, *rows])))
    assert load_dataset("t.csv", ReadOptions(), 16).samples.captions[0].startswith(expected)


@pytest.mark.parametrize("number_format", [".0f", ".2f", ".18e", ".2E"])
def test_one_hot_cells_may_have_any_number_format(images, number_format):
    rows = [f"{name},{index % 2:{number_format}},{1 - index % 2:{number_format}}" for index, name in enumerate(LABELS)]
    Path("t.csv").write_text("\n".join(["image,cat,dog", *rows]))
    assert load_dataset("t.csv", ReadOptions(), 16).samples.captions[:2] == ["a photo of dog", "a photo of cat"]


def test_whitespace_variants_of_label_are_one_class(images):
    labels = cycle(["guide dog", "guide\xa0dog", "cat", "guide  dog"])
    rows = [f"{name},{label}" for name, label in zip(LABELS, labels, strict=False)]
    Path("t.csv").write_text("\n".join(["image,label", *rows]), encoding="utf-8")
    dataset = load_dataset("t.csv", ReadOptions(), 16)
    assert dataset.get_classes().names == ["cat", "guide dog"]
    assert {label for record in dataset.samples.records for label in record.labels} == {"cat", "guide dog"}


def test_directory_without_captions_or_classes_raises(images):
    with pytest.raises(ClipminiError, match="no captions or classes"):
        load_splits(".")


def count_captions(captions):
    return Counter(caption.removeprefix("a photo of ") for caption in captions)


def test_generated_splits_are_stratified():
    directories = ["common"] * 100 + ["medium"] * 30 + ["rare"] * 3 + ["pair"] * 2 + ["single"]
    splits = load_splits(write_class_directories("root", directories, len(directories)))
    assert count_captions(splits.val.captions) == {"common": 10, "medium": 3, "rare": 1}
    assert count_captions(splits.test.captions) == {"common": 10, "medium": 3, "rare": 1, "pair": 1}
    assert count_captions(splits.train.captions) == {"common": 80, "medium": 24, "rare": 1, "pair": 1, "single": 1}


def test_batches_are_stratified_and_cover_the_epoch():
    root = write_class_directories("root", ["a"] * 6 + ["b"] * 3 + ["c"], 100)
    batches = ClipData(str(root), batch_size=10).build_train_batches()
    epochs = [[batches[Step(8 * epoch + step, 99)] for step in range(8)] for epoch in range(2)]
    for epoch in epochs:
        assert all(count_captions(batch.texts) == {"a": 6, "b": 3, "c": 1} for batch in epoch)
        assert len(torch.cat([batch.image_ids for batch in epoch]).unique()) == 80
    assert not torch.equal(epochs[0][0].image_ids, epochs[1][0].image_ids)


def test_every_label_of_an_image_is_a_positive(images):
    rows = [(name, CLASSES[(index + offset) % 3]) for index, name in enumerate(LABELS) for offset in (0, 1)]
    data = ClipData(write_table("t.csv", [("image", "label"), *rows]), batch_size=16, max_captions=1)
    batch = data.build_train_batches()[Step(0, 1)]
    [mask] = build_positive_mask(batch.image_ids, batch.caption_ids, batch.label_ids)
    expected = [np.isin(batch.texts, data.splits.train.records[index].captions) for index in batch.image_ids]
    assert mask.tolist() == np.stack(expected).tolist()
    assert 0.6 < mask.float().mean() < 0.8
