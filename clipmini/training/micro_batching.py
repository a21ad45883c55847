"""A contrastive batch that exceeds memory or spans devices: gradient checkpointing with all-gather."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from clipmini.model.tower import Tower


class GlobalBatchRunner:
    """Runs a tower on `image_count` local samples in micro-batches, and gathers the embeddings of all processes."""

    def __init__(self, module: LightningModule, image_count: int, micro_batch_size: int | None) -> None:
        self.module = module
        self.micro_batch_count = math.ceil(image_count / micro_batch_size) if micro_batch_size else 1

    def __call__(self, tower: Tower, inputs: Tensor) -> Tensor:
        """Return the global batch's embeddings in rank order. Gradients flow back to every process."""
        count = min(self.micro_batch_count, len(inputs) // 2)  # BatchNorm needs two samples
        embeddings = (_embed_micro_batches(tower, inputs, count) if count > 1 else tower.embed(inputs)).float()
        if not torch.distributed.is_initialized():
            return embeddings
        return torch.as_tensor(self.module.all_gather(embeddings, sync_grads=True)).flatten(0, 1)


def _embed_micro_batches(tower: Tower, inputs: Tensor, count: int) -> Tensor:
    """Store no activations. The backward pass recomputes each micro-batch with the same RNG state."""

    def get_contexts() -> tuple[Any, Any]:  # for the forward pass, and for the recomputation
        return nullcontext(), preserve_buffers(tower)

    return torch.cat(
        [checkpoint(tower.embed, x, use_reentrant=False, context_fn=get_contexts) for x in inputs.tensor_split(count)]
    )


@contextmanager
def preserve_buffers(model: nn.Module) -> Iterator[None]:
    """Keep an extra forward pass from updating BatchNorm's running statistics."""
    snapshots = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        yield
    finally:
        for buffer, value in snapshots:
            buffer.data.copy_(value)
