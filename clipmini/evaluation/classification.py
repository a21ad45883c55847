"""Classification metrics, as pure functions of embeddings and labels."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

Z_95 = 1.96
LABEL_ERROR_RIDGE = 0.05  # relative to the embeddings' total variance per sample


@dataclass
class Classification:
    """Each image predicts its most similar class. With several labels, predicting any of them is correct.

    Attributes:
        similarities: (N, C) of the image embeddings to the classes' text embeddings.
        targets: (N, C) boolean mask of the labels.
    """

    classes: list[str]
    similarities: Tensor
    targets: Tensor

    @cached_property
    def margins(self) -> Tensor:
        """The (N,) similarity to the best label, minus that to the best other class."""
        return _compute_margins(self.similarities, self.targets)

    @property
    def is_correct(self) -> Tensor:
        """An (N,) mask. A tie with a wrong class counts against the model."""
        return self.margins > 0

    @property
    def support(self) -> Tensor:
        """The (C,) number of images in each class."""
        return self.targets.sum(0)

    def compute_class_accuracies(self) -> Tensor:
        """Return (C,) accuracies, which are NaN for a class with no images."""
        return (self.targets & self.is_correct[:, None]).sum(0) / self.support

    def compute_metrics(self) -> dict[str, float]:
        accuracy = self.is_correct.sum().item() / len(self.is_correct)
        return {"class_acc": accuracy, "balanced_acc": self.compute_class_accuracies().nanmean().item()}

    def compute_confusion_matrix(self) -> Tensor:
        """Return (true, predicted) counts. An image with several labels counts for the most similar one."""
        true_classes = self.similarities.masked_fill(~self.targets, -torch.inf).argmax(1)
        wrong_classes = self.similarities.masked_fill(self.targets, -torch.inf).argmax(1)
        predictions, class_count = true_classes.where(self.is_correct, wrong_classes), len(self.classes)
        return (true_classes * class_count + predictions).bincount(minlength=class_count**2).view(class_count, -1)

    def list_class_results(self) -> list[dict[str, str | int | float | None]]:
        """Return each evaluated class's size, accuracy and most frequent wrong prediction, least accurate first."""
        error_counts, wrong_classes = self.compute_confusion_matrix().fill_diagonal_(0).max(1)
        accuracies = self.compute_class_accuracies()
        return [
            {
                "class": self.classes[index],
                "images": int(self.support[index]),
                "accuracy": accuracies[index].item(),
                "confused_with": self.classes[wrong_classes[index]] if error_counts[index] else None,
                "confused_count": int(error_counts[index]),
            }
            for index in accuracies.argsort(stable=True).tolist()
            if self.support[index]
        ]

    def estimate_noise(self) -> float:
        """Return the standard error of the balanced accuracy, or the effect of two images if that is larger."""
        support = self.support[self.support > 0]
        effective_count = len(support) ** 2 / (1 / support).sum().item()
        accuracy = self.compute_metrics()["balanced_acc"]
        return max(math.sqrt(accuracy * (1 - accuracy) / effective_count), 2 / len(self.is_correct))


def _compute_margins(scores: Tensor, targets: Tensor) -> Tensor:
    """Return each row's highest score among its labels, minus its highest among the other classes."""
    return scores.masked_fill(~targets, -torch.inf).amax(1) - scores.masked_fill(targets, -torch.inf).amax(1)


def rank_label_errors(embeddings: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the images whose labels the other images contradict, most suspect first, and a suggested class for each.

    A model can memorize a wrong training label, so its own prediction is not used. The prediction is that of a ridge
    regression from the (N, D) `embeddings` to the (N, C) `targets` that leaves the image out, which has a closed form.
    """
    centered = (embeddings - embeddings.mean(0)).double()
    features = F.pad(centered / centered.square().sum(1).mean().sqrt().clamp(min=1e-8), (0, 1), value=1)
    ridge = LABEL_ERROR_RIDGE * math.sqrt(len(features)) * torch.eye(features.shape[1])
    projection = torch.linalg.solve(features.T @ features + ridge, features.T)  # (D + 1, N)
    leverage = (features * projection.T).sum(1, keepdim=True)
    scores = (features @ (projection @ targets.double()) - leverage * targets) / (1 - leverage)
    margins = _compute_margins(scores, targets)
    indices = margins.argsort(stable=True)[: int((margins < 0).sum())]
    return indices, scores[indices].argmax(1)


def compute_wilson_interval(proportion: float, trial_count: int) -> tuple[float, float]:
    """Return the 95% Wilson score interval of a binomial `proportion`."""
    correction = Z_95**2 / trial_count
    center = proportion + correction / 2
    margin = Z_95 * math.sqrt((proportion * (1 - proportion) + correction / 4) / trial_count)
    return max(0, (center - margin) / (1 + correction)), min(1, (center + margin) / (1 + correction))
