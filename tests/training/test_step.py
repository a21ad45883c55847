import math

import pytest
import torch

from clipmini.data.batches import TrainBatch
from clipmini.training.module import ClipModule


def compute_reference_loss(images, texts, image_names, captions, mixup_lambda, scale):
    """Compute InfoNCE from its definition. `texts[j][k]` embeds `captions[j][k]`, the k-th caption of image j."""
    size, slots = len(images), len(captions[0])

    def is_positive(i, j, k):
        return image_names[i] == image_names[j] or captions[j][k] in captions[i]

    def choice(options):
        total_weight, total_odds = sum(w for w, _ in options), sum(math.exp(logit) for _, logit in options)
        return -sum(w / total_weight * math.log(math.exp(logit) / total_odds) for w, logit in options)

    losses = []
    for k in range(slots):
        weight = [
            [(1 - mixup_lambda) * is_positive(i, j, k) + mixup_lambda * is_positive(i - 1, j, k) for j in range(size)]
            for i in range(size)
        ]
        logit = [[scale * float(images[i] @ texts[j][k]) for j in range(size)] for i in range(size)]
        losses += [choice([(weight[i][j], logit[i][j]) for j in range(size)]) for i in range(size)]
        losses += [choice([(weight[i][j], logit[i][j]) for i in range(size)]) for j in range(size)]
    return sum(losses) / len(losses)


@pytest.mark.parametrize("mixup_lambda", [0.0, 0.3])
@torch.no_grad()
def test_step_loss_matches_reference_with_duplicates_and_mixup(shapes_model, mixup_lambda):
    module = ClipModule.load_from_checkpoint(shapes_model, map_location="cpu")
    clip = module.clip
    image_names = [0, 1, 1, 3, 4]
    captions = [["red", "top"], ["blue", "left"], ["pink", "circle"], ["top", "square"], ["cyan", "blue"]]
    flat = [caption for pair in captions for caption in pair]
    pixels = torch.randint(256, (5, 32, 32, 3), generator=torch.Generator().manual_seed(0))
    caption_ids = torch.tensor([[flat.index(caption) for caption in pair] for pair in captions]).T
    batch = TrainBatch(pixels, clip.text_tower.prepare(flat), torch.tensor(image_names), caption_ids, mixup_lambda)

    texts = [clip.encode_texts(clip.text_tower.prepare(pair)) for pair in captions]
    expected = compute_reference_loss(
        clip.encode_images(pixels), texts, image_names, captions, mixup_lambda, clip.scale.item()
    )
    assert module.compute_loss(batch)[0].item() == pytest.approx(expected, rel=1e-5)
