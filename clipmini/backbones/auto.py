"""Fully frozen backbones on any single-modality `AutoModel`, such as DINOv2 or MiniLM. They give a token sequence."""

import math
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from clipmini.backbones.base import Backbone, ImageBackbone, TextBackbone
from clipmini.backbones.base_model import BaseModel
from clipmini.backbones.tokenizer import PretrainedTokenizer
from clipmini.errors import ClipminiError, require
from clipmini.io import cache

GRID_SIZE = 4  # patch features are average-pooled to this many per side, to keep the cache small


class AutoBackbone(Backbone):
    main_input_name: str

    @property
    def module(self) -> Any:
        module, [modality] = self.base_model.module, self.base_model.modalities
        is_encoder_only = not (hasattr(module, "vision_model") or module.config.is_encoder_decoder)
        require(
            module.main_input_name == self.main_input_name and is_encoder_only,
            f"--model.{modality}.pretrained is {self.base_model.name}, a {module.config.model_type} model. "
            f"It must be an encoder-only model that takes only {modality} inputs.",
        )
        return module

    @cached_property
    def width(self) -> int:
        """The feature size. It is cached, since measuring it loads the model."""
        return self.base_model.stored_metadata.get("width") or cache.get_or_compute(
            "counts", cache.hash_values("width", self.get_fingerprint()), self.measure_width
        )

    def measure_width(self) -> int:
        raise NotImplementedError

    def get_metadata(self) -> dict[str, Any]:
        return super().get_metadata() | {"width": self.width}

    @torch.no_grad()
    def compute_hidden_states(self, **inputs: Any) -> Tensor:
        module = self.module.to(self.device)
        inputs = {name: x.to(self.device) if isinstance(x, Tensor) else x for name, x in inputs.items()}
        try:
            with self.autocast():
                return module(**inputs).last_hidden_state.float().cpu()
        except (TypeError, ValueError, IndexError, AttributeError) as error:
            message = f"{self.base_model.name} cannot encode inputs of size {self.input_size}: {error}"
            raise ClipminiError(message) from error


class AutoImageBackbone(AutoBackbone, ImageBackbone):
    cache_namespace, main_input_name, batch_size = "auto image", "pixel_values", 16

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return 1 + GRID_SIZE**2, self.width

    def measure_width(self) -> int:
        return self.extract_features(torch.zeros(1, self.input_size, self.input_size, 3, dtype=torch.uint8)).shape[-1]

    def forward_frozen(self, inputs: Tensor) -> Tensor:
        """Return a summary token followed by the pooled patches."""
        options = {"interpolate_pos_encoding": True} if self.module.config.model_type in ("vit", "deit") else {}
        hidden_states = self.compute_hidden_states(pixel_values=self.normalize_pixels(inputs), **options)
        if hidden_states.ndim == 4:  # a CNN gives (B, width, rows, columns)
            summary, patches = hidden_states.mean((2, 3)), hidden_states
        else:  # a transformer gives its class token, any register tokens, and then the patches
            side = math.isqrt(hidden_states.shape[1])
            summary, patches = hidden_states[:, 0], hidden_states[:, -side * side :].mT.unflatten(2, (side, side))
        pooled = F.adaptive_avg_pool2d(patches, GRID_SIZE).flatten(2).mT  # (B, GRID_SIZE ** 2, width)
        return torch.cat([summary[:, None], pooled], 1).half()


class AutoTextBackbone(AutoBackbone, TextBackbone):
    cache_namespace, main_input_name, batch_size = "auto text", "input_ids", 256

    def __init__(self, base_model: BaseModel, context_length: int) -> None:
        super().__init__(base_model, context_length)
        self.tokenizer = PretrainedTokenizer(base_model, context_length, lowercase=False, drop_unknown=True)

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return self.input_size, self.width

    def measure_width(self) -> int:
        max_length = getattr(self.module.config, "max_position_embeddings", self.input_size)
        require(
            self.input_size <= max_length,
            f"--model.text.context_length is {self.input_size}, but {self.base_model.name} allows {max_length}.",
        )
        return self.forward_frozen(*self.tokenizer.encode_batch(["a"])).shape[-1]

    def forward_frozen(self, inputs: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        if attention_mask is None:
            attention_mask = torch.arange(inputs.shape[1]) < (inputs != self.tokenizer.pad_token_id).sum(1)[:, None]
        hidden_states = self.compute_hidden_states(input_ids=inputs, attention_mask=attention_mask.long())
        return hidden_states.masked_fill(~attention_mask[..., None], 0).half()
