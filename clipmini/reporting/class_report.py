"""The report's section on labeled data: per-class accuracy, the confusion matrix, and likely label errors."""

from dataclasses import dataclass
from typing import Any

import torch

from clipmini.data.dataset import CaptionDataset
from clipmini.data.labels import ClassSet
from clipmini.data.records import Record
from clipmini.data.split import Split
from clipmini.evaluation.classification import Classification, compute_wilson_interval, rank_label_errors
from clipmini.evaluation.retrieval import Retrieval
from clipmini.evaluation.splits import classify_split
from clipmini.inference.encoder import Encoder
from clipmini.reporting.summaries import get_image_name


@dataclass
class ClassReport:
    """`label_errors` has each suspect record with its suggested class, most suspect first."""

    classification: Classification
    label_errors: list[tuple[Record, str]]

    def to_json(self) -> dict[str, Any]:
        classification = self.classification
        accuracy = classification.compute_metrics()["class_acc"]
        return {
            "classes": classification.classes,
            "interval_95": compute_wilson_interval(accuracy, len(classification.targets)),
            "per_class": classification.list_class_results(),
            "confusion_matrix": classification.compute_confusion_matrix().tolist(),
            "label_errors": [
                {"image": get_image_name(record), "labels": record.labels, "suggested": suggested}
                for record, suggested in self.label_errors
            ],
        }


def build_class_report(
    model: Encoder, dataset: CaptionDataset, classes: ClassSet, split: Split, retrieval: Retrieval
) -> ClassReport:
    """Evaluate `split`, whose embeddings `retrieval` has. Search it and the training images for label errors."""
    trained_hashes = model.checkpoint.provenance.train_hashes.difference(split.hashes)
    trained = dataset.samples.select([i for i, key in enumerate(dataset.samples.hashes) if key in trained_hashes])
    embeddings, records = retrieval.images, [*split.records, *trained.records]
    if len(trained):
        pixels = trained.get_pixels(model.preprocessing)
        embeddings = torch.cat([embeddings, model.encode_pixels(pixels, "Encoding training images")])
    indices, suggestions = rank_label_errors(embeddings, classes.build_targets(records))
    label_errors = [(records[i], classes.names[c]) for i, c in zip(indices.tolist(), suggestions.tolist(), strict=True)]
    return ClassReport(classify_split(model, split, classes, retrieval.images), label_errors)
