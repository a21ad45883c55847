"""No command overwrites a file that clipmini did not write."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import find_checkpoint, write_captioned_shapes
from PIL import Image

from clipmini.checkpoint.checkpoint import Checkpoint


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


def test_copied_checkpoint_resumes_in_new_run_directory(run_cli, run_interrupted, tiny):
    run_interrupted(3, *tiny)
    Path("project/checkpoints").mkdir(parents=True)
    shutil.copy(find_checkpoint("."), "project/checkpoints")
    shutil.copy(find_checkpoint(".").parents[1] / "config.yaml", "project")
    Path("project/checkpoints/best.ckpt").write_text("mine")
    before = read_files("project")
    run_cli("fit", "--ckpt_path=project/checkpoints/last.ckpt")
    assert read_files("project") == before
    assert (find_checkpoint(".").parents[1].name, Checkpoint.read(find_checkpoint(".")).step) == ("version_1", 22)


def test_checkpoint_in_foreign_run_directory_does_not_modify_it(run_cli, run_interrupted, tiny):
    run_cli(*tiny, "--trainer.default_root_dir=other")
    run_interrupted(3, *tiny)
    shutil.copy(find_checkpoint("."), find_checkpoint("other"))
    before = read_files("other")
    run_cli("fit", "--ckpt_path", find_checkpoint("other"))
    assert read_files("other") == before


def test_predict_overwrites_only_previous_output(run_cli, run_failing, shapes_model):
    shutil.copy(shapes_model, "model.ckpt")
    np.savez("mine.npz", captions=[1])
    Path("notes.txt").write_text("mine")
    before = read_files(".")
    for name in ("model.ckpt", "mine.npz", "notes.txt", "."):
        assert "was not overwritten" in run_failing("predict", "--ckpt_path=model.ckpt", "--output", name)
    assert read_files(".") == before
    for split, count in (("val", 49), ("train", 194)):
        run_cli("predict", "--ckpt_path=model.ckpt", "--output=out.npz", "--split", split)
        assert len(np.load("out.npz")["captions"]) == count


@pytest.mark.parametrize("name", ["report.html", "metrics.json", "heatmap.png"])
def test_report_overwrites_only_previous_report(run_cli, run_failing, shapes_model, name):
    report = ["report", "--ckpt_path", shapes_model, "--output=out"]
    Path("out").mkdir()
    Image.new("RGB", (4, 4)).save(Path("out", name), "PNG") if "png" in name else Path("out", name).write_text("{}")
    before = read_files("out")
    assert f"{name} exists" in run_failing(*report)
    assert read_files("out") == before


def test_report_replaces_previous_one_and_keeps_other_files(run_cli, shapes_model):
    run_cli("report", "--ckpt_path", shapes_model, "--output=out")
    Path("out/notes.txt").write_text("mine")
    run_cli("report", "--ckpt_path", shutil.copy(shapes_model, "alone.ckpt"), "--output=out")
    assert "alone.ckpt" in Path("out/report.html").read_text()
    assert (Path("out/notes.txt").read_text(), Path("out/curves.png").exists()) == ("mine", False)


def test_long_caption_does_not_inflate_npz(run_cli, shapes_model):
    table = write_captioned_shapes(Path("mine")) / "captions.csv"
    table.write_text(table.read_text() + "".join(f"{n:03}.png,{'red ' * 4999}\n" for n in range(3)))
    run_cli("predict", "--ckpt_path", shapes_model, "--data.source=mine", "--split=train")
    assert Path("embeddings.npz").stat().st_size < 100_000
    assert max(map(len, np.load("embeddings.npz")["captions"])) == 19_995
