"""The tables of metrics that `fit`, `validate` and `test` print."""

from collections import Counter
from collections.abc import Mapping

from clipmini.cli.terminal import format_table
from clipmini.evaluation.classification import Classification, compute_wilson_interval
from clipmini.evaluation.retrieval import RECALL_KS, Retrieval

DIRECTION_TITLES = {"i2t": "image to text", "t2i": "text to image"}
MAX_MATRIX_CLASSES = 20  # a wider matrix would wrap in a terminal
LISTED_CONFUSION_COUNT = 2


def format_metrics(metrics: Mapping[str, float], retrieval: Retrieval, prefix: str, split_name: str) -> str:
    """Format `metrics` beside the chance levels of `retrieval`. `prefix` is that of their logged names."""
    if not retrieval.has_negatives:
        return "Every evaluated image has the same captions, so there are no scores."
    rows = []
    for name, direction in retrieval.directions.items():
        recalls = [f"{metrics[f'{name}_r{k}']:.1%}" for k in RECALL_KS]
        median_rank = f"{metrics[f'{name}_median_rank']:g}"
        rows.append([DIRECTION_TITLES[name], f"{len(direction.gallery):,}", *recalls, median_rank])
        rows.append(["by chance", "", *(f"{direction.compute_chance_recall(k):.1%}" for k in RECALL_KS), ""])
    headers = [f"{split_name} split", "gallery", *(f"R@{k}" for k in RECALL_KS), "median rank"]
    lines = [
        format_table(rows, headers, colalign=["left", *["right"] * (len(headers) - 1)]),
        f"Recall sum {100 * metrics['rsum']:.1f} of 600",
        f"{prefix}/rsum {metrics['rsum']:.4f}   {prefix}/loss {metrics['loss']:.4f}   "
        f"{prefix}/acc {metrics['acc']:.4f} in groups of {retrieval.group_size}",
        f"{prefix}/swap_acc {metrics['swap_acc']:.4f}; a bag of words gets 0.5" if "swap_acc" in metrics else "",
        retrieval.describe_chance_result(metrics),
    ]
    return "\n".join(filter(None, lines))


def format_accuracy(metrics: Mapping[str, float], classification: Classification, prefix: str) -> str:
    accuracy, image_count = metrics["class_acc"], len(classification.targets)
    low, high = compute_wilson_interval(accuracy, image_count)
    return (
        f"Accuracy {accuracy:.1%} (95% interval {low:.1%} to {high:.1%}) on {image_count:,} images, among "
        f"{len(classification.classes):,} classes\n"
        f"{prefix}/class_acc {accuracy:.4f}   {prefix}/balanced_acc {metrics['balanced_acc']:.4f}"
    )


def format_class_results(classification: Classification) -> str:
    """Return the per-class accuracies, followed by the confusion matrix if it fits a terminal."""
    classes, matrix = classification.classes, classification.compute_confusion_matrix()
    rows = []
    for result in classification.list_class_results():
        index = classes.index(str(result["class"]))
        errors = Counter(dict(zip(classes, matrix[index].tolist(), strict=True)))
        del errors[classes[index]]
        most_common = errors.most_common(LISTED_CONFUSION_COUNT)
        predictions = ", ".join(f"{name} ({count})" for name, count in most_common if count)
        rows.append([result["class"], result["images"], f"{result['accuracy']:.1%}", predictions])
    headers = ["class", "images", "accuracy", "most often mistaken for"]
    tables = [format_table(rows, headers, colalign=["left", "right", "right"])]
    if len(classes) <= MAX_MATRIX_CLASSES:
        numbers = [str(number) for number in range(1, len(classes) + 1)]
        cells = [
            [number, name, *(count or "." for count in row)]
            for number, name, row in zip(numbers, classes, matrix.tolist(), strict=True)
        ]
        tables.append(
            format_table(
                cells,
                ["", "confusion matrix: true \\ predicted", *numbers],
                colalign=["right", "left", *["right"] * len(classes)],
            )
        )
    return "\n\n".join(tables)
