"""Optimized operations. The rest of the model can be read without this file.

Each is tested against the outputs and gradients of the reference operation that its docstring names.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clipmini import devices

LENGTH_BUCKET_COUNT = 4
LENGTH_MULTIPLE = 4  # MPS retains memory for every tensor shape, so lengths are rounded up


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return apply_linear(x, self.weight, self.bias)


def apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear`. MKL does not use AVX-512 on AMD CPUs, where a 1 x 1 convolution is twice as fast."""
    if devices.prefers_convolution(x):
        image = x.reshape(1, -1, 1, weight.shape[1]).permute(0, 3, 1, 2)  # (1, in_features, rows, 1)
        output = F.conv2d(image, weight[..., None, None], bias)
        return output.permute(0, 2, 3, 1).reshape(*x.shape[:-1], len(weight))
    if bias is not None and devices.needs_separate_bias(x.device):
        return F.linear(x, weight) + bias
    return F.linear(x, weight, bias)


def patch_linear_layers(model: nn.Module) -> None:
    """Turn each `nn.Linear` of `model` into a `Linear`, keeping its parameters and their names."""
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Linear


def compute_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Compute `F.scaled_dot_product_attention`. In bfloat16 on a CPU, eager attention is faster than that kernel."""
    if query.is_cpu and query.dtype == torch.bfloat16:
        return compute_eager_attention(query, key, value, mask)
    return F.scaled_dot_product_attention(query, key, value, mask)


def compute_eager_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    if mask is not None:
        scores = scores + torch.zeros_like(mask, dtype=scores.dtype).masked_fill_(~mask, -torch.inf)
    return scores.softmax(-1) @ value


def compute_single_query_attention(
    query: Tensor, hidden_states: Tensor, key_value: nn.Linear, heads: int, mask: Tensor | None
) -> Tensor:
    """Compute multi-head attention for a (B, 1, width) `query`, without projecting every token to a key and a value.

    Both projections are linear. So the query is multiplied by the key weights instead, and `hidden_states` are averaged
    before the value projection. The key bias shifts all scores equally, which softmax ignores.
    """
    key_weight, value_weight = key_value.weight.unflatten(0, (2, heads, -1))  # each (heads, width / heads, width)
    _, value_bias = key_value.bias.chunk(2)
    queries = torch.einsum("bhd,hdw->bhw", query[:, 0].unflatten(1, (heads, -1)), key_weight)  # (B, heads, width)
    queries = queries * heads**0.5  # `compute_attention` scales by the full width, not the head size
    hidden_states = hidden_states[:, None].to(queries.dtype)
    averages = compute_attention(queries[:, None], hidden_states, hidden_states, mask)[:, 0]  # (B, heads, width)
    return (torch.einsum("bhw,hdw->bhd", averages, value_weight).flatten(1) + value_bias)[:, None]


def gather_tokens(hidden_states: Tensor, positions: Tensor) -> Tensor:
    """Select one token per sequence: (B, L, width) and (B,) -> (B, 1, width)."""
    return hidden_states.gather(1, positions[:, None, None].expand(-1, 1, hidden_states.shape[2]))


def encode_in_buckets(encode: Callable[[Tensor], Tensor], texts: Tensor, lengths: Tensor) -> Tensor:
    """Compute `encode(texts)` in buckets of similar length, each trimmed of its padding."""
    buckets = bucket_by_length(lengths)
    embeddings = torch.cat([encode(texts[indices, :length]) for indices, length in buckets])
    inverse_permutation = torch.cat([indices for indices, _ in buckets]).argsort()
    return embeddings.index_select(0, inverse_permutation)


def bucket_by_length(lengths: Tensor) -> list[tuple[Tensor, int]]:
    """Return each bucket's indices, and its maximum length rounded up to `LENGTH_MULTIPLE`."""
    buckets = lengths.argsort(stable=True).chunk(LENGTH_BUCKET_COUNT)
    return [(indices, round_up_length(lengths[indices[-1]])) for indices in buckets]


def round_up_length(length: Tensor) -> int:
    return math.ceil(int(length) / LENGTH_MULTIPLE) * LENGTH_MULTIPLE
