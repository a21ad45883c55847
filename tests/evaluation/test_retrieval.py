import importlib.util

import pytest
import torch
import torch.nn.functional as F
from helpers import REPOSITORY
from torchmetrics.retrieval import RetrievalHitRate

from clipmini.data.batches import GroundTruth
from clipmini.errors import ClipminiError
from clipmini.evaluation import retrieval
from clipmini.evaluation.retrieval import Retrieval
from clipmini.training.metrics import RetrievalMetric

SCALE = torch.tensor(10.0)


def make_noisy_split(count, captions=5):
    torch.manual_seed(0)
    images = F.normalize(torch.randn(count, 16))
    caption_to_image_index = torch.arange(count).repeat_interleave(captions)
    texts = F.normalize(images[caption_to_image_index] + 0.5 * torch.randn(len(caption_to_image_index), 16))
    return images, texts, caption_to_image_index, torch.arange(count), torch.arange(len(caption_to_image_index))


def test_ranks_match_known_answers():
    texts = torch.tensor([[0.9, 0.1, 0.0], [0.2, 0.8, 0.0], [0.5, 0.3, 0.4], [0.0, 0.6, 0.7]])
    actual = Retrieval(torch.eye(3), texts, torch.tensor([0, 0, 1, 2]), torch.arange(3), torch.arange(4))
    assert actual.i2t.ranks.tolist() == [1, 3, 1]
    assert actual.t2i.ranks.tolist() == [1, 2, 3, 1]
    assert actual.compute_metrics(SCALE)["t2i_median_rank"] == 1.5
    assert actual.i2t.compute_chance_recall(1) == pytest.approx((2 / 4 + 1 / 4 + 1 / 4) / 3)
    assert actual.i2t.compute_chance_recall(2) == pytest.approx((5 / 6 + 1 / 2 + 1 / 2) / 3)
    assert actual.t2i.compute_chance_recall(10) == 1


@pytest.mark.parametrize("k", [1, 3, 5, 10])
def test_chunked_recall_matches_torchmetrics_hit_rate(k, monkeypatch):
    monkeypatch.setattr(retrieval, "MAX_SCORES_PER_CHUNK", 1000)
    images, texts, caption_to_image_index, *ids = make_noisy_split(40)
    scores = Retrieval(images, texts, caption_to_image_index, *ids).compute_metrics(SCALE)
    similarity, positive_mask = images @ texts.T + 2, torch.arange(40)[:, None] == caption_to_image_index
    for name, (actual, expected) in {
        "i2t": (similarity, positive_mask),
        "t2i": (similarity.T, positive_mask.T),
    }.items():
        queries = torch.arange(len(actual))[:, None].expand_as(actual)
        assert scores[f"{name}_r{k}"] == pytest.approx(RetrievalHitRate(top_k=k)(actual, expected, queries).item())


def test_metrics_match_reference_scorer():
    spec = importlib.util.spec_from_file_location("scorer", REPOSITORY / "benchmarks/reference/flickr8k.py")
    spec.loader.exec_module(scorer := importlib.util.module_from_spec(spec))
    split = make_noisy_split(200)
    metrics = Retrieval(*split).compute_metrics(SCALE)
    for name, percent in scorer.compute_metrics(*split[:2]).items():
        assert 100 * metrics[name.removesuffix("64")] == pytest.approx(percent, abs=0.051)


def test_collapsed_embeddings_score_zero_and_nan_raises():
    images, texts, *key = make_noisy_split(30)
    scores = Retrieval(torch.ones_like(images) / 4, torch.ones_like(texts) / 4, *key).compute_metrics(SCALE)
    assert scores["rsum"] == scores["acc"] == 0
    with pytest.raises(ClipminiError, match="not finite"):
        Retrieval(images * torch.nan, texts, *key)


def test_identical_captions_are_one_gallery_item():
    classes = torch.arange(30) % 3
    embeddings = torch.eye(3)[classes]
    actual = Retrieval(embeddings, embeddings, torch.arange(30), torch.arange(30), classes)
    assert len(actual.i2t.gallery) == 3
    assert actual.compute_metrics(SCALE)["rsum"] == 6
    assert actual.compute_metrics(SCALE)["acc"] == 1


def test_metric_ignores_order_and_repeated_indices():
    images, texts, *key = make_noisy_split(20, captions=1)
    metric = RetrievalMetric()
    for rows in (torch.arange(10, 20), torch.arange(12), torch.arange(3)):
        metric.update(images[rows], texts[rows], GroundTruth(rows, rows, rows, rows, rows))
    assert metric.compute().compute_metrics(SCALE) == Retrieval(images, texts, *key).compute_metrics(SCALE)


def test_chance_result_names_likely_cause():
    torch.manual_seed(0)
    rows, random = torch.arange(200), [F.normalize(torch.randn(200, 16)) for _ in range(2)]

    def get_warning(images, texts, caption_ids=rows):
        actual = Retrieval(images, texts, rows, rows, caption_ids)
        return actual.describe_chance_result(actual.compute_metrics(SCALE))

    assert get_warning(random[0], F.normalize(random[0] + 2 * random[1])) == ""
    assert "too few images to learn from" in get_warning(*random)
    assert "nearly equal" in get_warning(F.normalize(1 + random[0] / 100), random[1])
    assert "same captions" in get_warning(*random, caption_ids=0 * rows)
