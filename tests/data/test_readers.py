import hashlib
import json
import shutil
import tarfile
import unicodedata
from collections import defaultdict
from pathlib import Path

import datasets
import numpy as np
import pytest
from helpers import get_contents, list_splits, load_splits, write_table
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from clipmini.data.readers import flickr8k
from clipmini.data.readers.options import ReadOptions
from clipmini.data.readers.source import read_source
from clipmini.data.records import Record
from clipmini.errors import ClipminiError


@pytest.fixture
def captions(image_directory):
    """Copy the images to images/, and return their captions by file name."""
    shutil.copytree(image_directory, "images", ignore=shutil.ignore_patterns("*.csv"))
    actual = defaultdict(list)
    for line in (image_directory / "captions.csv").read_text().splitlines()[1:]:
        name, caption = line.split(",")
        actual[name].append(caption)
    return dict(actual)


def list_pairs(captions, prefix="images/"):
    return [(prefix + name, caption) for name, texts in captions.items() for caption in texts]


def write_file(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding="utf-8")
    return name


def build_dataset(captions):
    columns = {f"caption_{slot}": [[*texts, None, None][slot] for texts in captions.values()] for slot in range(3)}
    images = [{"bytes": Path("images", name).read_bytes(), "path": name} for name in captions]
    dataset = datasets.Dataset.from_dict({"image": images, "file_name": list(captions), **columns})
    return dataset.cast_column("image", datasets.Image())


def write_sidecars(captions):
    for name, texts in captions.items():
        write_file(Path("images", name).with_suffix(".txt"), "\ufeff" + "\r\n".join(texts))
    for junk in (".DS_Store", "._000.png", "001.AAE", "clip.MOV"):
        write_file(f"images/{junk}", "junk")
    Path("images/002.png").rename("images/002.PNG")
    return "images"


def write_coco(captions):
    images = [{"id": index, "file_name": name} for index, name in enumerate(captions)]
    notes = [{"image_id": index, "caption": text} for index, texts in enumerate(captions.values()) for text in texts]
    Path("images").rename("train2017")
    return write_file("annotations/captions_train2017.json", json.dumps({"images": images, "annotations": notes}))


def write_karpathy(captions):
    images = [{"filename": n, "split": "restval", "sentences": [{"raw": t} for t in ts]} for n, ts in captions.items()]
    return write_file("dataset.json", json.dumps({"images": images}))


def write_img2dataset(captions):
    for number, (name, texts) in enumerate(captions.items()):
        stem = f"set/{number // 30:05}/{number:09}"
        write_file(f"{stem}.txt", "\n".join(texts))
        write_file(f"{stem}.json", json.dumps({"url": "https://example.org", "caption": texts[0]}))
        shutil.copy(f"images/{name}", f"{stem}.png")
    write_file("set/00000_stats.json", "{}")
    return "set"


def write_shards(captions):
    Path("shards").mkdir()
    for directory in sorted(Path(write_img2dataset(captions)).glob("*/")):
        with tarfile.open(f"shards/{directory.name}.tar", "w") as shard:
            shard.add(directory, ".")
    return "shards"


def write_takeout(captions):
    for name, texts in captions.items():
        details = {"title": name, "description": texts, "photoTakenTime": {"timestamp": "0"}}
        write_file(f"images/{name}.supplemental-metadata.json", json.dumps(details))
    write_file("images/metadata.json", '{"title": "An album"}')
    return "images"


def write_conversations(captions):
    def build_row(name, text):
        return {"id": 1, "image": name, "conversations": [{"from": "human", "value": "<image>"}, build_reply(text)]}

    def build_reply(text):
        return {"from": "gpt", "value": text}

    return write_file("chat.json", json.dumps([build_row(*pair) for pair in list_pairs(captions)]))


def write_row_per_caption(captions):
    names, texts = zip(*list_pairs(captions), strict=True)
    images = [{"bytes": Path(name).read_bytes(), "path": None} for name in names]
    datasets.Dataset.from_dict({"image": images, "text": texts}).to_parquet("t.parquet")
    return "t.parquet"


def write_caption_sidecars(captions):
    for name, texts in captions.items():
        write_file(Path("images", name).with_suffix(".caption"), "\n".join(texts))
    return "images"


LAYOUTS = {
    "no header": lambda c: write_table("t.csv", list_pairs(c)),
    "no header, caption first": lambda c: write_table("t.tsv", [pair[::-1] for pair in list_pairs(c)], delimiter="\t"),
    "keyed by file name": lambda c: write_file("t.json", json.dumps(c)),
    "ids": lambda c: write_table("t.csv", [("image_id", "caption"), *((n[:3], t) for n, t in list_pairs(c, ""))]),
    "another machine's paths": lambda c: write_table(
        "t.csv", [("image", "caption"), *list_pairs(c, "C:\\me\\images\\")]
    ),
    "numpy lists": lambda c: write_table("t.csv", [("image", "captions"), *((n, np.array(t)) for n, t in c.items())]),
    "coco's root": lambda c: write_coco(c) and ".",
    ".caption files": write_caption_sidecars,
    "img2dataset": write_img2dataset,
    "webdataset": write_shards,
    "takeout": write_takeout,
    "conversations": write_conversations,
    "a row for each caption": write_row_per_caption,
    "open_clip": lambda c: write_table(
        "t.csv", [("filepath", "title"), *list_pairs(c, f"{Path.cwd()}/images/")], delimiter="\t"
    ),
    "spreadsheet": lambda c: write_table(
        "t.csv",
        [("\ufeffMy photos, 2026",), (), (" Image ", "CAPTION", ""), ("", ""), *list_pairs(c, "images\\")],
        delimiter=";",
    ),
    "numbered": lambda c: write_table(
        "t.tsv",
        [("file_name", "caption_0", "caption_1", "caption_2"), *((n, *t) for n, t in c.items())],
        delimiter="\t",
    ),
    "pandas lists": lambda c: write_table("t.csv", [("image", "captions"), *c.items()]),
    "json lines": lambda c: write_file(
        "t.jsonl", "\n\n".join(json.dumps({"image": n, "text": t}) for n, t in c.items())
    ),
    "json rows": lambda c: write_file("t.json", json.dumps([{"image": n, "text": t} for n, t in list_pairs(c)])),
    "kaggle": lambda c: write_table("captions.txt", [("image", "caption"), *list_pairs(c, "")]) and ".",
    "image folder": lambda c: (
        write_table("images/metadata.csv", [("file_name", "text"), *list_pairs(c, "")]) and "images"
    ),
    "parquet paths": lambda c: (
        datasets.Dataset.from_dict({"image": list(c), "text": list(c.values())}).to_parquet("t.parquet") and "t.parquet"
    ),
    "parquet images": lambda c: build_dataset(c).to_parquet("t.parquet") and "t.parquet",
    "saved data set": lambda c: build_dataset(c).save_to_disk("saved") or "saved",
    "sidecars": write_sidecars,
    "coco": write_coco,
    "karpathy": write_karpathy,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_layouts_give_same_samples_and_splits(layout, captions, image_directory):
    assert get_contents(load_splits(LAYOUTS[layout](captions))) == get_contents(load_splits(image_directory))


def get_official_splits(captions):
    """Shapes on the left or right mirror each other, so they come first, which keeps them out of evaluation."""
    names = sorted(captions, key=lambda name: not captions[name][0].endswith(("left", "right")))
    return {"train": sorted(names[:40]), "dev": sorted(names[40:50]), "test": sorted(names[50:58])}


def assert_official(splits, captions):
    for split, names in zip(list_splits(splits), get_official_splits(captions).values(), strict=True):
        assert [record.captions for record in split.records] == [captions[name] for name in names]


def test_flickr8k_archive_layout(captions):
    Path("images").rename("Flicker8k_Dataset")
    write_file("__MACOSX/Flicker8k_Dataset/._000.png", "junk")
    lines = [f"{name}#{n}\t{text}" for name, texts in captions.items() for n, text in enumerate(texts)]
    write_file("Flickr8k_text/Flickr8k.token.txt", "\n".join([*lines, "2258277193_586949ec62.jpg.1#0\tno photo"]))
    assert "seeded split" in load_splits(".").notes[0]
    for split, names in get_official_splits(captions).items():
        write_file(f"Flickr8k_text/Flickr_8k.{split}Images.txt", "\n".join(names))
    assert_official(load_splits("."), captions)
    assert load_splits(".").test.uses_flickr8k_protocol


@pytest.mark.parametrize("repository", ["jxie/flickr8k", "intro/flickr8k"])
def test_flickr8k_hub_clone_layouts(repository, captions):
    for split, names in get_official_splits(captions).items():
        if repository.startswith("jxie"):
            name = split.replace("dev", "validation")
            build_dataset({n: captions[n] for n in names}).to_parquet(f"copy/data/{name}-00000-of-00001.parquet")
        else:
            Path("copy", split).mkdir(parents=True)
            rows = [
                (Path(shutil.copy(f"images/{n}", f"copy/{split}")).name, *[*captions[n], "", ""][:3]) for n in names
            ]
            write_table(f"copy/{split}/metadata.csv", [("file_name", "caption_0", "caption_1", "caption_2"), *rows])
    assert_official(load_splits("copy"), captions)


def test_embedded_dataset_skips_unknown_split_and_drops_leaked_images(captions):
    names = get_official_splits(captions)
    parts = {"train": [*names["train"], names["test"][0]], "test": names["test"], "extra": names["dev"]}
    packed = {split: build_dataset({name: captions[name] for name in some}) for split, some in parts.items()}
    datasets.DatasetDict(packed).save_to_disk("saved")
    splits = load_splits("saved")
    assert (len(splits.train) + len(splits.val), len(splits.test)) == (40, 8)
    assert "1 images were also in a held-out split" in splits.notes[0]


def test_unbalanced_quote_does_not_merge_rows():
    rows = read_source(write_file("t.tsv", 'image\ttext\na.png\t"Hi, he said\nb.png\ta 5" nail\n'), ReadOptions()).rows
    assert [row.captions for row in rows] == [['"Hi, he said'], ['a 5" nail']]


def test_invalid_json_rows_are_listed_and_skippable(captions):
    good = [json.dumps({"image": name, "text": text}) for name, text in list_pairs(captions)]
    bad = ['{"image": "images/000.png", "text": NaN}', "{broken", "[1]", '{"text": "no image"}']
    write_file("t.jsonl", "\n".join([*good, *bad]))
    with pytest.raises(ClipminiError, match="4 bad entries"):
        load_splits("t.jsonl")
    kept = [caption for split in load_splits("t.jsonl", skip_bad=True).list_distinct() for caption in split.captions]
    assert sorted(kept) == sorted(text for _, text in list_pairs(captions))


def test_class_directories_and_label_columns(captions):
    for name, texts in captions.items():
        directory = Path("classes", "test" if name < "010" else "train", "big_" + texts[0].split()[1])
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(f"images/{name}", directory)
    expected = {"a big circle", "a big square", "a big triangle"}
    splits = load_splits("classes", caption_template="a {}")
    assert set(splits.train.captions) == expected
    assert len(splits.test) == 10
    datasets.load_dataset("imagefolder", data_dir="classes").save_to_disk("saved")
    assert get_contents(load_splits("saved", caption_template="a {}")) == get_contents(splits)
    assert set(load_splits("classes").train.captions) == {f"a photo of {caption[2:]}" for caption in expected}


def test_file_names_match_across_unicode_normalization(captions):
    Path("images/000.png").rename(unicodedata.normalize("NFD", "café.png"))
    [row] = read_source(write_file("t.csv", "image,caption\ncafé.png,x"), ReadOptions()).rows
    assert row.image.read_bytes().startswith(b"\x89PNG")


CELLS = st.sampled_from(["NA", "null", "007", "1e3", 'a "b"', "a,b;c\td", "two\nlines"]) | st.text(
    "ab é犬,;|\"'", min_size=1
)


@settings(derandomize=True, database=None, suppress_health_check=[HealthCheck.function_scoped_fixture], deadline=None)
@given(st.lists(CELLS.filter(str.strip), min_size=1), st.sampled_from(",;\t|"), st.sampled_from(["\n", "\r\n", "\r"]))
def test_captions_round_trip_through_any_dialect(texts, separator, ending):
    rows = [("image", "caption"), *(("a.png", text) for text in texts)]
    write_table("t.csv", rows, delimiter=separator, lineterminator=ending, quoting=int(ending == "\r"))
    assert [row.captions for row in read_source("t.csv", ReadOptions()).rows] == [[text.strip()] for text in texts]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("image,caption\na.png,café".encode("cp1252"), "not UTF-8"),
        ("image,caption\na.png,x".encode("utf-16"), "not UTF-8"),
        (b"image,title,description\na.png,x,y", "'image', 'title', 'description'.*caption_column"),
        (b"image,caption,caption\na.png,x,y", "caption_column"),
        (b"foto;bildtext\na.png;x", "'foto', 'bildtext'.*image_column"),
        (b"image,caption\na.png,a dog, running", "line 2: it has more cells"),
        (b'image,caption\na.png,"a dog\nb.png,a cat\n', "line 2: it has a quote"),
        (b"image,caption\na.png,photo\nb.png,photo", "the same for every image.*caption_column"),
        (b"image,caption\na.png,0 0.5 0.5 0.2 0.1", "box coordinates.*caption_column"),
        (b'image,caption\na.png,"{""dog"": 1}"', "JSON.*caption_column"),
        (b"a.png,a dog,the park\nb.png,a cat,the house", "column 2 or 3.*caption_column"),
        (b"image,caption\na.png," + b"x" * 200_000, "limit"),
        (b"image,caption\n", "no rows"),
    ],
    ids=range(13),
)
def test_invalid_table_error_names_the_cause(content, cause):
    Path("t.csv").write_bytes(content)
    with pytest.raises(ClipminiError, match=cause):
        load_splits("t.csv")


def test_columns_can_be_named(captions, image_directory):
    write_table("t.csv", [("Foto", "Bildtext"), *list_pairs(captions)])
    assert get_contents(load_splits("t.csv", image_column="foto", caption_column="bildtext")) == get_contents(
        load_splits(image_directory)
    )


def test_class_named_train_is_not_a_split(captions):
    for index, name in enumerate(captions):
        (directory := Path("vehicles", ("train", "car")[index % 2])).mkdir(parents=True, exist_ok=True)
        shutil.copy(f"images/{name}", directory)
    assert set(load_splits("vehicles", caption_template="a {}").train.captions) == {"a train", "a car"}


def test_one_table_per_split(captions):
    for split, names in get_official_splits(captions).items():
        write_table(f"{split}.csv", [("image", "caption"), *list_pairs({name: captions[name] for name in names})])
    assert [len(split) for split in list_splits(load_splits("."))] == [40, 10, 8]


def test_empty_caption_is_reported(captions):
    captions["005.png"].append(" ")
    with pytest.raises(ClipminiError, match=r"image 6: 005\.png has an empty caption"):
        load_splits(write_coco(captions))


def test_flickr8k_protocol_depends_on_content_not_name(image_directory, monkeypatch):
    assert not load_splits(shutil.copytree(image_directory, "my_flickr8k")).val.uses_flickr8k_protocol
    words = [f"a caption that is long enough to be told from others, on {'x' * n}" for n in range(5)]
    records = [Record(None, words, None, "") for _ in range(1000)]
    assert not flickr8k.is_flickr8k(records)
    hashes = {hashlib.sha256("".join(filter(str.isalpha, text)).encode()).hexdigest()[:10] for text in words}
    monkeypatch.setattr(flickr8k, "CAPTION_HASHES", hashes)
    assert flickr8k.is_flickr8k(records)
    assert not flickr8k.is_flickr8k(records * 30)  # Flickr30k has Flickr8k's photos among its own
