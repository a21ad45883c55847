import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_run, find_checkpoint, read_curve
from PIL import Image

import clipmini
from clipmini.checkpoint.checkpoint import Checkpoint
from clipmini.evaluation import classification
from clipmini.evaluation.baseline import compute_accuracy_interval
from clipmini.evaluation.classification import Classification, rank_label_errors

COLORS = {"florp": (200, 0, 0), "zindle": (0, 200, 0), "mervo": (0, 0, 200)}


def make_classification(predictions, labels, class_count=3):
    similarities, targets = (F.one_hot(torch.as_tensor(indices), class_count) for indices in (predictions, labels))
    return Classification(list("abcdefgh"[:class_count]), similarities.float(), targets.bool())


def test_metrics_known_answers():
    result = make_classification([0, 0, 0, 1, 0, 1], [0, 0, 0, 0, 1, 1])
    assert result.compute_metrics() == pytest.approx({"class_acc": 4 / 6, "balanced_acc": (3 / 4 + 1 / 2) / 2})
    assert result.compute_confusion_matrix().tolist() == [[3, 1, 0], [1, 1, 0], [0, 0, 0]]
    assert [(row["class"], row["confused_with"]) for row in result.list_class_results()] == [("b", "a"), ("a", "b")]


def test_any_label_is_correct_and_a_tie_is_not():
    similarities = torch.tensor([[0.1, 0.9, 0.5], [0.5, 0.5, 0.1]])
    result = Classification(list("abc"), similarities, torch.tensor([[True, True, False], [True, False, False]]))
    assert result.is_correct.tolist() == [True, False]
    assert result.compute_confusion_matrix().tolist() == [[0, 1, 0], [0, 1, 0], [0, 0, 0]]


def test_accuracy_interval_covers_the_true_change():
    torch.manual_seed(0)
    covered = []
    for _ in range(400):
        difficulty, labels = torch.rand(30), torch.zeros(30, dtype=torch.long)
        before, after = (make_classification((difficulty > accuracy).long(), labels) for accuracy in (0.7, 0.85))
        low, high = compute_accuracy_interval(before, after)
        covered.append(low <= 0.15 <= high)
    assert 0.93 < np.mean(covered) < 1


def test_label_error_ranking_matches_explicit_leave_one_out():
    torch.manual_seed(0)
    labels = torch.arange(60) % 3
    embeddings = F.normalize(F.one_hot(labels, 8) + 0.15 * torch.randn(60, 8))
    targets = F.one_hot(labels.index_put((torch.tensor([4, 9]),), torch.tensor([2, 1])), 3).bool()
    indices, suggestions = rank_label_errors(embeddings, targets)
    assert dict(zip(indices.tolist(), suggestions.tolist(), strict=True)) == {4: 1, 9: 0}

    centered = embeddings - embeddings.mean(0)
    features, margins = F.pad(centered / centered.square().sum(1).mean().sqrt(), (0, 1), value=1), {}
    for index in (4, 9):
        x, y = (tensor[torch.arange(60) != index] for tensor in (features, targets.float()))
        ridge = classification.LABEL_ERROR_RIDGE * 60**0.5 * torch.eye(9)
        scores = features[index] @ torch.linalg.solve(x.T @ x + ridge, x.T @ y)
        margins[index] = scores[targets[index]].max() - scores[~targets[index]].max()
    assert indices.tolist() == sorted(margins, key=margins.get)


@pytest.fixture
def classes():
    """A directory of three classes with 30 images each, whose color gives the class."""
    rng = np.random.default_rng(0)
    for name, color in COLORS.items():
        Path("classes", name).mkdir(parents=True)
        for index in range(30):
            pixels = (rng.integers(55, size=(4, 4, 3)) + color).astype(np.uint8)
            Image.fromarray(pixels).resize((32, 32)).save(f"classes/{name}/{index}.png")
    return "classes"


def test_every_command_reports_the_same_accuracy(run_cli, tiny, classes):
    for index in range(30):  # a class that cannot be told from another, so that the accuracy is not trivial
        Path("classes/tak").mkdir(exist_ok=True)
        if index % 3 == 0:
            Path(f"classes/mervo/{index}.png").rename(f"classes/tak/{index}.png")
    run_cli(*tiny, "--data.source=classes")
    assert len(read_curve(find_checkpoint("."), "val/balanced_acc")) > 1
    records = json.loads(run_cli("inspect", "--json", "--ckpt_path=best").out)["records"]
    for record in records:
        if record["split"] == "test":
            Path("held_out", record["label"]).mkdir(parents=True, exist_ok=True)
            shutil.copy(record["image"], Path("held_out", record["label"]))
    expected = json.loads(run_cli("classify", "--ckpt_path=best", "--images=held_out", "--json").out)["accuracy"]
    assert 0.5 < expected < 1
    for options in ([], ["--data.source=held_out"]):
        output = run_cli("test", "--ckpt_path=best", *options).out
        assert f"test/class_acc {expected:.4f}" in output
        assert "confusion matrix" in output
    run_cli("report", "--ckpt_path=best", "--split=test", "--output=report")
    [run] = json.loads(Path("report/metrics.json").read_text())["runs"]
    assert run["scores"]["class_acc"] == np.trace(run["classification"]["confusion_matrix"]) / run["images"] == expected


def test_subset_of_classes_is_evaluated_among_all_trained_classes(run_cli, tiny, classes):
    run_cli(*tiny, "--data.source=classes", "--trainer.max_steps=2")
    shutil.copytree("classes", "subset", ignore=shutil.ignore_patterns("mervo"))
    assert "among 3 classes" in run_cli("test", "--ckpt_path=last", "--data.source=subset").out


@pytest.mark.parametrize(
    ("scores", "best_step"), [([1.0, 0.89, 0.78], 18), ([1.0, 0.5, 0.5], 6), ([1.0, 0.85, 0.7], 12)]
)
def test_later_checkpoint_is_best_unless_it_is_below_the_peak_by_more_than_noise(
    run_cli, tiny, classes, monkeypatch, scores, best_step
):
    """The nine validation images give a tolerance of two images, which is 0.22."""
    step_scores = dict(zip((6, 12, 18), scores, strict=True))
    module, data, trainer = clipmini.recipe(tiny[2], {"data.source": classes, "trainer.max_steps": 18})
    monkeypatch.setattr(
        Classification,
        "compute_metrics",
        lambda _: dict.fromkeys(["class_acc", "balanced_acc"], step_scores[trainer.global_step]),
    )
    trainer.fit(module, data)
    assert Checkpoint.read(find_checkpoint(".", "best")).step == best_step


def test_labeled_run_resumes_exactly_and_stops_early_by_accuracy(run_cli, run_interrupted, tiny, classes):
    run_cli(*tiny, "--data.source=classes", "--trainer.default_root_dir=straight")
    run_interrupted(14, *tiny, "--data.source=classes")
    run_cli("fit", "--ckpt_path=last")
    assert_same_run(".", "straight")
    options = ["--data.source=classes", "--trainer.max_steps=600", "--validations=100", "--early_stopping=1"]
    assert "val/balanced_acc was no longer improving" in run_cli(*tiny, *options).out


def test_fine_tuning_reports_accuracy_and_label_errors(run_cli, encoders, classes):
    for index in range(3):
        Path(f"classes/florp/{index}.png").rename(f"classes/zindle/wrong{index}.png")
    options = [f"--model.pretrained={encoders['siglip']}", "--data.image_size=32", "--model.lr=0.003", "--model.pull=0"]
    output = run_cli("fit", "--config=finetune_text", "--data.source=classes", "--trainer.max_steps=60", *options).out
    before, after = map(
        float, re.search(r"accuracy went from (\S+)% to (\S+)%, a change of .* \(95% interval", output).groups()
    )
    assert before < 60 < after
    run_cli("report", "--ckpt_path=best", "--output=report")
    [run] = json.loads(Path("report/metrics.json").read_text())["runs"]
    errors = run["classification"]["label_errors"]
    assert len(errors) >= 2
    assert all("wrong" in error["image"] and error["suggested"] == "florp" for error in errors)
    assert Path(errors[0]["image"]).name in Path("report/report.html").read_text()
    assert (run["verdict"]["metric"], Path("report/confusion_matrix.png").exists()) == ("class_acc", True)


@pytest.mark.parametrize("export_format", ["clipmini", "adapter", "transformers"])
def test_export_carries_classes_and_template(run_cli, encoders, classes, export_format):
    base = f"--model.pretrained={encoders['siglip']}"
    run_cli(
        "fit",
        "--config=finetune_text",
        base,
        "--data.source=classes",
        "--data.caption_template=one {}",
        "--trainer.max_steps=2",
    )
    run_cli("export", "--ckpt_path=last", "--output=out", f"--format={export_format}")
    assert all(f"`{text}`" in Path("out/README.md").read_text() for text in [*COLORS, "one {}"])
    models = {
        "clipmini": ["--ckpt_path=out"],
        "adapter": ["--ckpt_path=out", base],
        "transformers": ["--model.pretrained=out"],
    }
    expected, actual = (
        json.loads(run_cli("classify", *model, "--images=classes/florp/0.png", "--json").out)["results"][0][
            "probabilities"
        ]
        for model in (["--ckpt_path=last"], models[export_format])
    )
    assert actual == pytest.approx(expected, abs=1e-4)
