"""The text tower."""

import torch
from torch import Tensor, nn

from clipmini import devices
from clipmini.model import ops
from clipmini.model.config import TextTowerConfig
from clipmini.model.tokenizer import PAD_TOKEN_ID, Tokenizer
from clipmini.model.tower import TextTower
from clipmini.model.transformer import Transformer


class TextTransformer(TextTower):
    """Embeds each token, adds position embeddings, and applies a transformer."""

    def __init__(
        self, config: TextTowerConfig, tokenizer: Tokenizer, token_embedding: nn.Module, embed_dim: int
    ) -> None:
        super().__init__(tokenizer)
        self.word_dropout = config.word_dropout
        self.token_embedding = token_embedding
        self.position_embedding = nn.Parameter(0.01 * torch.randn(config.context_length, config.width))
        self.transformer = Transformer(config, config.pooling, config.causal, embed_dim)

    def forward(self, input_ids: Tensor) -> Tensor:
        x = self.token_embedding(input_ids)  # (B, L) -> (B, L, width)
        x = x + self.position_embedding[: x.shape[1]].to(x.dtype)
        return self.transformer(x, self.get_attention_mask(input_ids))

    def get_attention_mask(self, inputs: Tensor) -> Tensor:
        """Return a (B, L) mask that is false at the padding."""
        return inputs != PAD_TOKEN_ID

    def embed(self, inputs: Tensor) -> Tensor:
        """Apply word dropout, and skip the padding. An accelerator gains more from one large pass than from buckets."""
        if self.training and self.word_dropout:
            inputs = drop_words(inputs, self.get_attention_mask(inputs), self.word_dropout)
        if devices.is_asynchronous(self.device):
            return super().embed(self.trim_padding(inputs) if inputs.device != self.device else inputs)
        return ops.encode_in_buckets(super().embed, inputs, self.get_attention_mask(inputs).sum(1))

    def trim_padding(self, inputs: Tensor) -> Tensor:
        return inputs[:, : ops.round_up_length(self.get_attention_mask(inputs).sum(1).max())]

    def outer_layers(self) -> list[nn.Module]:
        return [self.token_embedding, self.transformer.projection]


def build_token_embedding(vocab_size: int, width: int) -> nn.Embedding:
    return nn.Embedding.from_pretrained(0.2 * torch.randn(vocab_size, width), freeze=False)


def drop_words(input_ids: Tensor, attention_mask: Tensor, probability: float) -> Tensor:
    """Remove each token but the end token with `probability`, and shift the remaining tokens to the left."""
    batch_size, length = attention_mask.shape
    is_eos = torch.arange(length, device=input_ids.device) == attention_mask.sum(1, keepdim=True) - 1
    keep_mask = attention_mask & (is_eos | (torch.rand(batch_size, length, device=input_ids.device) >= probability))
    order = (~keep_mask).int().argsort(dim=1, stable=True)  # kept tokens first
    shape = (batch_size, length, *[1] * (input_ids.ndim - 2))  # a backbone's tokens are feature vectors
    return input_ids.masked_fill(~keep_mask.view(shape), PAD_TOKEN_ID).take_along_dim(order.view(shape), 1)
