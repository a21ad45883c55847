"""The transformer that both towers share: a sequence of tokens in, one embedding out."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clipmini.model import ops
from clipmini.model.config import TowerConfig
from clipmini.model.ops import Linear


class Block(nn.Module):
    """A pre-norm block: self-attention mixes the tokens, then an MLP transforms each one. Both are residual."""

    def __init__(self, width: int, heads: int, mlp_ratio: int, zero_init: bool) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.query = Linear(width, width)
        self.key_value = Linear(width, 2 * width)
        self.attention_out = Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_in = Linear(width, mlp_ratio * width)
        self.mlp_out = Linear(mlp_ratio * width, width)
        if zero_init:  # the block starts as the identity
            for parameter in (*self.attention_out.parameters(), *self.mlp_out.parameters()):
                nn.init.zeros_(parameter)

    def forward(self, x: Tensor, mask: Tensor | None, query_positions: Tensor | None = None) -> Tensor:
        """Transform (B, L, width) tokens. `mask` is true where a query may attend to a key.

        With (B,) `query_positions`, only those tokens are computed, and the output is (B, 1, width).
        """
        normed = self.attention_norm(x)
        if query_positions is None:
            key, value = self.key_value(normed).chunk(2, -1)
            attended = compute_multi_head_attention(self.query(normed), key, value, self.heads, mask)
        else:
            x, query = ops.gather_tokens(x, query_positions), self.query(ops.gather_tokens(normed, query_positions))
            attended = ops.compute_single_query_attention(query, normed, self.key_value, self.heads, mask)
        x = x + self.attention_out(attended)
        return x + self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x))))


def compute_multi_head_attention(
    query: Tensor, key: Tensor, value: Tensor, heads: int, mask: Tensor | None, kernel: Any = None
) -> Tensor:
    """Split the width among `heads`, and compute softmax(q k / sqrt(d)) v for each with `kernel`."""

    def split_heads(x: Tensor) -> Tensor:
        return x.unflatten(2, (heads, -1)).transpose(1, 2)  # (B, L, width) -> (B, heads, L, width / heads)

    attended = (kernel or ops.compute_attention)(split_heads(query), split_heads(key), split_heads(value), mask)
    return attended.transpose(1, 2).flatten(2)  # (B, L, width)


class Transformer(nn.Module):
    """Transformer blocks, pooling, and a projection into the shared embedding space."""

    def __init__(self, config: TowerConfig, pooling: str, causal: bool, embed_dim: int) -> None:
        super().__init__()
        self.pooling, self.causal = pooling, causal
        self.pools_one_token = pooling in ("cls", "end")
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, config.width)) if pooling == "cls" else None
        # Zero-initialized blocks train faster, but would hide the input from a single pooled token.
        self.blocks = nn.ModuleList(
            Block(config.width, config.heads, config.mlp_ratio, zero_init=not self.pools_one_token)
            for _ in range(config.depth)
        )
        self.norm = nn.LayerNorm(config.width)
        self.projection = nn.Linear(config.width, embed_dim, bias=False)

    def forward(self, x: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Map (B, L, width) to (B, embed_dim). For texts, the (B, L) `attention_mask` is false at the padding."""
        if self.cls_token is not None:
            x = torch.cat([self.cls_token.to(x.dtype).expand(x.shape[0], -1, -1), x], 1)  # (B, 1 + L, width)
            if attention_mask is not None:
                attention_mask = torch.cat([attention_mask[:, :1], attention_mask], 1)
        padding_mask = None if attention_mask is None else attention_mask[:, None, None, :]
        # A causal mask also hides the padding, which comes last.
        mask = build_causal_mask(x) if self.causal else padding_mask

        *blocks, last_block = self.blocks
        for block in blocks:
            x = block(x, mask)
        if self.pools_one_token:
            token = last_block(x, padding_mask, self.get_pooled_positions(x, attention_mask))
            return self.projection(self.norm(token)[:, 0])
        return self.projection(self.pool_tokens(self.norm(last_block(x, mask)), attention_mask))

    def get_pooled_positions(self, x: Tensor, attention_mask: Tensor | None) -> Tensor:
        """Return the (B,) position of each sequence's end token or class token."""
        if self.pooling == "end" and attention_mask is not None:
            return attention_mask.sum(1) - 1
        return torch.zeros(x.shape[0], dtype=torch.long, device=x.device)

    def pool_tokens(self, x: Tensor, attention_mask: Tensor | None) -> Tensor:
        """Reduce (B, L, width) to (B, width) by the mean or the maximum."""
        if attention_mask is not None:
            return (x * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)
        return x.max(1).values if self.pooling == "max" else x.mean(1)


def build_causal_mask(x: Tensor) -> Tensor:
    """Return an (L, L) mask that is true where the key's position is at most the query's."""
    return torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()
