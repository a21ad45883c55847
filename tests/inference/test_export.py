import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import RECIPES, REPOSITORY, find_checkpoint, get_recipe_args
from PIL import Image
from pretrained_models import embed_with_transformers
from safetensors.torch import load_file

import clipmini
from clipmini.checkpoint.checkpoint import Checkpoint
from clipmini.data.readers.shapes import draw_shape
from clipmini.errors import ClipminiError
from clipmini.inference.export import onnx

IMAGES = [draw_shape("red", "circle", "top").resize((90, 50)), draw_shape("blue", "square", "left")]
TEXTS = ["A red circle", "blue square at the left"]


@pytest.fixture
def train(run_cli, image_directory, encoders):
    """Return a function that trains a recipe, or `clip`, for two steps on copies of the backbones."""

    def run(recipe):
        copies = {name: shutil.copytree(directory, Path("encoders", name)) for name, directory in encoders.items()}
        args = get_recipe_args("finetune" if recipe == "clip" else recipe, image_directory, copies)
        args += [f"--model.pretrained={copies['clip']}"] if recipe == "clip" else []
        args += ["--trainer.max_steps=2", "--data.batch_size=8", "--model.lr=0.002", "--pictures=false"]
        run_cli("fit", *args, "--trainer.limit_val_batches=1")
        return find_checkpoint(".")

    return run


def compute_embeddings(source):
    model = clipmini.load(source, "cpu", precision="float32")
    return torch.cat([model.encode_images(IMAGES), model.encode_texts(TEXTS)])


def assert_no_local_paths(directory, image_directory):
    for file in filter(Path.is_file, Path(directory).rglob("*")):
        assert not [path for path in (Path.cwd(), image_directory, REPOSITORY) if bytes(path) in file.read_bytes()], (
            file
        )


def run_card_example(directory, preamble=""):
    IMAGES[0].save("photo.jpg")
    [program] = re.findall(r"```python\n(.*?)```", Path(directory, "README.md").read_text(), re.DOTALL)
    program = preamble + program.replace("path/to/this/directory", directory)
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("recipe", RECIPES)
def test_native_export_is_self_contained(run_cli, train, image_directory, recipe):
    checkpoint = train(recipe)
    expected = compute_embeddings(checkpoint)
    assert "one image takes" in run_cli("export", "--ckpt_path", checkpoint, "--output=made").out
    shutil.rmtree("encoders")
    directory = Path("made").rename("moved")
    assert (compute_embeddings(directory) * expected).sum(1).min() > 0.9999
    assert_no_local_paths(directory, image_directory)
    assert {file.suffix for file in directory.iterdir() if file.is_file()} == {".json", ".safetensors", ".md"}
    card = (directory / "README.md").read_text()
    assert "recall sum" in card
    if "No other model" in card:
        assert sum(file.stat().st_size for file in directory.iterdir()) < 0.7 * checkpoint.stat().st_size
    assert ("license: apache-2.0" in card) == recipe.startswith("finetune")
    assert "test/rsum" in run_cli("test", "--ckpt_path", directory, f"--data.source={image_directory}").out
    if recipe in ("custom", "flickr8k_pretrained", "finetune", "finetune_text"):
        run_cli(
            "fit",
            "--init_from",
            directory,
            f"--data.source={image_directory}",
            "--trainer.max_steps=1",
            "--pictures=false",
        )


def test_native_export_keeps_float32_weights(run_cli, train):
    checkpoint = Checkpoint.read(train("flickr8k_quick"))
    checkpoint.weights["image_tower.transformer.projection.weight"].mul_(1e7)  # exceeds the float16 range
    checkpoint.write(checkpoint.path)
    run_cli("export", "--ckpt_path", checkpoint.path, "--output=out")
    assert torch.equal(compute_embeddings("out"), compute_embeddings(checkpoint.path))


def test_export_cannot_resume_and_overwrites_only_unmodified_export(run_cli, run_failing, shapes_model):
    export = ["export", "--ckpt_path", shapes_model, "--output=out"]
    run_cli(*export)
    run_cli(*export)
    assert torch.equal(compute_embeddings("out"), compute_embeddings(shapes_model))
    run_card_example("out")
    assert "--init_from" in run_failing("fit", "--ckpt_path=out")
    assert "was not overwritten" in run_failing(*export, "--format=onnx")
    assert "was not overwritten" in run_failing(*export, f"--output={shapes_model.parent}")
    Path("out/README.md").write_text("mine")
    assert "was not overwritten" in run_failing(*export)
    Path("out/model.safetensors").write_bytes(b"cut short")
    assert "damaged" in run_failing("test", "--ckpt_path=out")
    assert "fine-tuned CLIP" in run_failing(*export, "--output=other", "--format=transformers")
    assert [path.name for path in sorted(Path().iterdir())] == ["out", "photo.jpg"]


@pytest.mark.parametrize("recipe", [*(name for name in RECIPES if name not in ("custom", "flickr8k_quick")), "clip"])
def test_onnx_graphs_have_dynamic_shapes(run_cli, train, image_directory, recipe):
    runtime = pytest.importorskip("onnxruntime")
    checkpoint = train(recipe)
    run_cli("export", "--ckpt_path", checkpoint, "--output=out", "--format=onnx")
    assert_no_local_paths("out", image_directory)
    examples, model = np.load("out/examples.npz"), clipmini.load(checkpoint, "cpu", precision="float32")
    pixels = np.stack([np.asarray(image.resize(examples["pixels"].shape[1:3])) for image in IMAGES])
    [images] = runtime.InferenceSession("out/image.onnx").run(None, {"pixels": pixels})
    assert (images * model.encode_images(list(pixels)).numpy()).sum(1).min() > 0.9999
    text, tokens = runtime.InferenceSession("out/text.onnx"), examples["tokens"]
    for rows, length in (([0, 1, 2, 1, 0], tokens.shape[1]), ([1], tokens.shape[1] - 3)):
        [texts] = text.run(None, {"tokens": tokens[rows, :length]})
        assert (texts * model.encode_texts(examples["texts"][rows].tolist()).numpy()).sum(1).min() > 0.9999


def test_onnx_card_specifies_tokenization(run_cli, shapes_model):
    pytest.importorskip("onnxruntime")
    run_cli("export", "--ckpt_path", shapes_model, "--output=out", "--format=onnx")
    run_card_example("out")
    card, ids = Path("out/README.md").read_text(), json.loads(Path("out/vocabulary.json").read_text())
    end, padding = (int(re.search(pattern, card)[1]) for pattern in (r"end token, (\d+)", r"right with (\d+)"))
    examples = np.load("out/examples.npz")
    for text, tokens in zip(examples["texts"], examples["tokens"].tolist(), strict=True):
        made = [ids[word] for word in re.findall(r"\w+", text.casefold())]
        assert tokens == [*made, end, *[padding] * 8][:8]


def test_export_that_fails_verification_is_not_written(run_failing, shapes_model, monkeypatch):
    pytest.importorskip("onnxruntime")
    forward = onnx.TowerGraph.forward
    monkeypatch.setattr(onnx.TowerGraph, "forward", lambda self, inputs: forward(self, inputs) + 0.01)
    assert "nothing was written" in run_failing("export", "--ckpt_path", shapes_model, "--output=out", "--format=onnx")
    assert not list(Path().iterdir())


@pytest.mark.parametrize("recipe", ["finetune", "clip"])
def test_transformers_export_loads_without_clipmini(run_cli, train, encoders, image_directory, recipe):
    checkpoint = train(recipe)
    run_cli("export", "--ckpt_path", checkpoint, "--output=out", "--format=transformers")
    assert_no_local_paths("out", image_directory)
    images = [Image.fromarray(np.asarray(image)) for image in IMAGES]
    actual = torch.cat(embed_with_transformers("out", images, TEXTS))
    torch.testing.assert_close(actual, compute_embeddings(checkpoint), atol=1e-4, rtol=0)
    base = encoders["siglip" if recipe == "finetune" else "clip"]
    assert not torch.allclose(actual, torch.cat(embed_with_transformers(base, images, TEXTS)), atol=1e-3)
    if recipe == "finetune":
        run_card_example("out", preamble="import sys; sys.modules['clipmini'] = None\n")


def test_zero_shot_model_can_be_exported(run_cli, encoders, image_directory):
    zero_shot, data = f"--model.pretrained={encoders['clip']}", f"--data.source={image_directory}"
    run_cli("export", zero_shot, "--output=out")
    scores = [run_cli("test", model, data).out.split("Recall sum")[1] for model in (zero_shot, "--ckpt_path=out")]
    assert scores[0] == scores[1]


def test_adapter_holds_only_trained_weights_and_needs_its_local_base(
    run_cli, run_failing, train, image_directory, shapes_model
):
    checkpoint = train("finetune")
    run_cli("export", "--ckpt_path", checkpoint, "--output=out", "--format=adapter")
    assert_no_local_paths("out", image_directory)
    assert all(path.is_file() for path in Path("out").iterdir())
    assert set(load_file("out/model.safetensors")) == set(Checkpoint.read(checkpoint).weights)
    with pytest.raises(ClipminiError, match="local directory 'siglip'"):
        clipmini.load("out")
    actual = clipmini.load("out", "cpu", pretrained="encoders/siglip").encode_texts(TEXTS)
    assert torch.equal(actual, compute_embeddings(checkpoint)[len(IMAGES) :])
    with pytest.raises(ClipminiError, match="hash differs"):
        clipmini.load("out", pretrained="encoders/siglip2")
    assert "needs a pretrained base" in run_failing(
        "export", "--ckpt_path", shapes_model, "--output=x", "--format=adapter"
    )
