import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import find_checkpoint, write_class_directories
from PIL import Image

import clipmini
from clipmini.data.readers.shapes import COLORS, draw_shape
from clipmini.errors import ClipminiError
from clipmini.inference import classify_images, image_gallery, search


def test_embeddings_are_unit_float32_for_all_input_types(shapes_model, gallery):
    model, path = clipmini.load(shapes_model), "gallery/red/circle.png"
    images = model.encode_images([path, Path(path), Image.open(path), np.asarray(Image.open(path))])
    assert (images.shape, images.dtype, images.requires_grad) == ((4, 64), torch.float32, False)
    torch.testing.assert_close(images @ images.T, torch.ones(4, 4))
    assert model.encode_texts([]).shape == (0, 64)
    with pytest.raises(ClipminiError, match=r"missing\.png"):
        model.encode_images(["missing.png"])


def test_search_by_text_and_image(run_cli, shapes_model, gallery):
    def get_top_result(*args):
        return json.loads(run_cli("search", "--ckpt_path", shapes_model, *args, "--top_k=2", "--json").out)[0]

    Path("captions.txt").write_text("\ufeffblue circle center\r\n\r\nred circle center\r\n007\r\n")
    assert get_top_result("--images", gallery, "--text", "blue circle center")["image"] == "gallery/blue/circle.png"
    assert (
        get_top_result("--captions=captions.txt", "--image=gallery/blue/circle.png")["caption"] == "blue circle center"
    )
    assert get_top_result("--images", gallery, "--image", shutil.copy("gallery/pink/circle.png", "."))["score"] == 1


def test_unknown_words_and_unreadable_files_are_reported(run_cli, run_failing, shapes_model, gallery):
    Path("gallery/broken.jpg").write_text("no")
    args = ["search", "--ckpt_path", shapes_model, "--images", gallery, "--text"]
    output = run_cli(*args, "red zebra")
    assert "does not know: zebra" in output.err
    assert "Skipped 1: gallery/broken.jpg" in output.err
    assert "gallery/red/circle.png" in output.out.splitlines()[2]
    assert "knows none of the words" in run_failing(*args, "zebra")


def test_gallery_cache_is_keyed_by_content_and_weights(shapes_model, gallery, monkeypatch):
    model = clipmini.load(shutil.copy(shapes_model, "model.ckpt"))
    image_gallery(model, gallery)
    loaded, load_image = [], search.load_image
    monkeypatch.setattr(search, "load_image", lambda path, size: loaded.append(str(path)) or load_image(path, size))
    draw_shape("blue", "circle", "center").resize((47, 47)).save("gallery/blue/circle.png")
    shutil.move("gallery/cyan/circle.png", "gallery/new.png")
    actual = image_gallery(model, gallery)
    assert sorted(loaded) == ["gallery/blue/circle.png"]
    torch.testing.assert_close(actual.embeddings, model.encode_images(actual.items))
    model.checkpoint.weights["image_tower.position_embedding"].add_(1)
    torch.save(model.checkpoint.contents, "model.ckpt")
    image_gallery(clipmini.load("model.ckpt"), gallery)
    assert len(loaded) == 1 + 9


def test_interrupted_indexing_keeps_committed_batches(shapes_model, gallery, monkeypatch):
    model, batches = clipmini.load(shapes_model), []
    encode = model.encode_pixels

    def interrupt_once(images, **options):
        batches.append(len(images))
        if len(batches) == 2:
            raise KeyboardInterrupt
        return encode(images, **options)

    monkeypatch.setenv("CLIPMINI_CACHE", "cache")
    monkeypatch.setattr(search, "IMAGES_PER_COMMIT", 4)
    monkeypatch.setattr(model, "encode_pixels", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        image_gallery(model, gallery)
    assert len(image_gallery(model, gallery).items) == 9
    assert batches == [4, 4, 4, 1]


def test_aliases_resolve_to_newest_run(run_cli, run_failing, tiny, gallery):
    search = ["search", "--images", gallery, "--text=red circle", "--ckpt_path"]
    assert "no run with a checkpoint" in run_failing(*search, "best")
    run_cli(*tiny)
    assert run_cli(*search, "best").out == run_cli(*search, find_checkpoint(".", "best")).out


def test_classify_reports_accuracy_for_class_directories(run_cli, shapes_model, gallery):
    args = ["classify", "--ckpt_path", shapes_model, "--images", gallery, "--templates", "{} circle center"]
    assert "Accuracy: 100.0% on 9 images" in run_cli(*args).out
    actual = json.loads(run_cli(*args, "--labels", "red", "blue", "--json").out)
    assert (actual["accuracy"], actual["scored_images"], len(actual["results"])) == (1, 2, 9)
    assert sum(actual["results"][0]["probabilities"].values()) == pytest.approx(1)


def test_templates_are_averaged(shapes_model, gallery):
    model, image = clipmini.load(shapes_model), ["gallery/pink/circle.png"]
    totals = torch.stack([model.encode_texts([f"{c} circle", f"{c} top"]).sum(0) for c in ("red", "orange")])
    expected = (
        model.clip.scale.cpu() * model.encode_images(image) @ (totals / totals.norm(dim=1, keepdim=True)).T
    ).softmax(1)
    torch.testing.assert_close(classify_images(model, image, ["red", "orange"], ["{} circle", "{} top"]), expected)


def test_unknown_words_do_not_affect_embedding(shapes_model):
    plain, *longer = clipmini.load(shapes_model).encode_texts(["red circle", "a red circle", "a photo of a red circle"])
    assert all(torch.equal(plain, vector) for vector in longer)


def test_truncated_query_is_reported(run_cli, shapes_model, gallery):
    search = ["search", "--ckpt_path", shapes_model, "--images", gallery, "--text"]
    assert "truncated" in run_cli(*search, "red " * 8).err
    assert "truncated" not in run_cli(*search, "red " * 7).err


def test_classify_defaults_to_training_classes(run_cli, tiny, image_directory):
    for line in (image_directory / "captions.csv").read_text().splitlines()[1:]:
        name, caption = line.split(",")
        if caption.split()[0] in COLORS:
            Path("classes", f"big_{caption.split()[1]}").mkdir(parents=True, exist_ok=True)
            shutil.copy(image_directory / name, Path("classes", f"big_{caption.split()[1]}"))
    run_cli(*tiny, "--data.source=classes", "--data.caption_template=a {} here")
    shutil.rmtree("classes")
    shutil.copytree(image_directory, "albums/2026")
    for images in (image_directory / "000.png", "albums"):
        actual = json.loads(run_cli("classify", "--ckpt_path=last", "--images", images, "--json").out)
        assert list(actual["results"][0]["probabilities"]) == ["big circle", "big square", "big triangle"]


def test_control_codes_are_escaped(run_cli, run_failing, shapes_model, gallery):
    Path("gallery/red").rename("gallery/red\x1b[2J")
    Path("gallery/bad\x1b]0;title\x07.png").write_text("no")
    Path("captions.txt").write_text("red \x1b[31mcircle\x9b")
    Path("t.csv").write_text("image,caption\n\x1b[2Jlost.png,x")
    search = ["search", "--ckpt_path", shapes_model]
    for output in (
        "".join(run_cli(*search, "--images=gallery", "--text=red circle")),
        "".join(run_cli(*search, "--captions=captions.txt", "--text=red circle")),
        "".join(run_cli("classify", *search[1:], "--images=gallery")),
        run_failing("fit", "--data.source=t.csv"),
    ):
        assert "\\x1b" in output
        assert not set(output) & set("\x1b\x07\x9b")


def test_bfloat16_gallery_is_close_to_float32_and_cached_separately(run_cli, tiny, gallery, monkeypatch):
    run_cli(*tiny)
    monkeypatch.setattr("clipmini.devices.has_fast_bfloat16", lambda _: True)
    fast, exact = (image_gallery(clipmini.load("last", "cpu", precision=p), gallery) for p in (None, "float32"))
    torch.testing.assert_close(exact.embeddings, exact.model.encode_images(exact.items))
    assert not torch.equal(fast.embeddings, exact.embeddings)
    assert (fast.embeddings * exact.embeddings).sum(1).min() > 0.999


def test_only_fast_gallery_skips_flip_augmentation(run_cli, tiny, image_directory):
    run_cli(*tiny, "--model.image.average_mirror=true", "--trainer.precision=32-true")
    fast, exact = (image_gallery(clipmini.load("last", "cpu", precision=p), image_directory) for p in (None, "float32"))
    torch.testing.assert_close(exact.embeddings, fast.model.encode_images(exact.items))
    assert not torch.allclose(fast.embeddings, exact.embeddings, atol=1e-3)
    assert fast.search_image(shutil.copy(fast.items[0], "."))[0] == (fast.items[0], pytest.approx(1))


def test_texts_that_differ_only_in_unknown_words_are_refused_or_reported(run_cli, run_failing, tiny, gallery):
    run_cli(*tiny, "--trainer.max_steps=1")
    options = ["--ckpt_path=last", "--images", gallery]
    assert "besides 'a'" in run_failing("search", *options, "--text=a giraffe")
    assert "'red giraffe' and 'red zebra'" in run_failing("classify", *options, "--labels", "red giraffe", "red zebra")
    Path("texts.txt").write_text("a giraffe\na zebra\nred")
    for _ in ("encoded", "cached"):
        assert "2 texts differ" in run_cli("embed", "--ckpt_path=last", "--captions=texts.txt", "--output=out.npz").err


def test_labels_that_differ_in_symbols_have_distinct_embeddings(run_cli, run_failing, tiny):
    labels, options = ["C", "C++", "C#", "C-"], ["--data.caption_template=a {}", "--trainer.max_steps=1"]
    run_cli(*tiny, *options, f"--data.source={write_class_directories('symbols', labels)}")
    assert torch.pdist(clipmini.load("last").encode_texts(labels)).min() > 1e-3
    write_class_directories("punctuation", ["yes!", "yes?"])
    assert "have the same tokens" in run_failing(*tiny, *options, "--data.source=punctuation")


def test_numpy_strings_are_paths(shapes_model, gallery):
    model, paths = clipmini.load(shapes_model), ["gallery/red/circle.png"]
    assert torch.equal(model.encode_images(np.array(paths)), model.encode_images(paths))
