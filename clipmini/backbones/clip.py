"""The CLIP family."""

from typing import Any

from torch import Tensor

from clipmini.backbones.dual_encoder import DualEncoderImageBackbone, DualEncoderTextBackbone
from clipmini.io.preprocessing import PreprocessingConfig
from clipmini.model.transformer import build_causal_mask


class ClipImageBackbone(DualEncoderImageBackbone):
    @property
    def feature_shape(self) -> tuple[int, ...]:
        return (self.base_model.config["projection_dim"],)

    def get_preprocessing(self) -> PreprocessingConfig:
        """Resize the shortest edge, and center-crop."""
        size = self.base_model.snapshot.read_processor_config().get("size", self.input_size)
        shortest_edge = size if isinstance(size, int) else size.get("shortest_edge")
        return super().get_preprocessing()._replace(shortest_edge=shortest_edge)

    def encode_pixels(self, model: Any, pixel_values: Tensor) -> Tensor:
        is_resized = pixel_values.shape[-1] != self.input_size
        output = model.vision_model(pixel_values=pixel_values, interpolate_pos_encoding=is_resized)
        return model.visual_projection(output.pooler_output)


class ClipTextBackbone(DualEncoderTextBackbone):
    projection_name = "text_projection"

    def forward_frozen(self, inputs: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Pool the first end token. The causal mask hides the padding from it."""
        eos_positions = inputs.eq(self.tokenizer.spec.eos_token_id or 0).int().argmax(1)
        return self.encode_tokens(inputs, eos_positions, build_causal_mask(inputs).to(self.device))
