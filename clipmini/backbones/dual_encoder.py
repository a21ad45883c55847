"""What the CLIP and SigLIP families share. The text tower's last layers train.

The image tower is frozen, or has LoRA adapters on its attention layers.

The text tower is split before the MLP of its last block. Only the pooled token matters from there on, so each caption
caches one vector. Both parts run directly on the weights, so that a search does not have to import transformers.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clipmini.backbones.base import ImageBackbone, TextBackbone
from clipmini.backbones.base_model import BaseModel
from clipmini.backbones.feature_cache import get_text_features
from clipmini.backbones.lora import LoraAdapters
from clipmini.backbones.prompts import generate_regularization_prompts
from clipmini.backbones.tokenizer import PretrainedTokenizer
from clipmini.errors import require, require_range
from clipmini.io.preprocessing import BICUBIC, PreprocessingConfig
from clipmini.model import ops
from clipmini.model.transformer import compute_multi_head_attention

TOKEN_EMBEDDING = "text_model.embeddings.token_embedding.weight"
POSITION_EMBEDDING = "text_model.embeddings.position_embedding.weight"
LAYERS, IMAGE_LAYERS = "text_model.encoder.layers", "vision_model.encoder.layers"
ATTENTION_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "out_proj")
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


class DualEncoderImageBackbone(ImageBackbone):
    """Its features are the adapted image embeddings. A family implements `feature_shape` and `encode_pixels`."""

    cache_namespace, batch_size = "dual encoder image", 8
    feature_dtype = torch.float32  # so that an untrained model equals its base exactly

    def __init__(self, base_model: BaseModel) -> None:
        self.config = base_model.config["vision_config"]
        super().__init__(base_model, self.config["image_size"])
        self.adapters, self.is_merged = LoraAdapters({}, rank=0), False

    def add_adapters(self, rank: int, depth: int | None) -> None:
        """Adapt the attention projections of the last `depth` blocks, or of all blocks."""
        block_count = self.config["num_hidden_layers"]
        require_range("model.lora_depth", depth, 1, block_count)
        indices = range(block_count - (depth or block_count), block_count)
        names = [f"{IMAGE_LAYERS}.{index}.self_attn.{name}" for index in indices for name in ATTENTION_PROJECTIONS]
        self.adapters = LoraAdapters({name: self.base_model.weights[f"{name}.weight"].shape for name in names}, rank)

    def get_fingerprint(self) -> list[object]:
        return [*super().get_fingerprint(), *self.adapters.get_fingerprint()]

    def encode_pixels(self, model: Any, pixel_values: Tensor) -> Tensor:
        """Map (B, 3, H, W) to (B, embed_dim) with the transformers `model`. H and W may be less than `input_size`."""
        raise NotImplementedError

    @torch.no_grad()
    def forward_frozen(self, inputs: Tensor) -> Tensor:
        return self.forward_adapted(inputs).cpu()

    def forward_adapted(self, images: Tensor) -> Tensor:
        """Map (B, H, W, 3) pixels in [0, 255] to embeddings on `device`, with gradients for any adapters."""
        model, pixel_values = self._get_model(), self.normalize_pixels(images).to(self.device)
        with self.autocast(), nullcontext() if self.is_merged else self.adapters.attach_to(model):
            return self.encode_pixels(model, pixel_values).float()

    def _get_model(self) -> Any:
        """Return the transformers model, with only its image tower on `device`."""
        # Validation may be the first caller, and autograd cannot use tensors that were created in inference mode.
        with torch.inference_mode(False):
            model = self.base_model.module
            for name, child in model.named_children():
                if name.startswith("vis"):
                    child.to(self.device)
        return model

    def merge_weights(self, model: Any) -> None:
        self.adapters.merge_into(model)

    def merge_adapters(self) -> None:
        if not self.is_merged:
            self.merge_weights(self._get_model())
            self.is_merged = True

    def get_preprocessing(self) -> PreprocessingConfig:
        resample = self.base_model.snapshot.read_processor_config().get("resample", BICUBIC)
        return PreprocessingConfig(self.input_size, resample=resample, reducing_gap=None)

    def count_frozen_parameters(self) -> int:
        return sum(tensor.numel() for name, tensor in self.base_model.weights.items() if name.startswith("vis"))


class TextHead(nn.Module):
    """The trainable layers, (B, width) -> (B, embed_dim), initialized from the base model."""

    def __init__(self, base_model: BaseModel, projection_name: str) -> None:
        super().__init__()
        config, weights = base_model.config["text_config"], base_model.weights
        self.activation, last_layer = config["hidden_act"], f"{LAYERS}.{config['num_hidden_layers'] - 1}"
        require(
            self.activation in ACTIVATIONS, f"The activation {self.activation} of {base_model.name} is unsupported."
        )
        self.base_layer_names = {
            "mlp_norm": f"{last_layer}.layer_norm2",
            "mlp": f"{last_layer}.mlp",
            "final_norm": "text_model.final_layer_norm",
            "projection": projection_name,
        }
        width, mlp_width = config["hidden_size"], config["intermediate_size"]
        embed_dim = len(weights[f"{projection_name}.weight"])
        self.mlp_norm = nn.LayerNorm(width, config["layer_norm_eps"])
        self.mlp = nn.ModuleDict({"fc1": ops.Linear(width, mlp_width), "fc2": ops.Linear(mlp_width, width)})
        self.final_norm = nn.LayerNorm(width, config["layer_norm_eps"])
        self.projection = ops.Linear(width, embed_dim, bias=f"{projection_name}.bias" in weights)
        self.load_state_dict({name: weights[self.get_base_name(name)] for name in self.state_dict()})

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.mlp["fc2"](ACTIVATIONS[self.activation](self.mlp["fc1"](self.mlp_norm(x))))
        return self.projection(self.final_norm(x))

    def get_base_name(self, name: str) -> str:
        """Return the base model's name for the parameter `name`."""
        layer, _, suffix = name.partition(".")
        return f"{self.base_layer_names[layer]}.{suffix}"


class DualEncoderTextBackbone(TextBackbone):
    """Its features are the pooled token before the last MLP. A family implements `forward_frozen`."""

    cache_namespace, batch_size = "dual encoder text", 32
    feature_dtype = torch.float32
    projection_name: str

    def __init__(self, base_model: BaseModel) -> None:
        self.config = base_model.config["text_config"]
        super().__init__(base_model, self.config["max_position_embeddings"])
        self.tokenizer = PretrainedTokenizer(base_model, self.input_size, lowercase=True, drop_unknown=False)
        self.head = TextHead(base_model, self.projection_name)

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return (self.config["hidden_size"],)

    def encode_tokens(self, input_ids: Tensor, pooled_positions: Tensor, mask: Tensor | None) -> Tensor:
        """Run the frozen layers on (B, L) `input_ids`, and return the (B, width) tokens at `pooled_positions`."""
        # The embedding table is most of SigLIP 2, so it stays memory-mapped.
        x = F.embedding(input_ids, self.base_model.weights[TOKEN_EMBEDDING]).to(self.device)
        x = x + self.base_model.get_weight(POSITION_EMBEDDING, self.device)[: input_ids.shape[1]]
        depth, heads = self.config["num_hidden_layers"], self.config["num_attention_heads"]
        with self.autocast():
            for index in range(depth):
                normed = self._apply_norm(x, f"{index}.layer_norm1")
                query, key, value = (self._apply_linear(normed, f"{index}.self_attn.{name}_proj") for name in "qkv")
                attended = compute_multi_head_attention(query, key, value, heads, mask, F.scaled_dot_product_attention)
                x = x + self._apply_linear(attended, f"{index}.self_attn.out_proj")
                if index < depth - 1:
                    hidden = self._apply_linear(self._apply_norm(x, f"{index}.layer_norm2"), f"{index}.mlp.fc1")
                    x = x + self._apply_linear(ACTIVATIONS[self.head.activation](hidden), f"{index}.mlp.fc2")
        return ops.gather_tokens(x, pooled_positions.to(self.device))[:, 0].float().cpu()

    def _apply_linear(self, x: Tensor, layer: str) -> Tensor:
        return ops.apply_linear(x, *self._get_weight_and_bias(layer))

    def _apply_norm(self, x: Tensor, layer: str) -> Tensor:
        return F.layer_norm(x, self.feature_shape, *self._get_weight_and_bias(layer), self.config["layer_norm_eps"])

    def _get_weight_and_bias(self, layer: str) -> tuple[Tensor, Tensor]:
        get_weight = partial(self.base_model.get_weight, device=self.device)
        return get_weight(f"{LAYERS}.{layer}.weight"), get_weight(f"{LAYERS}.{layer}.bias")

    def forward_trainable(self, features: Tensor) -> Tensor:
        return self.head(features)

    def merge_weights(self, model: Any) -> None:
        trained = {self.head.get_base_name(name): tensor for name, tensor in self.head.state_dict().items()}
        model.load_state_dict(model.state_dict() | trained, assign=True)

    def compute_distillation_loss(self, add_noise: bool = False) -> Tensor:
        """Return the mean cosine distance from the base model's embeddings of the regularization prompts.

        The head can memorize so few prompts. With `add_noise`, it has to match the base model around them too.
        """
        base_head, features, targets = (part.to(self.device) for part in self._distillation_state)
        self._distillation_state = base_head, features, targets
        if add_noise:
            features = features + features.std(0) * torch.randn_like(features)
            targets = base_head(features).float()
        return 1 - F.cosine_similarity(self.head(features).float(), targets).mean()

    @cached_property
    def _distillation_state(self) -> tuple[Any, Any, Any]:
        """The base model's head, and its inputs and outputs for the regularization prompts."""
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng(devices=[]):
            features = get_text_features(self, generate_regularization_prompts(), "Encoding prompts").read_all()
            base_head = TextHead(self.base_model, self.projection_name).requires_grad_(False)
            return base_head, features, base_head(features)

    def count_frozen_parameters(self) -> int:
        text_count = sum(tensor.numel() for name, tensor in self.base_model.weights.items() if name.startswith("text"))
        return text_count - sum(parameter.numel() for parameter in self.head.parameters())
