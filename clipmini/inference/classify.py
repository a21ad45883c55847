"""Zero-shot classification: each label becomes a prompt, and each image takes the most similar one."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from clipmini.data.labels import PathParts, assign_labels
from clipmini.data.split_names import parse_split_name
from clipmini.errors import require
from clipmini.inference.encoder import Encoder
from clipmini.inference.search import embed_directory, find_trained_files
from clipmini.io.images import ImageInput
from clipmini.io.text import fill_template, normalize_text

log = logging.getLogger(__name__)
DEFAULT_TEMPLATES = ("{}", "a {}", "a photo of a {}")


def classify_images(
    model: Encoder, images: Sequence[ImageInput] | Tensor, labels: Sequence[str], templates: Sequence[str] | None = None
) -> Tensor:
    """Return (images, labels) probabilities: a softmax or, if the sigmoid loss trained the model, independent ones.

    Args:
        model: The result of `clipmini.load`.
        images: Paths, Pillow images or NumPy arrays, or a tensor of their embeddings.
        labels: The class names. Those of the training data, if any, are in `model.checkpoint.classes`.
        templates: Prompts with `{}` for the label, whose embeddings are averaged. Defaults to the run's
            `caption_template`, or else to those of `DEFAULT_TEMPLATES` whose words the model knows.
    """
    return model.clip.compute_probabilities(_compute_class_logits(model, images, labels, templates)).cpu()


def _compute_class_logits(
    model: Encoder, images: Sequence[ImageInput] | Tensor, labels: Sequence[str], templates: Sequence[str] | None
) -> Tensor:
    require(
        len(set(labels)) == len(labels) > 1, f"The labels are {list(labels)}, but must be two or more distinct ones."
    )
    if templates is None:
        run_template = model.checkpoint.caption_template
        templates = (
            [run_template] if run_template else [t for t in DEFAULT_TEMPLATES if not model.find_unknown_words(t)]
        )
    for label in labels:
        model.require_known_word(label)
    for template in templates:
        model.clip.text_tower.require_distinct_labels({label: fill_template(template, label) for label in labels})
    if warning := model.describe_unknown_words(" ".join([*labels, *templates])):
        log.warning(warning)
    prompts = model.encode_texts([fill_template(template, label) for label in labels for template in templates])
    class_embeddings = F.normalize(prompts.unflatten(0, (len(labels), -1)).mean(1)).to(model.device)
    image_embeddings = images if isinstance(images, Tensor) else model.encode_images(images)
    return model.clip.compute_logits(image_embeddings.to(model.device), class_embeddings)


def classify_directory(
    model: Encoder, root: Path, labels: list[str] | None = None, templates: list[str] | None = None
) -> dict[str, Any]:
    """Return the output of `clipmini classify --json` for the images under `root`.

    An image whose directory names a label counts towards the accuracy, unless the model has trained on it.
    """
    paths, embeddings, _ = embed_directory(model, root, for_search=False)
    directories = [_get_class_path(Path(path), root) for path in paths]
    directory_labels = assign_labels(directories, model.checkpoint.read_options.label_depth)
    labels = labels or _select_default_labels(model, sorted(set(filter(None, directory_labels.values()))))
    require(labels, f"The images in {root} are not in class directories. Name the classes, as in --labels dog cat.")
    logits = _compute_class_logits(model, embeddings.read_all(), labels, templates).cpu()
    predictions, probabilities = logits.argmax(1).tolist(), model.clip.compute_probabilities(logits)  # sigmoids can tie
    labels_by_key = _index_labels(labels)

    def find_true_label(parts: PathParts) -> str | None:
        names = [*(" ".join(parts[start:]) for start in range(len(parts))), directory_labels[parts]]
        return next(filter(None, (labels_by_key.get(_normalize_label(name)) for name in names)), None)

    results: list[dict[str, Any]] = [
        {
            "image": path,
            "label": labels[prediction],
            "true_label": find_true_label(parts),
            "probabilities": dict(zip(labels, row.tolist(), strict=True)),
        }
        for path, parts, prediction, row in zip(paths, directories, predictions, probabilities, strict=True)
    ]
    scored = [result for result in results if result["true_label"]]
    if scored and model.checkpoint.provenance.train_hashes:
        is_trained = find_trained_files(model, root, [Path(result["image"]) for result in scored])
        scored = [result for result, is_excluded in zip(scored, is_trained, strict=True) if not is_excluded]
        if any(is_trained):
            log.warning(f"The accuracy excludes {sum(is_trained):,} images that the model trained on.")
    accuracy = sum(result["label"] == result["true_label"] for result in scored) / len(scored) if scored else None
    return {"accuracy": accuracy, "scored_images": len(scored), "results": results}


def _get_class_path(image_path: Path, root: Path) -> PathParts:
    """Return the directories from `root` to `image_path`, without a leading split directory."""
    parts = () if image_path == root else image_path.parent.relative_to(root).parts
    return parts[1:] if len(parts) > 1 and parse_split_name(parts[0]) else parts


def _select_default_labels(model: Encoder, directory_labels: list[str]) -> list[str]:
    """Return the training classes, unless the directories name several others that are in the model's vocabulary."""
    classes = _index_labels(model.checkpoint.classes)
    new_labels = [label for label in directory_labels if _normalize_label(label) not in classes]
    are_usable = len(directory_labels) > 1 and new_labels and not any(map(model.find_unknown_words, new_labels))
    if not classes or are_usable:
        return directory_labels
    log.info(f"Choosing among the {len(classes)} classes that the model was trained on; --labels gives others.")
    spellings = classes | _index_labels(directory_labels)  # a directory's spelling is the user's own
    return [spellings[key] for key in classes]


def _index_labels(labels: Iterable[str]) -> dict[str, str]:
    return {_normalize_label(label): label for label in labels}


def _normalize_label(label: str) -> str:
    return normalize_text(label.replace("_", " ")).casefold()
