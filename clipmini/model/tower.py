"""The tower interface. Code outside the factory uses only this, and never checks a tower's class."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor, nn

from clipmini import devices
from clipmini.errors import require
from clipmini.io.preprocessing import PreprocessingConfig
from clipmini.model.tokenizer import Tokenizer, split_words

type InputType = Literal["pixels", "tokens", "features"]
ParameterRole = Literal["hidden", "plain", "undecayed", "words", "adapter"]


class Indexable(Protocol):
    """A tensor, or an on-disk equivalent that is indexed with a sequence of indices."""

    def __len__(self) -> int: ...

    def __getitem__(self, indices: Any, /) -> Tensor: ...


class TokenizationStats(NamedTuple):
    oov_rate: float  # fraction of words that are out of vocabulary
    truncation_rate: float  # fraction of texts that are truncated
    empty_count: int  # number of texts with no known word


class Tower(nn.Module):
    """Maps a batch of images or texts to (B, embed_dim) embeddings, in two stages.

    `prepare` is the stage without trainable parameters, which training runs once per item. `embed` is the rest.

    Attributes:
        input_type: What `prepare` returns and `embed` takes.
    """

    input_type: InputType

    def prepare(self, items: Any) -> Tensor:
        """Preprocess one batch of images or texts."""
        raise NotImplementedError

    def prepare_all(self, items: Any, description: str = "") -> Indexable:
        """Preprocess a whole split. A slow tower may cache the result, with `description` on its progress bar."""
        return self.prepare(items)

    def embed(self, inputs: Tensor) -> Tensor:
        """Move preprocessed `inputs` from the CPU to the tower's device, and call `forward`."""
        return self(devices.move_to_device(inputs, self.device))

    def forward_for_export(self, inputs: Tensor) -> Tensor:
        """Run both stages as one traceable graph, on (B, H, W, 3) uint8 pixels or (B, L) token ids."""
        return self(inputs)

    @property
    def device(self) -> Any:
        return next(self.parameters()).device

    def parameter_roles(self) -> dict[nn.Parameter, ParameterRole]:
        """Return each parameter's optimizer group.

        `hidden` weights may use Muon, `plain` ones use AdamW, and `undecayed` ones have no weight decay. Token
        embeddings (`words`) and LoRA weights (`adapter`) have their own learning rates.
        """
        roles = {parameter: get_default_role(parameter) for parameter in self.parameters()}
        for layer in self.modules():
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                roles[layer.weight] = "words"  # type: ignore[index]
            elif isinstance(layer, nn.Linear | nn.Conv2d) and layer not in self.outer_layers():
                roles[layer.weight] = "hidden"  # type: ignore[index]
        return roles

    def outer_layers(self) -> list[nn.Module]:
        """Return the input and output layers, which Muon does not suit."""
        return []

    def compute_distillation_loss(self, add_noise: bool = False) -> Tensor | float:
        """Return the distance of a fine-tuned tower's embeddings from its base model's."""
        return 0.0


def get_default_role(parameter: nn.Parameter) -> ParameterRole:
    """Exempt one-dimensional parameters, which are biases and norm weights, from weight decay."""
    return "undecayed" if parameter.ndim < 2 else "plain"


class ImageTower(Tower):
    """`forward` takes (B, 3, H, W) floats in [-1, 1]. In training, H and W may be less than `image_size`."""

    input_type: InputType = "pixels"
    min_image_size = 1
    has_adapters = False  # if so, it trains on pixels, and `prepare_all` returns embeddings for its current weights

    def __init__(self, image_size: int) -> None:
        super().__init__()
        self.preprocessing = PreprocessingConfig(image_size)

    def prepare(self, items: Tensor) -> Tensor:
        """Preprocess (B, H, W, 3) uint8 images that were decoded with `preprocessing`."""
        return items

    def embed(self, inputs: Tensor) -> Tensor:
        pixels = devices.move_to_device(inputs, self.device).permute(0, 3, 1, 2)  # (B, 3, H, W) in [0, 255]
        pixels = pixels.contiguous(memory_format=devices.get_memory_format(pixels.device))
        return self((pixels / 127.5).sub_(1))

    def forward_for_export(self, inputs: Tensor) -> Tensor:
        return self.embed(self.prepare(inputs))


class TextTower(Tower):
    """`forward` takes (B, L) token ids: the words, an end token, then zeros as padding."""

    input_type: InputType = "tokens"

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.tokenizer = tokenizer

    def prepare(self, items: Sequence[str]) -> Tensor:
        return self.tokenizer.encode_batch(items)[0]

    def trim_padding(self, inputs: Tensor) -> Tensor:
        """Shorten a batch on the CPU, before it is copied to an accelerator."""
        return inputs

    def compute_tokenization_stats(self, texts: Sequence[str]) -> TokenizationStats:
        counts = [(len(split_words(text)), len(self.tokenizer.find_unknown_words(text))) for text in texts]
        word_count, unknown_count = map(sum, zip(*counts, strict=True))
        return TokenizationStats(
            oov_rate=unknown_count / max(1, word_count),
            truncation_rate=sum(map(self.tokenizer.is_truncated, texts)) / len(texts),
            empty_count=sum(total == unknown for total, unknown in counts),
        )

    def require_distinct_labels(self, prompts: Mapping[str, str]) -> None:
        """Raise if two labels, the keys of `prompts`, have prompts with the same tokens and so one embedding."""
        labels_by_tokens: dict[tuple[int, ...], str] = {}
        input_ids, _ = self.tokenizer.encode_batch(list(prompts.values()))
        for label, ids in zip(prompts, input_ids.tolist(), strict=True):
            other = labels_by_tokens.setdefault(tuple(ids), label)
            require(
                other == label,
                f"The labels '{other}' and '{label}' have the same tokens, so the model cannot tell them apart. "
                "The tokenizer drops case, most punctuation, unknown words, and words past the context length. "
                "Rename one of them.",
            )
