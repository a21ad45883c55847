"""CLIP: encode the images, encode the texts, and compute their similarities."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clipmini.model.cca import CCAProjection, restore_cca_hook
from clipmini.model.stem_statistics import StemStatistics
from clipmini.model.tower import ImageTower, TextTower, Tower

MAX_LOGIT_SCALE = math.log(100)

type TowerRunner = Callable[[Tower, Tensor], Tensor]


def run_tower(tower: Tower, inputs: Tensor) -> Tensor:
    """Embed `inputs` in one pass. Training may substitute a runner that uses micro-batches or several devices."""
    return tower.embed(inputs)


class CLIP(nn.Module):
    """An image tower and a text tower with a shared space of unit-length embeddings.

    Args:
        image_tower: Maps images to (B, embed_dim).
        text_tower: Maps texts to (B, embed_dim).
        embed_dim: Size of the shared space.
        temperature: Initial divisor of the cosine similarities.
        batch_norm: Whether to batch-normalize the image embeddings, and the text embeddings.
        average_flip: In evaluation mode, average each image's embedding with that of its horizontal flip.
        logit_bias: Initial value of a learned offset of the logits, which only the sigmoid loss needs.
    """

    def __init__(
        self,
        image_tower: ImageTower,
        text_tower: TextTower,
        embed_dim: int,
        temperature: float = 0.07,
        batch_norm: tuple[bool, bool] = (False, False),
        average_flip: bool = False,
        logit_bias: float | None = None,
    ) -> None:
        super().__init__()
        self.image_tower, self.text_tower = image_tower, text_tower
        self.embed_dim, self.average_flip = embed_dim, average_flip
        self.image_norm = nn.BatchNorm1d(embed_dim, affine=False) if batch_norm[0] else nn.Identity()
        self.text_norm = nn.BatchNorm1d(embed_dim, affine=False) if batch_norm[1] else nn.Identity()
        # Learning the logarithm keeps the scale positive.
        self.logit_scale = nn.Parameter(torch.tensor(math.log(1 / temperature)))
        self.logit_bias = None if logit_bias is None else nn.Parameter(torch.tensor(logit_bias))
        self.cca: CCAProjection | None = None  # a run may fit it after its last step
        self.register_load_state_dict_pre_hook(restore_cca_hook)

    def forward(self, images: Tensor, texts: Tensor) -> Tensor:
        """Return (images, texts) logits. Both inputs come from their tower's `prepare`."""
        image_embeddings = self.encode_images(images)  # (images, embed_dim)
        text_embeddings = self.encode_texts(texts)  # (texts, embed_dim)
        return self.compute_logits(image_embeddings, text_embeddings)

    def encode_images(self, images: Tensor, runner: TowerRunner = run_tower, allow_flip: bool = True) -> Tensor:
        with_statistics = self.cca is not None and self.cca.uses_statistics
        features = self.extract_image_features(images, runner, allow_flip, with_statistics)
        return self.cca.transform_images(features) if self.cca else features

    def extract_image_features(
        self, images: Tensor, runner: TowerRunner, allow_flip: bool, with_statistics: bool
    ) -> Tensor:
        """Return the image tower's unit embeddings, optionally followed by its stem statistics for the projection."""
        tower = StemStatistics(self.image_tower) if with_statistics else self.image_tower
        outputs = runner(tower, images).float()
        if self.average_flip and allow_flip and not self.training:
            outputs = (outputs + runner(tower, images.flip(2))) / 2
        embeddings = F.normalize(self.image_norm(outputs[:, : self.embed_dim] if with_statistics else outputs))
        return torch.cat([embeddings, outputs[:, self.embed_dim :]], 1) if with_statistics else embeddings

    def encode_texts(self, texts: Tensor, runner: TowerRunner = run_tower) -> Tensor:
        embeddings = runner(self.text_tower, texts).float()
        embeddings = F.normalize(self.text_norm(embeddings))
        return self.cca.transform_texts(embeddings, texts) if self.cca else embeddings

    def compute_logits(self, image_embeddings: Tensor, text_embeddings: Tensor) -> Tensor:
        """Return cosine similarities divided by the temperature, in float32 even under autocast."""
        with torch.autocast(image_embeddings.device.type, enabled=False):
            logits = self.scale * image_embeddings @ text_embeddings.mT
        return logits if self.bias is None else logits + self.bias

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        """Return each image's distribution over the texts or, for the sigmoid loss, each pair's match probability."""
        return logits.softmax(-1) if self.bias is None else logits.sigmoid()

    @property
    def bias(self) -> Tensor | None:
        return self.cca.bias if self.cca and self.logit_bias is not None else self.logit_bias

    @property
    def scale(self) -> Tensor:
        """The inverse temperature."""
        return self.cca.scale if self.cca else self.logit_scale.exp()

    @torch.no_grad()
    def clamp_logit_scale(self) -> None:
        """Call after each optimizer step. Clamping in the forward pass would give no gradient at the maximum."""
        self.logit_scale.clamp_(max=MAX_LOGIT_SCALE)
