import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import make_noise_image
from PIL import Image, ImageOps

import clipmini
from clipmini.data.readers.shapes import COLORS, draw_shape


def test_paths_feed_a_pipeline(shapes_model, gallery):
    name = os.fsdecode(b"gallery/red/caf\xc3\xa9 \\ \x1b.png")
    Path("gallery/red/circle.png").rename(name)
    command = ["search", "--ckpt_path", shapes_model, "--images", gallery, "--paths", "--top_k=2", "--text=red circle"]
    output = subprocess.run([sys.executable, "-m", "clipmini", *command], capture_output=True, check=True).stdout
    paths = list(map(os.fsdecode, output.split(b"\n")[:-1]))
    assert (len(paths), paths[0]) == (2, name)
    assert all(Path(path).is_file() for path in paths)


def test_min_score_drops_weak_results(run_cli, shapes_model, gallery):
    search = ["search", "--ckpt_path", shapes_model, "--images", gallery, "--text=red circle center"]
    first, second, *_ = json.loads(run_cli(*search, "--json").out)
    assert "probability" not in first
    threshold = (first["score"] + second["score"]) / 2
    assert run_cli(*search, "--paths", f"--min_score={threshold}").out == f"{first['image']}\n"
    output = run_cli(*search, "--min_score=1")
    assert (output.out, "No match for 'red circle center'" in output.err) == ("", True)
    assert json.loads(run_cli(*search, "--min_score=1", "--json").out) == []


def test_query_image_is_not_its_own_result(run_cli, shapes_model, gallery):
    query = Path("gallery/red/circle.png").absolute()
    paths = run_cli("search", "--ckpt_path", shapes_model, "--images", gallery, "--image", query, "--paths").out.split()
    assert len(paths) == 5
    assert "gallery/red/circle.png" not in paths


def test_siglip_probability_matches_transformers(run_cli, encoders, gallery):
    transformers = pytest.importorskip("transformers")
    search = ["search", "--images", gallery, "--text=red", "--json", "--model.pretrained"]
    reference = transformers.AutoModel.from_pretrained(encoders["siglip"])
    for row in json.loads(run_cli(*search, encoders["siglip"]).out):
        expected = (reference.logit_scale.exp() * row["score"] + reference.logit_bias).sigmoid().item()
        assert row["probability"] == pytest.approx(expected, abs=2e-3)
    assert "probability" not in run_cli(*search, encoders["clip"]).out
    assert clipmini.load(pretrained=encoders["clip"]).clip.bias is None


def test_errors_name_images_for_a_user_without_captions(run_failing, encoders):
    Path("empty").mkdir()
    model = f"--model.pretrained={encoders['siglip']}"
    for command in (
        ["demo", model],
        ["search", model, "--text=red", "--images=empty"],
        ["duplicates", "--images=empty"],
    ):
        error = run_failing(*command)
        assert "--images" in error
        assert "--data.source" not in error


EDITS = {
    "identical": lambda image: image,
    "resized": lambda image: image.resize((70, 50)),
    "cropped": lambda image: image.crop((8, 4, 122, 118)),
    "mirrored": ImageOps.mirror,
    "rotated": lambda image: image.rotate(90),
    "straightened": lambda image: image.rotate(4, Image.Resampling.BICUBIC),
    "grayscale": lambda image: image.convert("L"),
}


def test_duplicates_groups_edited_copies_and_deletes_nothing(run_cli):
    Path("photos").mkdir()
    for seed in range(40):
        make_noise_image(seed, 128).save(f"photos/{seed}.jpg")
    for seed, (name, edit) in enumerate(EDITS.items()):
        edit(make_noise_image(seed, 128)).save(f"photos/{seed}_{name}.jpg")
    for color in list(COLORS)[:4]:  # these differ only in color
        draw_shape(color, "circle", "center").save(f"photos/{color}.png")
    Path("photos/broken.jpg").write_bytes(b"not an image")
    files = sorted(Path("photos").iterdir())
    output = run_cli("duplicates", "--images=photos", "--json")
    expected = [[f"photos/{seed}.jpg", f"photos/{seed}_{name}.jpg"] for seed, name in enumerate(EDITS)]
    assert json.loads(output.out) == {"groups": expected}
    assert "broken.jpg" in output.err
    assert run_cli("duplicates", "--images=photos").out == "\n\n".join(map("\n".join, expected)) + "\n"
    assert sorted(Path("photos").iterdir()) == files


def test_duplicates_accepts_a_single_image(run_cli):
    make_noise_image(0).save("only.png")
    assert json.loads(run_cli("duplicates", "--images=.", "--json").out) == {"groups": []}
