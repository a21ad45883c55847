import math
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    assert_same_checkpoint,
    assert_same_run,
    find_checkpoint,
    load_splits,
    read_curve,
    score_largest_projection,
)

import clipmini
from clipmini.checkpoint.checkpoint import Checkpoint
from clipmini.model.cca import BIAS_COORDINATE, compute_hubness
from clipmini.model.stem_statistics import compute_color_histograms, compute_statistics
from clipmini.model.tokenizer import EOS_TOKEN_ID, FIRST_WORD_ID, PAD_TOKEN_ID
from clipmini.training import cca
from clipmini.training.callbacks import cca as callback
from clipmini.training.cca import EmbeddedPairs, compute_centroids, fit_projections, regress_on_ngrams

WORDS = 20


def make_synthetic_pairs(count, seed):
    """Return pairs whose image is the sum of three word embeddings, and whose text embedding is noise."""
    word_embeddings = torch.randn(FIRST_WORD_ID + WORDS, 16, generator=torch.Generator().manual_seed(0))
    torch.manual_seed(seed)
    words = FIRST_WORD_ID + torch.randint(WORDS, (count, 3))
    tokens = torch.cat([words, torch.tensor([[EOS_TOKEN_ID, PAD_TOKEN_ID]]).expand(count, 2)], 1)
    return EmbeddedPairs(
        F.normalize(word_embeddings[words].sum(1)), F.normalize(torch.randn(count, 16)), tokens, torch.arange(count)
    )


def has_projection(path):
    return "cca.ngram_embeddings" in Checkpoint.read(path).weights


@pytest.fixture
def keep_projection(monkeypatch):
    monkeypatch.setattr(callback, "evaluate_projection", score_largest_projection)


def test_ngram_weights_match_ridge_regression(monkeypatch):
    monkeypatch.setattr(cca, "TEXT_BATCH_SIZE", 7)
    pairs = make_synthetic_pairs(50, seed=1)
    bags = F.one_hot(pairs.input_ids[:, :3] - FIRST_WORD_ID, WORDS).sum(1) / math.sqrt(3)
    expected = torch.linalg.solve(bags.T @ bags + cca.NGRAM_RIDGE * torch.eye(WORDS), bags.T @ pairs.images)
    words, _ = regress_on_ngrams(pairs.input_ids, pairs.images, pairs.caption_to_image_index, FIRST_WORD_ID + WORDS)
    torch.testing.assert_close(words, torch.cat([torch.zeros(FIRST_WORD_ID, 16), expected]))


def test_only_most_frequent_ngrams_are_fitted(monkeypatch):
    monkeypatch.setattr(cca, "MAX_NGRAMS", 2)
    tokens = torch.tensor([[5, 3, EOS_TOKEN_ID], [5, 4, EOS_TOKEN_ID], [5, 3, EOS_TOKEN_ID]])
    words, _ = regress_on_ngrams(tokens, torch.ones(3, 4), torch.arange(3), 6)
    assert words.any(1).tolist() == [False, False, False, True, False, True]


def test_projection_recovers_word_embeddings():
    projection, new = (
        fit_projections(make_synthetic_pairs(400, seed=1), FIRST_WORD_ID + WORDS)[-1],
        make_synthetic_pairs(30, seed=2),
    )
    images, texts = projection.transform_images(new.images), projection.transform_texts(new.texts, new.input_ids)
    assert images.shape == texts.shape == (30, 16)
    torch.testing.assert_close(torch.cat([images, texts]).norm(dim=1), torch.ones(60))
    assert ((images @ texts.T).argmax(0) == torch.arange(30)).float().mean() > 0.8
    torch.testing.assert_close(projection.transform_texts(new.texts[:1], new.input_ids[:1]), texts[:1])


def test_statistics_supply_what_embeddings_lack():
    def move_signal_to_statistics(pairs):
        dead_channel = torch.zeros(len(pairs.images), 1)
        return pairs._replace(images=torch.cat([pairs.texts.flip(0), pairs.images, dead_channel], 1))

    train, new = (move_signal_to_statistics(make_synthetic_pairs(count, count)) for count in (3000, 30))
    plain, extended, _ = fit_projections(train, FIRST_WORD_ID + WORDS)
    [expected] = fit_projections(train._replace(images=train.images[:, :16]), FIRST_WORD_ID + WORDS)
    plain_scores, extended_scores, expected_scores = (
        projection.project_images(new.images) @ projection.project_texts(new.texts, new.input_ids).T
        for projection in (plain, extended, expected)
    )
    assert (plain.uses_statistics, extended.uses_statistics) == (False, True)
    torch.testing.assert_close(plain_scores, expected_scores, atol=1e-3, rtol=0)
    assert (plain_scores.argmax(0) == torch.arange(30)).float().mean() < 0.2
    assert (extended_scores.argmax(0) == torch.arange(30)).float().mean() > 0.8


@pytest.mark.parametrize("row_count", [1, 2, 7, 9])
def test_statistics_match_adaptive_pooling(row_count):
    grid = torch.randn(2, 3, row_count, 4)
    band_means = F.adaptive_avg_pool2d(grid, (3, 1))[..., 0].mT.flatten(1)
    statistics = compute_statistics(grid)
    expected = torch.cat([grid.std((2, 3), correction=0), band_means], 1)
    torch.testing.assert_close(statistics * statistics.abs(), expected)


@pytest.mark.parametrize("size", [8, 128])
def test_color_histograms_give_each_colors_fraction_of_the_image_and_of_its_center(size):
    image = torch.tensor([1.0, -1, -1]).view(1, 3, 1, 1).repeat(1, 1, size, size)
    image[:, :, : size // 4] = torch.tensor([-1, -1, 0.8]).view(3, 1, 1)  # midway between the last two blue bins
    expected = torch.zeros(2, 6, 6, 6)
    expected[:, 5, 0, 0] = torch.tensor([0.75, 1])
    expected[0, 0, 0, 4:] = 0.125
    torch.testing.assert_close(compute_color_histograms(image)[0] ** 4, expected.flatten(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("scores", "expected_index"), [((1, 2, 3, 2), 1), ((1, 2, 3, 4), 2), ((1, 3, 2, 2), 0), ((1, 2, 2, 2), 0)]
)
def test_validation_selects_the_statistics_and_their_ridge(run_cli, tiny, monkeypatch, scores, expected_index):
    evaluated = []

    def record_projection(projection, *_):
        evaluated.append(projection)
        return scores[len(evaluated) - 1]

    monkeypatch.setattr(callback, "evaluate_projection", record_projection)
    run_cli(*tiny, "--trainer.max_steps=2", "--model.refit=true")
    model = clipmini.load("last")
    is_stored = [model.clip.cca.image_projection.equal(candidate.image_projection) for candidate in evaluated[1:]]
    assert is_stored == [index == expected_index for index in range(3)]
    assert model.clip.cca.uses_statistics == (expected_index > 0)
    assert model.encode_images([np.zeros((16, 16, 3), np.uint8)]).shape == (1, 16)


def test_bigrams_distinguish_word_order():
    torch.manual_seed(0)
    tokens = torch.tensor([[3, 4, EOS_TOKEN_ID, PAD_TOKEN_ID], [4, 3, EOS_TOKEN_ID, PAD_TOKEN_ID]]).repeat(20, 1)
    images = F.normalize(torch.eye(2, 8).repeat(20, 1) + 0.1 * torch.randn(40, 8))
    texts = F.normalize(torch.ones(40, 8))
    projection = fit_projections(EmbeddedPairs(images, texts, tokens, torch.arange(40)), 6)[-1]
    assert projection.get_ngram_ids(torch.tensor([[3, 4, 3, 5, EOS_TOKEN_ID]])).tolist() == [
        [3, 4, 3, 5, EOS_TOKEN_ID, 0, 6, 7, 0, 0]
    ]
    assert (projection.transform_images(images) @ projection.transform_texts(texts[:2], tokens[:2]).T).argmax(
        1
    ).tolist() == [0, 1] * 20


def test_dot_product_subtracts_both_hubness_penalties():
    projection, new = (
        fit_projections(make_synthetic_pairs(400, seed=1), FIRST_WORD_ID + WORDS)[-1],
        make_synthetic_pairs(30, seed=2),
    )
    images, texts = projection.project_images(new.images), projection.project_texts(new.texts, new.input_ids)
    penalties = (
        compute_hubness(images, projection.text_centroids)
        + compute_hubness(texts, projection.image_centroids).T
        - projection.mean_hubness.sum()
    )
    actual = [projection.transform_images(new.images), projection.transform_texts(new.texts, new.input_ids)]
    actual = [
        actual[0] * BIAS_COORDINATE / actual[0][:, -1:],
        actual[1] * BIAS_COORDINATE / actual[1][:, -2:-1],
    ]  # undoes the normalization
    assert penalties.abs().max() > 0.1
    torch.testing.assert_close(actual[0] @ actual[1].T, images @ texts.T - penalties)


def test_no_centroid_equals_one_sample():
    torch.manual_seed(0)
    embeddings = F.normalize(torch.cat([torch.randn(1, 64), 3 + torch.randn(200, 64)]))  # the first is an outlier
    assert (compute_centroids(embeddings) @ embeddings.T).max() < 0.999


def test_collapsed_model_gives_finite_embeddings():
    pairs = make_synthetic_pairs(2, seed=1)._replace(images=torch.ones(2, 16) / 4, texts=torch.ones(2, 16) / 4)
    projection = fit_projections(pairs, FIRST_WORD_ID + WORDS)[-1]
    assert (
        projection.transform_images(pairs.images).isfinite().all()
        and projection.transform_texts(pairs.texts, pairs.input_ids).isfinite().all()
    )


def test_helpful_projection_is_kept_and_loaded(run_cli, tiny, image_directory):
    run_cli(*tiny, "--trainer.max_steps=2", "--trainer.default_root_dir=plain")
    output = run_cli(*tiny, "--trainer.max_steps=2", "--model.refit=true").err
    best = find_checkpoint(".", "best")
    assert "so it is kept" in output and has_projection(best) and has_projection(find_checkpoint("."))
    assert read_curve(best, "val/rsum")[-1][1] > read_curve(find_checkpoint("plain"), "val/rsum")[-1][1]
    assert read_curve(best, "train/loss") == read_curve(find_checkpoint("plain"), "train/loss")

    run_cli("predict", "--ckpt_path", best, "--split=val", "--output=val.npz")
    predicted, model = np.load("val.npz"), clipmini.load(best)
    texts = model.encode_texts(load_splits(image_directory).val.captions)
    np.testing.assert_allclose(texts, predicted["text_embeddings"], atol=1e-5)


def test_unhelpful_projection_is_discarded(run_cli, tiny, monkeypatch):
    def fit_zero_projections(*args):
        projections = fit_projections(*args)
        for projection in projections:
            projection.image_projection.zero_()
        return projections

    monkeypatch.setattr(callback, "fit_projections", fit_zero_projections)
    assert "so it is discarded" in run_cli(*tiny, "--model.refit=true").err
    assert not has_projection(find_checkpoint("."))


def test_resumed_run_has_same_projection(run_cli, tiny, run_interrupted, keep_projection):
    run_cli(*tiny, "--model.refit=true", "--trainer.default_root_dir=whole")
    run_interrupted(3, *tiny, "--model.refit=true")
    assert not has_projection(find_checkpoint("."))
    run_cli("fit", "--ckpt_path=last")
    assert has_projection(find_checkpoint("."))
    assert_same_run(".", "whole")


def test_further_training_discards_projection(run_cli, tiny, keep_projection):
    for root, refit in (("plain", "false"), ("refitted", "true")):
        run_cli(*tiny, "--trainer.max_steps=4", f"--model.refit={refit}", f"--trainer.default_root_dir={root}")
        run_cli("fit", "--ckpt_path", find_checkpoint(root), "--trainer.max_steps=8", "--model.refit=false")
    assert_same_checkpoint(find_checkpoint("plain"), find_checkpoint("refitted"))


def test_init_from_with_new_vocabulary_discards_projection(run_cli, tiny, keep_projection):
    run_cli(*tiny, "--model.refit=true", "--trainer.default_root_dir=first")
    run_cli("fit", "--init_from", find_checkpoint("first"), "--data.source=shapes", "--trainer.max_steps=2")
    assert not has_projection(find_checkpoint("."))


def test_early_stopping_validates_with_projection(run_cli, tiny, keep_projection):
    run_cli(*tiny, "--model.refit=true", "--early_stopping=1", "--model.lr=0", "--trainer.max_steps=40")
    last = Checkpoint.read(find_checkpoint("."))
    assert last.step < 40 and has_projection(last.path) and has_projection(find_checkpoint(".", "best"))


def test_projection_is_skipped_with_text_backbone(run_cli, tiny, encoders):
    assert "refit is skipped" in run_cli(*tiny, "--model.refit=true", f"--model.text.pretrained={encoders['text']}").err


@pytest.mark.parametrize("kind", ["clipmini", "onnx"])
def test_export_includes_projection(run_cli, tiny, keep_projection, kind):
    run_cli(*tiny, "--model.refit=true")
    run_cli("export", "--ckpt_path=last", "--output=out", f"--format={kind}")  # which verifies the embeddings
    assert Path("out/README.md").exists()
