"""The backbone interface: one modality of a pretrained model, as a frozen prefix and a trainable head."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import torch
from torch import Tensor, nn

from clipmini import devices
from clipmini.backbones.base_model import BaseModel
from clipmini.backbones.tokenizer import PretrainedTokenizer
from clipmini.errors import require
from clipmini.io.preprocessing import PreprocessingConfig
from clipmini.model.ops import bucket_by_length


class FrozenWeights(nn.Module):
    """Represents the frozen weights in the module tree, without loading, training or saving them.

    It tracks the device that the tree is moved to, and can hold a meta parameter for model summaries to count.
    """

    def __init__(self) -> None:
        super().__init__()
        self.device = torch.device("cpu")

    def set_parameter_count(self, count: int) -> None:
        self.placeholder = nn.Parameter(torch.empty(count, device="meta"), requires_grad=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.device = fn(torch.empty(0, device=self.device)).device  # `to` calls this on each module
        return self

    def _save_to_state_dict(self, *_: Any, **__: Any) -> None:
        pass

    def _load_from_state_dict(self, *_: Any, **__: Any) -> None:
        pass


class Backbone(nn.Module):
    """One modality of a pretrained model. Each model family subclasses `ImageBackbone` and `TextBackbone`.

    Attributes:
        input_size: The image side in pixels, or the context length in tokens.
        cache_namespace: Identifies the computation in cache keys. Change it when the features change.
        batch_size: Items per call of `extract_features`.
        feature_dtype: The dtype in which features are cached.
        allow_bfloat16: Whether the frozen layers may use bfloat16 on hardware that supports it.
    """

    cache_namespace: str
    batch_size: int
    feature_dtype = torch.float16
    allow_bfloat16 = True

    def __init__(self, base_model: BaseModel, input_size: int) -> None:
        super().__init__()
        self.base_model, self.input_size = base_model, input_size
        self.frozen = FrozenWeights()

    @property
    def feature_shape(self) -> tuple[int, ...]:
        """The shape of one item's features."""
        raise NotImplementedError

    def forward_frozen(self, inputs: Tensor) -> Tensor:
        """Map (B, H, W, 3) uint8 pixels or (B, L) token ids to cacheable features on the CPU. Must be traceable."""
        raise NotImplementedError

    def forward_trainable(self, features: Tensor) -> Tensor:
        """Apply the trainable head, whose parameters are those of this module."""
        return features

    def extract_features(self, items: Any) -> Tensor:
        """Return (N, *feature_shape) features for a batch of decoded images or of strings."""
        return self.forward_frozen(items)

    def merge_weights(self, model: Any) -> None:
        """Write the trained weights into `model`, a transformers copy of the base model."""

    def merge_adapters(self) -> None:
        """Merge any adapters into the loaded base model. The outputs are the same, but the adapters no longer train."""

    def compute_distillation_loss(self, add_noise: bool = False) -> Tensor | float:
        """Return the distance of the head's outputs from the base model's."""
        return 0.0

    def get_fingerprint(self) -> list[object]:
        """Return values that change whenever the same item would give other features."""
        return [self.cache_namespace, self.base_model.sha256, self.input_size, self.uses_bfloat16]

    def get_metadata(self) -> dict[str, Any]:
        """Return what a checkpoint stores in place of the frozen weights. This verifies the model's files."""
        snapshot = self.base_model.snapshot
        # A local copy of a Hub model, such as the one in an export, keeps its origin.
        origin = self.base_model.stored_metadata if self.base_model.stored_metadata.get("revision") else {}
        revision = origin.get("revision", snapshot.revision)
        return {"id": origin.get("id", snapshot.name), "revision": revision, "sha256": snapshot.sha256}

    def count_frozen_parameters(self) -> int:
        return sum(tensor.numel() for tensor in self.base_model.weights.values())

    @property
    def device(self) -> torch.device:
        return self.frozen.device

    @property
    def uses_bfloat16(self) -> bool:
        return self.allow_bfloat16 and devices.has_fast_bfloat16(self.device)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.uses_bfloat16)


class ImageBackbone(Backbone):
    def get_preprocessing(self) -> PreprocessingConfig:
        return PreprocessingConfig(self.input_size)

    def normalize_pixels(self, images: Tensor) -> Tensor:
        """Convert (B, H, W, 3) uint8 images to (B, 3, H, W) `pixel_values`, as the model's image processor does."""
        config = self.base_model.snapshot.read_processor_config()
        require(
            "image_mean" in config or not (config.get("do_normalize") or config.get("do_flip_channel_order")),
            f"{self.base_model.name} is not supported: its preprocessor_config.json has no RGB image_mean.",
        )
        means, deviations = config.get("image_mean", [0.0] * 3), config.get("image_std", [1.0] * 3)
        channels = zip(images.unbind(3), means, deviations, strict=True)  # numbers need no copy to a device
        return torch.stack([(channel - 255.0 * mean) / (255.0 * std) for channel, mean, std in channels], 1)


class TextBackbone(Backbone):
    tokenizer: PretrainedTokenizer

    def forward_frozen(self, inputs: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Without `attention_mask`, the padding is inferred from the token ids."""
        raise NotImplementedError

    def extract_features(self, items: Sequence[str]) -> Tensor:
        """Run the texts in buckets of similar length. Per-token features are zero at the padding."""
        input_ids, attention_mask = self.tokenizer.encode_batch(items)
        features = torch.zeros(len(items), *self.feature_shape, dtype=self.feature_dtype)
        for indices, length in bucket_by_length(attention_mask.sum(1)):
            bucket = self.forward_frozen(input_ids[indices, :length], attention_mask[indices, :length])
            features[indices, : bucket.shape[1]] = bucket
        return features
