"""Every route to an embedding or a score gives the same answer: Python, each command, and each export."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import get_recipe_args, score_largest_projection, write_noise_images
from PIL import Image

import clipmini
from clipmini.inference import classify_images
from clipmini.model.tokenizer import split_words
from clipmini.training.callbacks import cca

TEXTS = ["Red circle", "BLUE square", "green Triangle", "pink circle left"]


def compute_recall_sum(image_embeddings, text_embeddings, text_indices):
    similarity = np.asarray(image_embeddings) @ np.asarray(text_embeddings).T
    is_positive = np.asarray(text_indices)[:, None] == np.arange(len(text_embeddings))
    return sum(
        100 * np.take_along_axis(positives, np.argsort(-scores, 1)[:, :k], 1).any(1).mean()
        for scores, positives in ((similarity, is_positive), (similarity.T, is_positive.T))
        for k in (1, 5, 10)
    )


def run_onnx_export(directory, pixels):
    """Follow the model card, without clipmini's tokenizer object."""
    onnxruntime = pytest.importorskip("onnxruntime")
    if Path(directory, "tokenizer").exists():
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(f"{directory}/tokenizer")
        input_ids = tokenizer(TEXTS, padding=True)["input_ids"]
    else:
        vocabulary = json.loads(Path(directory, "vocabulary.json").read_text())
        input_ids = [[*map(vocabulary.get, split_words(text)), 2, 0][:4] for text in TEXTS]
    [images] = onnxruntime.InferenceSession(f"{directory}/image.onnx").run(None, {"pixels": pixels})
    [texts] = onnxruntime.InferenceSession(f"{directory}/text.onnx").run(None, {"tokens": np.array(input_ids)})
    return images, texts


def run_transformers_export(directory, paths):
    from transformers import AutoModel, AutoProcessor

    model, processor = AutoModel.from_pretrained(directory), AutoProcessor.from_pretrained(directory)
    length = model.config.text_config.max_position_embeddings
    input_ids = processor.tokenizer(TEXTS, padding="max_length", max_length=length, return_tensors="pt")["input_ids"]
    pixel_values = processor.image_processor(list(map(Image.open, paths)), return_tensors="pt")["pixel_values"]
    with torch.no_grad():
        output = model(input_ids=input_ids, pixel_values=pixel_values)
    return output.image_embeds, output.text_embeds


@pytest.mark.parametrize("kind", ["scratch", "siglip", "siglip2", "clip", "siglip2 lora", "clip lora"])
def test_all_routes_agree(run_cli, tiny, image_directory, encoders, monkeypatch, kind):
    monkeypatch.setattr("clipmini.devices.has_fast_bfloat16", lambda _: False)
    if kind == "scratch":
        monkeypatch.setattr(cca, "evaluate_projection", score_largest_projection)
        run_cli(*tiny, "--model.image.average_mirror=true", "--model.refit=true")
    else:
        family, _, has_adapters = kind.partition(" ")
        options = [f"--model.pretrained={encoders[family]}", "--trainer.max_steps=2", "--pictures=false"]
        options += ["--model.lora_rank=2", "--model.optimizer.lora_lr_scale=500"] if has_adapters else []
        run_cli("fit", *get_recipe_args("finetune_text", image_directory, encoders), *options)
    model, checkpoint = clipmini.load("last", "cpu"), "--ckpt_path=last"
    captions = [TEXTS[index % len(TEXTS)] for index in range(24)]
    paths = write_noise_images("new", captions, size=model.preprocessing.size)
    expected_images, expected_texts = model.encode_images(paths), model.encode_texts(TEXTS)
    Path("texts.txt").write_text("\n".join(TEXTS))

    run_cli("embed", checkpoint, "--images=new", "--captions=texts.txt", "--output=embed.npz")
    run_cli("predict", checkpoint, "--data.source=new", "--output=predict.npz")
    run_cli("export", checkpoint, "--output=native")
    run_cli("export", checkpoint, "--output=onnx", "--format=onnx")
    native = clipmini.load("native", "cpu")
    embeddings = {
        "native export": (native.encode_images(paths), native.encode_texts(TEXTS)),
        "onnx export": run_onnx_export("onnx", np.stack([np.asarray(Image.open(path)) for path in paths])),
    }
    for command in ("embed", "predict"):
        arrays = np.load(f"{command}.npz")
        embeddings[command] = arrays["image_embeddings"], arrays["text_embeddings"][: len(TEXTS)]
    if kind != "scratch":
        run_cli("export", checkpoint, "--output=transformers", "--format=transformers")
        embeddings["transformers export"] = run_transformers_export("transformers", paths)
    for route, (images, texts) in embeddings.items():
        np.testing.assert_allclose(images, expected_images, atol=1e-4, err_msg=route)
        np.testing.assert_allclose(texts, expected_texts, atol=1e-4, err_msg=route)

    expected_sum = compute_recall_sum(expected_images, expected_texts, list(map(TEXTS.index, captions)))
    for options in ([], ["--split=test"]):
        output = run_cli("test", checkpoint, "--data.source=new", *options).out
        assert float(re.search(r"Recall sum (\S+)", output)[1]) == pytest.approx(expected_sum, abs=0.06)
        run_cli("report", checkpoint, "--data.source=new", "--output=report", *options)
        [run] = json.loads(Path("report/metrics.json").read_text())["runs"]
        assert (run["images"], 100 * run["scores"]["rsum"]) == (24, pytest.approx(expected_sum))

    output = run_cli("classify", checkpoint, "--images=new", "--json", "--templates={}", "--labels", *TEXTS).out
    probabilities = [list(result["probabilities"].values()) for result in json.loads(output)["results"]]
    np.testing.assert_allclose(probabilities, classify_images(model, paths, TEXTS, ["{}"]), atol=1e-4)

    # A search gallery skips the flipped pass, as documented.
    model.clip.average_flip = False
    expected_score = (model.encode_images(paths) @ expected_texts[0]).max().item()
    [hit, *_] = json.loads(run_cli("search", checkpoint, "--images=new", "--json", "--text", TEXTS[0]).out)
    assert hit["score"] == pytest.approx(expected_score, abs=1e-3)
