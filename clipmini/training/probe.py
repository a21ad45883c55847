"""Fitting the text head to cached image embeddings, which costs little and acts as a linear probe.

Adapting the image tower from there is much faster than from zero-shot, and distorts its features less (LP-FT, Kumar et
al. 2022).
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import trange

from clipmini.data.augmentation import Augmentation
from clipmini.data.batches import ModelInputs, Step
from clipmini.data.datamodule import ClipData
from clipmini.evaluation.classification import Z_95, Classification
from clipmini.evaluation.retrieval import Retrieval
from clipmini.model.clip import CLIP, run_tower
from clipmini.training.metrics import classify_embeddings
from clipmini.training.selection import is_near_peak

BATCH_SIZE, VALIDATION_COUNT = 256, 10
LABEL_LR_SCALE = 4  # a few class names have far to move, and many images to guide each
SYMMETRIES: dict[str, Callable[[Tensor], Tensor]] = {
    "flip": lambda images: images.flip(2),
    "rotate": lambda images: images.rot90(1, (1, 2)),
}
MIN_SYMMETRY_IMAGES, MAX_SYMMETRY_IMAGES = 30, 128
MIN_SYMMETRY_ACCURACY = 0.7


def fit_text_head(module: Any, data: ClipData, train_images: Tensor, val_images: Tensor) -> tuple[float, float]:
    """Train the text tower on (N, D) image features, and keep its best weights, which may be the initial ones.

    Returns:
        The validation score before and after: balanced accuracy for labeled data, and otherwise the recall sum.
    """
    tower, step_count = module.clip.text_tower, module.hparams["probe_steps"]
    batches = data.build_train_batches()
    batches = replace(
        batches,
        inputs=ModelInputs(train_images, batches.inputs.texts),
        batch_size=min(BATCH_SIZE, len(batches)),
        text_batch_size=batches.text_batch_size or BATCH_SIZE,
        augment=Augmentation(),
        rank=0,
        world_size=1,
    )
    optimizer = torch.optim.Adam([p for p in tower.parameters() if p.requires_grad], betas=(0.9, 0.99), fused=True)
    peak_lr = module.hparams["lr"] * (LABEL_LR_SCALE if data.caption_template else 1)
    initial_score, _ = score_validation(module.clip, data, val_images)
    peak_score, best = initial_score, (initial_score, copy.deepcopy(tower.state_dict()))
    for step in trange(step_count, desc="Fitting the text head", delay=1, leave=False, disable=None):
        lr_factor = module.optimizer_config.get_lr_factor(step, step_count)
        optimizer.param_groups[0]["lr"] = peak_lr * lr_factor
        loss, _ = module.compute_loss(batches[Step(step, step_count)], run_tower)
        loss.backward()
        optimizer.step()
        module.zero_grad()
        if (step_count - step - 1) % max(1, step_count // VALIDATION_COUNT) == 0:
            score, noise = score_validation(module.clip, data, val_images)
            peak_score = max(peak_score, score)
            if is_near_peak(score, peak_score, noise):
                best = score, copy.deepcopy(tower.state_dict())
    tower.load_state_dict(best[1])
    return initial_score, best[0]


@torch.no_grad()
def score_validation(clip: CLIP, data: ClipData, features: Tensor) -> tuple[float, float]:
    """Return the selection metric for the validation images' `features`, and the difference that counts as noise."""
    split = data.splits.val
    if data.caption_template:
        classification = _classify_features(clip, data, features, np.arange(len(split)))
        return classification.compute_metrics()["balanced_acc"], classification.estimate_noise()
    texts, pairs = clip.encode_texts(data.get_inputs("val").texts[range(len(split.captions))]).cpu(), split.eval_pairs
    indices = torch.from_numpy(pairs.caption_to_image_index)
    retrieval = Retrieval(clip.encode_images(features).cpu(), texts, indices, pairs.image_ids, pairs.caption_ids)
    return retrieval.compute_recall_sum(), 0


@torch.no_grad()
def find_symmetries(clip: CLIP, data: ClipData, val_features: Tensor) -> list[str]:
    """Return the augmentations set to `auto` under which the probe still recognizes the validation images' classes."""
    names = [name for name in SYMMETRIES if getattr(data.augment, name) == "auto"]
    split = data.splits.val
    if not (names and data.caption_template and len(split) >= MIN_SYMMETRY_IMAGES):
        return []
    indices = np.random.default_rng(0).permutation(len(split))[:MAX_SYMMETRY_IMAGES]
    original = _classify_features(clip, data, val_features[indices.tolist()], indices)
    pixels = split.get_pixels(clip.image_tower.preprocessing)[indices]

    def is_symmetry(name: str) -> bool:
        features = clip.image_tower.prepare_all(SYMMETRIES[name](pixels), f"Testing whether to {name} images")
        return preserves_classes(original, _classify_features(clip, data, features[range(len(indices))], indices))

    is_accurate = original.is_correct.float().mean() >= MIN_SYMMETRY_ACCURACY  # otherwise a drop would not show
    return list(filter(is_symmetry, names)) if is_accurate else []


def preserves_classes(original: Classification, transformed: Classification) -> bool:
    """Return whether the margins do not fall significantly, and no class with two correct images loses them all."""
    before, after = ((result.targets & result.is_correct[:, None]).sum(0) for result in (original, transformed))
    drops = original.margins - transformed.margins
    is_significant = drops.mean() > Z_95 * drops.std() / len(drops) ** 0.5
    return not (is_significant or ((before >= 2) & (after == 0)).any())


def _classify_features(clip: CLIP, data: ClipData, features: Tensor, indices: np.ndarray) -> Classification:
    classes = data.dataset.get_classes()
    assert classes
    return classify_embeddings(
        clip, clip.encode_images(features).cpu(), data.splits.val.select(indices.tolist()), classes
    )
