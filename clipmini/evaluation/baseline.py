"""A paired comparison of a fine-tuned model with its zero-shot base model."""

import math
from dataclasses import dataclass, replace

import torch

from clipmini.checkpoint.checkpoint import Checkpoint
from clipmini.data.labels import ClassSet
from clipmini.data.split import Split
from clipmini.evaluation.classification import Z_95, Classification
from clipmini.evaluation.retrieval import RECALL_SUM_KS, Retrieval
from clipmini.evaluation.splits import classify_split, embed_split
from clipmini.inference.encoder import Encoder


@dataclass
class BaselineComparison:
    """The `metric` before and after training, and the 95% interval of the change. metrics.json has these fields."""

    metric: str
    answer: str
    before: float | None
    after: float | None
    interval_95: tuple[float, float] | None
    sentence: str


def compare_with_baseline(model: Encoder, split: Split, classes: ClassSet | None = None) -> BaselineComparison:
    """Compare `model` with its base by recall sum or, given `classes`, by accuracy.

    `split` should not be the one that selected the checkpoint.
    """
    architecture = replace(model.checkpoint.architecture, lora_rank=0, lora_depth=None)
    metric = "class_acc" if classes else "rsum"
    base_checkpoint = Checkpoint.from_pretrained(str(architecture.pretrained), architecture)
    base_model = Encoder(base_checkpoint, str(model.device), precision=model.precision)
    before, after = embed_split(base_model, split), embed_split(model, split)
    if not after.has_negatives:
        sentence = "Did training help? Unknown: every test image has the same captions, so there is nothing to rank."
        return BaselineComparison(metric, "unknown", None, None, None, sentence)

    if classes:
        old = classify_split(base_model, split, classes, before.images)
        new = classify_split(model, split, classes, after.images)
        old_metrics, new_metrics = old.compute_metrics(), new.compute_metrics()
        old_score, new_score, (low, high) = (
            old_metrics[metric],
            new_metrics[metric],
            compute_accuracy_interval(old, new),
        )
        main_result = f"accuracy went from {old_score:.1%} to {new_score:.1%}"
        other_result = f"balanced accuracy from {old_metrics['balanced_acc']:.1%} to {new_metrics['balanced_acc']:.1%}"
    else:
        old_score, new_score = before.compute_recall_sum(), after.compute_recall_sum()
        margin = Z_95 * compute_paired_standard_error(before, after)
        low, high = new_score - old_score - margin, new_score - old_score + margin
        main_result = f"the recall sum went from {100 * old_score:.1f} to {100 * new_score:.1f} of 600"
        other_result = f"image-to-text R@1 from {before.i2t.compute_recall(1):.1%} to {after.i2t.compute_recall(1):.1%}"

    if low > 0:
        answer, summary = "yes", "Yes"
    elif high < 0:
        answer, summary = "no", "No, it did harm"
    else:
        answer, summary = "no", "No, not measurably"
    images = f"{len(split):,} test images"
    if split.name == "val":
        images = f"the {len(split):,} validation images, which favor the checkpoint since they selected it,"
    sentence = (
        f"Did training help? {summary}: on {images} {main_result}, a change of {100 * (new_score - old_score):+.1f} "
        f"(95% interval {100 * low:+.1f} to {100 * high:+.1f}), and {other_result}."
    )
    return BaselineComparison(metric, answer, old_score, new_score, (low, high), sentence)


def compute_accuracy_interval(before: Classification, after: Classification) -> tuple[float, float]:
    """Return the 95% interval of the change in accuracy. Bonett and Price's adjustment suits small samples."""
    count = len(before.is_correct) + 2
    gained = ((after.is_correct & ~before.is_correct).sum().item() + 1) / count
    lost = ((before.is_correct & ~after.is_correct).sum().item() + 1) / count
    margin = Z_95 * math.sqrt((gained + lost - (gained - lost) ** 2) / count)
    return max(-1, gained - lost - margin), min(1, gained - lost + margin)


def compute_paired_standard_error(before: Retrieval, after: Retrieval) -> float:
    """Return the standard error of the change in recall sum. An image and its captions form one cluster."""
    image_count = len(before.i2t.queries)
    text_to_image = torch.zeros(len(before.t2i.queries), dtype=torch.long)
    text_to_image.scatter_reduce_(0, before.t2i.positives[:, 0], before.t2i.positives[:, 1], "amax")
    residuals = torch.zeros(image_count)
    for name, clusters in (("i2t", torch.arange(image_count)), ("t2i", text_to_image)):
        old_ranks, new_ranks = before.directions[name].ranks, after.directions[name].ranks
        gains = torch.stack([(new_ranks <= k).float() - (old_ranks <= k).float() for k in RECALL_SUM_KS]).sum(0)
        residuals.index_add_(0, clusters, (gains - gains.mean()) / len(gains))
    return (residuals.square().sum() * image_count / (image_count - 1)).sqrt().item()
