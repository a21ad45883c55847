import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from helpers import load_splits, write_noise_images
from pyarrow import parquet

import clipmini
from clipmini.inference import embedding_files, search


def count_predictions(run_cli, *options):
    output = run_cli("predict", "--ckpt_path=last", *options).out
    return len(np.load("embeddings.npz")["image_ids"]), output


def test_new_source_is_evaluated_without_training_images(run_cli, tiny, image_directory):
    run_cli(*tiny, "--trainer.max_steps=1")
    own = load_splits(image_directory)
    assert (
        count_predictions(run_cli)[0]
        == count_predictions(run_cli, f"--data.source={shutil.copytree(image_directory, 'moved')}")[0]
        == len(own.test)
    )
    count, output = count_predictions(run_cli, "--split=all")
    assert count == 60
    assert f"trained on {len(own.train)} of these" in output

    larger = shutil.copytree(image_directory, Path("larger"))
    write_noise_images(larger / "new", [f"red {index}" for index in range(20)])
    new_rows = (larger / "new/captions.csv").read_text().splitlines()[1:]
    with (larger / "captions.csv").open("a") as table:
        table.writelines(f"new/{row}\n" for row in new_rows)
    trained = len(own.train)
    count, output = count_predictions(run_cli, "--data.source=larger")
    assert count == 80 - trained < 80
    assert f"Excluded {trained} images that the model trained on" in output
    assert (
        f" {count} " in run_cli("test", "--ckpt_path=last", "--data.source=larger").out.split("text to image")[1][:20]
    )


@pytest.mark.parametrize("suffix", ["npz", "parquet"])
def test_embed_writes_all_inputs_and_shares_the_search_cache(run_cli, shapes_model, gallery, suffix, monkeypatch):
    run_cli("search", "--ckpt_path", shapes_model, "--images=gallery", "--text=red")
    monkeypatch.setattr(search, "load_image", None)
    monkeypatch.setattr(embedding_files, "BYTES_PER_CHUNK", 600)
    Path("lines.txt").write_text("red circle\nblue\nred circle\n")
    for inputs in (["--images=gallery"], ["--captions=lines.txt"], ["--images=gallery", "--captions=lines.txt"]):
        run_cli("embed", "--ckpt_path", shapes_model, *inputs, f"--output=out.{suffix}")
    if suffix == "npz":
        actual = {name: values.tolist() for name, values in np.load("out.npz").items()}
    else:
        table = parquet.read_table("out.parquet")
        actual = {name: table[name].drop_null().to_pylist() for name in table.column_names}
    model = clipmini.load(shapes_model)
    assert (len(actual["image_ids"]), actual["captions"]) == (9, ["red circle", "blue", "red circle"])
    np.testing.assert_allclose(actual["image_embeddings"], model.encode_images(actual["image_ids"]), atol=1e-5)
    np.testing.assert_allclose(actual["text_embeddings"], model.encode_texts(actual["captions"]), atol=1e-5)


def test_embed_does_not_overwrite_a_user_table(run_failing, shapes_model, gallery):
    parquet.write_table(pyarrow.table({"image_ids": ["mine"]}), "mine.parquet")
    assert "was not overwritten" in run_failing(
        "embed", "--ckpt_path", shapes_model, "--images=gallery", "--output=mine.parquet"
    )


def test_search_accepts_multiple_queries(run_cli, shapes_model, gallery):
    options = ["--images=gallery", "--top_k=1", "--json", "--text", "red circle", "blue circle", "--text=cyan circle"]
    results = json.loads(run_cli("search", "--ckpt_path", shapes_model, *options).out)
    assert [(result["query"], Path(result["image"]).parent.name) for result in results] == [
        (f"{color} circle", color) for color in ("red", "blue", "cyan")
    ]
