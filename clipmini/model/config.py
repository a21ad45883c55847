"""The settings that define a model."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from clipmini.errors import require, require_range

# Tower settings that can change without invalidating the weights.
WEIGHT_INDEPENDENT_SETTINGS = ("feature_dropout", "word_dropout", "min_word_count", "average_mirror")


@dataclass
class TowerConfig:
    """Settings that both towers share.

    Args:
        width: Hidden size of each token.
        depth: Number of transformer blocks.
        heads: Number of attention heads, which must divide the width.
        mlp_ratio: Hidden size of each block's MLP, as a multiple of the width.
        standardise: Apply batch normalization, without affine parameters, to the embedding.
        pretrained: Hub id or directory of a frozen backbone, whose features are the tower's input.
        feature_dropout: Dropout probability for the channels of a frozen backbone's features.
    """

    width: int = 64
    depth: int = 2
    heads: int = 4
    mlp_ratio: int = 4
    standardise: bool = False
    pretrained: str | None = None
    feature_dropout: float = 0.0

    def get_structural_settings(self) -> dict[str, Any]:
        """Return the settings that trained weights depend on. A backbone may move, but not be added or removed."""
        settings = {name: value for name, value in asdict(self).items() if name not in WEIGHT_INDEPENDENT_SETTINGS}
        return settings | {"pretrained": bool(self.pretrained)}

    def validate(self, prefix: str) -> None:
        """Raise if a value is invalid. `prefix` is the option group, such as `model.image`."""
        for name in ("width", "depth", "heads", "mlp_ratio"):
            require_range(f"{prefix}.{name}", getattr(self, name), 1)
        dropout = self.feature_dropout
        require(0 <= dropout < 1, f"--{prefix}.feature_dropout is {dropout}, but must be in [0, 1).")
        require(
            self.width % self.heads == 0,
            f"--{prefix}.width is {self.width}, but must be a multiple of --{prefix}.heads, which is {self.heads}.",
        )


@dataclass
class ImageTowerConfig(TowerConfig):
    """Settings of the image tower.

    Args:
        kind: A vision transformer, or a four-layer CNN with `width` output channels.
        patch_size: Side of a patch, in pixels.
        stem: Channels of the convolutional stages before the transformer. Each stage halves the resolution.
        pooling: How the tokens are reduced to one embedding.
        average_mirror: Horizontal-flip test-time augmentation. Wrong if captions say left or right.
        residual_stem: Add a residual convolution to each stage of the stem. It helps only in a long run.
    """

    kind: Literal["vit", "cnn"] = "vit"
    patch_size: int = 8
    stem: list[int] = field(default_factory=list)
    pooling: Literal["cls", "mean", "max"] = "cls"
    average_mirror: bool = False
    residual_stem: bool = True

    def validate(self, prefix: str) -> None:
        super().validate(prefix)
        require_range(f"{prefix}.patch_size", self.patch_size, 1)
        require(min(self.stem, default=1) > 0, f"--{prefix}.stem is {self.stem}, but its values must be at least 1.")

    @property
    def stride(self) -> int:
        """Pixels per token, along one side."""
        return self.patch_size * 2 ** len(self.stem)


@dataclass
class TextTowerConfig(TowerConfig):
    """Settings of the text tower.

    Args:
        causal: Use a causal attention mask.
        pooling: How the tokens are reduced to one embedding. `cls` needs `causal` to be false.
        context_length: Maximum tokens per caption, including the end token. Longer captions are truncated.
        min_word_count: Minimum number of occurrences in the training captions for a word to enter the vocabulary.
        stemmer: A Snowball language, such as english, to map 'runs' and 'running' to one token.
        word_dropout: Probability of dropping each word during training.
    """

    causal: bool = True
    pooling: Literal["end", "cls", "mean"] = "end"
    context_length: int = 32
    min_word_count: int = 1
    stemmer: str | None = None
    word_dropout: float = 0.0

    def validate(self, prefix: str) -> None:
        super().validate(prefix)
        require(not (self.causal and self.pooling == "cls"), f"--{prefix}.pooling cls needs --{prefix}.causal false.")
        require_range(f"{prefix}.context_length", self.context_length, 2, 20_000)
        require(0 <= self.word_dropout < 1, f"--{prefix}.word_dropout is {self.word_dropout}, but must be in [0, 1).")


@dataclass(frozen=True)
class Architecture:
    """Everything needed to build a model, except its weights. The field names are checkpoint keys.

    Attributes:
        vocabulary: The words of the text tower's tokenizer, in id order.
        backbones: For each modality with a backbone, the id, revision and hash of its files.
        custom_components: Which of `image_tower`, `text_tower` and `loss` are user code.
        pretrained: A CLIP or SigLIP that provides both towers, in place of `image` and `text`.
        lora_rank: The rank of the adapters on its image tower, or 0 for none.
        lora_depth: How many of its last blocks have adapters, or None for all.
        loss: The name of a built-in loss. With `sigmoid`, the model has a logit bias.
    """

    image: ImageTowerConfig
    text: TextTowerConfig
    embed_dim: int
    image_size: int
    vocabulary: list[str] = field(default_factory=list)
    backbones: dict[str, dict[str, Any]] = field(default_factory=dict)
    custom_components: list[str] = field(default_factory=list)
    pretrained: str | None = None
    lora_rank: int = 0
    lora_depth: int | None = None
    loss: str = "infonce"
