"""The SigLIP family, which includes the fixed-resolution SigLIP 2 models."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clipmini.backbones.dual_encoder import DualEncoderImageBackbone, DualEncoderTextBackbone
from clipmini.model import ops
from clipmini.model.transformer import compute_multi_head_attention


class SiglipImageBackbone(DualEncoderImageBackbone):
    @property
    def feature_shape(self) -> tuple[int, ...]:
        return (self.config["hidden_size"],)

    def encode_pixels(self, model: Any, pixel_values: Tensor) -> Tensor:
        vision_model, is_resized = model.vision_model, pixel_values.shape[-1] != self.input_size
        if type(vision_model.head.attention) is not PoolingAttention:
            vision_model.head.attention.__class__ = PoolingAttention
        return vision_model(pixel_values=pixel_values, interpolate_pos_encoding=is_resized).pooler_output


class PoolingAttention(nn.MultiheadAttention):
    """SigLIP's attention pooling on `ops.apply_linear`, which is faster and is correct on MPS."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
        weights, biases = self.in_proj_weight.chunk(3), self.in_proj_bias.chunk(3)
        query, key, value = map(ops.apply_linear, (query, key, value), weights, biases, strict=True)
        attended = compute_multi_head_attention(query, key, value, self.num_heads, None, F.scaled_dot_product_attention)
        return ops.apply_linear(attended, self.out_proj.weight, self.out_proj.bias), None


class SiglipTextBackbone(DualEncoderTextBackbone):
    """SigLIP was trained on texts padded to the full context with no attention mask, and pools the last position."""

    projection_name = "text_model.head"

    def extract_features(self, items: Sequence[str]) -> Tensor:
        return self.forward_frozen(*self.tokenizer.encode_batch(items))

    def forward_frozen(self, inputs: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        input_ids = F.pad(inputs, (0, self.input_size), value=self.tokenizer.pad_token_id)[:, : self.input_size]
        return self.encode_tokens(input_ids, torch.full_like(input_ids[:, 0], self.input_size - 1), mask=None)
