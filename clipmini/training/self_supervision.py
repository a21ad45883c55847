"""The self-supervised loss (`--model.self_supervision`): a small crop of each image must identify the whole image.

Captions are too few to keep a tower from memorizing a small dataset. This gives it a second task, which needs none.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from clipmini import devices
from clipmini.model.clip import CLIP, TowerRunner
from clipmini.model.losses import compute_infonce_loss
from clipmini.training.micro_batching import preserve_buffers

CROP_FRACTION = 9 / 16  # of the side, so the crops cost a third as much as the images
EMBEDDING_FRACTION = 1 / 4  # the other dimensions may keep what a crop changes, such as a count
MAX_GAIN_CHANGE, MAX_OFFSET = 0.2, 25  # per color channel, since the colors alone would identify an image


def compute_self_supervised_loss(
    clip: CLIP, images: Tensor, image_ids: Tensor, image_embeddings: Tensor, runner: TowerRunner
) -> Tensor:
    """Return InfoNCE between the global batch's `image_embeddings` and crops of this process's `images`."""
    crops = sample_crops(images, clip.image_tower.min_image_size)
    with preserve_buffers(clip):  # evaluation needs BatchNorm statistics of whole images
        crop_embeddings = clip.encode_images(crops, runner)
    size = math.ceil(clip.embed_dim * EMBEDDING_FRACTION)
    logits = clip.compute_logits(F.normalize(image_embeddings[:, :size]), F.normalize(crop_embeddings[:, :size]))
    is_same_image = devices.move_to_device(image_ids[:, None] == image_ids, logits.device)
    return compute_infonce_loss(logits, is_same_image.float())


def sample_crops(images: Tensor, min_size: int) -> Tensor:
    """Cut one random square from all of the (B, H, W, 3) `images`, and jitter each image's color channels."""
    size = max(min_size, int(images.shape[1] * CROP_FRACTION))
    top, left = torch.randint(images.shape[1] - size + 1, (2,)).tolist()
    crops = images[:, top : top + size, left : left + size].float()
    gains, offsets = (2 * torch.rand(len(images), 1, 1, 3, device=images.device) - 1 for _ in range(2))
    return (crops - 127.5) * (1 + MAX_GAIN_CHANGE * gains) + 127.5 + MAX_OFFSET * offsets
