"""Towers on a backbone. `prepare` runs the frozen layers, once per item, and `forward` runs the trainable ones."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clipmini import devices
from clipmini.backbones.base import Backbone, ImageBackbone, TextBackbone
from clipmini.backbones.dual_encoder import DualEncoderImageBackbone
from clipmini.backbones.feature_cache import get_image_features, get_text_features
from clipmini.io import cache
from clipmini.model.config import ImageTowerConfig, TextTowerConfig, TowerConfig
from clipmini.model.ops import Linear
from clipmini.model.text_tower import TextTransformer
from clipmini.model.tower import ImageTower, Indexable, ParameterRole, TextTower, TokenizationStats, Tower
from clipmini.model.transformer import Transformer


class BackboneTower(Tower):
    backbone: Backbone

    def prepare(self, items: Tensor | Sequence[str]) -> Tensor:
        return self.backbone.extract_features(items)

    @property
    def device(self) -> torch.device:
        return self.backbone.device

    def parameter_roles(self) -> dict[nn.Parameter, ParameterRole]:
        """Exempt pretrained weights from weight decay, which would move them away from their pretrained values."""
        return super().parameter_roles() | dict.fromkeys(self.backbone.parameters(), "undecayed")

    def compute_distillation_loss(self, add_noise: bool = False) -> Tensor | float:
        return self.backbone.compute_distillation_loss(add_noise)


class BackboneImageTower(BackboneTower, ImageTower):
    input_type = "features"

    def __init__(self, backbone: ImageBackbone) -> None:
        super().__init__(backbone.input_size)
        self.backbone, self.preprocessing = backbone, backbone.get_preprocessing()

    def prepare_all(self, items: Indexable, description: str = "") -> Indexable:
        return get_image_features(self.backbone, items, description)

    def embed(self, inputs: Tensor) -> Tensor:
        return Tower.embed(self, inputs)  # skips ImageTower's pixel scaling

    def forward(self, features: Tensor) -> Tensor:
        return self.backbone.forward_trainable(features)


class AdaptedImageTower(ImageTower):
    """A pretrained image tower with adapters. It trains on pixels, and its embeddings are cached for evaluation."""

    has_adapters = True

    def __init__(self, backbone: DualEncoderImageBackbone) -> None:
        super().__init__(backbone.input_size)
        self.backbone, self.preprocessing = backbone, backbone.get_preprocessing()
        self.min_image_size = backbone.config["patch_size"]

    def prepare_all(self, items: Indexable, description: str = "") -> Indexable:
        return get_image_features(self.backbone, items, description)

    def embed(self, inputs: Tensor) -> Tensor:
        """Take cached (B, embed_dim) embeddings, or pixels, which the backbone scales and moves."""
        return devices.move_to_device(inputs, self.backbone.device) if inputs.ndim == 2 else self(inputs)

    def forward(self, images: Tensor) -> Tensor:
        return self.backbone.forward_adapted(images)

    def parameter_roles(self) -> dict[nn.Parameter, ParameterRole]:
        return dict.fromkeys(self.parameters(), "adapter")


class TextFeatureTower(BackboneTower, TextTower):
    """The input handling that both text towers on a backbone share."""

    input_type = "features"

    def prepare_all(self, items: Sequence[str], description: str = "") -> Indexable:
        return get_text_features(self.backbone, items, description)

    def forward_for_export(self, inputs: Tensor) -> Tensor:
        return self(self.backbone.forward_frozen(inputs))

    def compute_tokenization_stats(self, texts: Sequence[str]) -> TokenizationStats:
        """Cache the result, since loading the tokenizer takes seconds."""
        compute = super().compute_tokenization_stats
        cache_key = cache.hash_values(TokenizationStats._fields, self.backbone.get_fingerprint(), texts)
        return TokenizationStats(*cache.get_or_compute("counts", cache_key, lambda: compute(texts)))


class BackboneTextTower(TextFeatureTower):
    def __init__(self, backbone: TextBackbone) -> None:
        super().__init__(backbone.tokenizer)
        self.backbone = backbone

    def forward(self, features: Tensor) -> Tensor:
        return self.backbone.forward_trainable(features)


# These two train a new transformer on a backbone's token features (LiT).


class FeatureProjection(Linear):
    """Layer normalization, channel dropout, and a projection from `feature_width` to the tower's width."""

    def __init__(self, feature_width: int, config: TowerConfig) -> None:
        super().__init__(feature_width, config.width)
        self.dropout = config.feature_dropout

    def forward(self, features: Tensor) -> Tensor:
        x = F.layer_norm(features.float(), features.shape[-1:])  # (B, L, feature_width)
        if self.training and self.dropout:
            keep_mask = torch.rand(len(x), 1, x.shape[-1], device=x.device) >= self.dropout
            x = x * (keep_mask / (1 - self.dropout))
        return super().forward(x)


class ImageFeatureTransformer(BackboneImageTower):
    def __init__(self, backbone: ImageBackbone, config: ImageTowerConfig, embed_dim: int) -> None:
        super().__init__(backbone)
        self.transformer = Transformer(config, config.pooling, causal=False, embed_dim=embed_dim)
        self.token_embedding = FeatureProjection(backbone.feature_shape[-1], config)

    def forward(self, features: Tensor) -> Tensor:
        return self.transformer(self.token_embedding(features))

    def outer_layers(self) -> list[nn.Module]:
        return [self.transformer.projection]


class TextFeatureTransformer(TextFeatureTower, TextTransformer):
    def __init__(self, backbone: TextBackbone, config: TextTowerConfig, embed_dim: int) -> None:
        super().__init__(config, backbone.tokenizer, FeatureProjection(backbone.feature_shape[-1], config), embed_dim)
        self.backbone = backbone

    def get_attention_mask(self, inputs: Tensor) -> Tensor:
        """Padding features are all zero, and a real token's first eight never are."""
        return (inputs[..., :8] != 0).any(-1)
