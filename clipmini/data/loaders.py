"""DataLoaders over `TrainBatches` and `EvalBatches`."""

import os
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler, SequentialSampler

from clipmini import devices
from clipmini.data.batches import EvalBatches, Step, TrainBatch, TrainBatches
from clipmini.io.cached_tensors import CachedTensors
from clipmini.io.cleanup import STOP_SIGNALS

MAX_DEVICE_BYTES = 1 << 30  # of training images. A Mac's GPU shares as little as 8 GB with everything else


class StepSampler(DistributedSampler[Step]):
    """Yields one epoch of steps, starting from the run's current step.

    `TrainBatches` does its own sharding. Subclassing DistributedSampler keeps Lightning from adding another.
    """

    def __init__(self, steps_per_epoch: int, get_next_step: Callable[[], Step]) -> None:
        self.steps_per_epoch, self.get_next_step = steps_per_epoch, get_next_step

    def __len__(self) -> int:
        return self.steps_per_epoch

    def __iter__(self) -> Iterator[Step]:
        start, total = self.get_next_step()
        for number in range(start, start + self.steps_per_epoch):
            yield Step(number, total)


class OverfitSampler(StepSampler, SequentialSampler):
    """Repeats the run's first `batch_count` batches. Lightning would replace any but a SequentialSampler."""

    def __init__(self, steps_per_epoch: int, get_next_step: Callable[[], Step], batch_count: int) -> None:
        super().__init__(steps_per_epoch, get_next_step)
        self.batch_count = batch_count

    def __iter__(self) -> Iterator[Any]:
        return (step._replace(number=step.number % self.batch_count) for step in super().__iter__())


class PrefetchedBatches(Dataset[TrainBatch]):
    """Builds the next step's batch in a thread. On macOS, a worker process takes seconds to start."""

    def __init__(self, batches: TrainBatches) -> None:
        self.batches = batches
        self.executor = ThreadPoolExecutor(1)
        self.futures: dict[Step, Future[TrainBatch]] = {}

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, step: Step) -> TrainBatch:
        batch = self.futures[step].result() if step in self.futures else self.batches[step]
        next_step = step._replace(number=step.number + 1)
        self.futures = {next_step: self.executor.submit(self.batches.__getitem__, next_step)}
        return batch


class DeviceBatches(Dataset[TrainBatch]):
    """Keeps the training images on an accelerator, and augments them there. A step copies only indices and texts.

    Args:
        batches: The batches, for which `can_keep_on_device` holds.
        device: The accelerator.
        trim_texts: Shortens a batch of texts, on the CPU.
    """

    def __init__(self, batches: TrainBatches, device: torch.device, trim_texts: Callable[[Tensor], Tensor]) -> None:
        self.batches, self.trim_texts = batches, trim_texts
        self.images = batches.inputs.images.read_all().to(device)

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, step: Step) -> TrainBatch:
        batch, get_transforms = self.batches.sample_batch(step)
        batch, transforms = batch._replace(texts=self.trim_texts(batch.texts)), get_transforms(self.images.shape[1])
        batch, transforms = devices.move_in_one_copy((batch, transforms), self.images.device)
        return batch._replace(images=transforms.apply(self.images[batch.images]))


def can_keep_on_device(batches: TrainBatches) -> bool:
    images = batches.inputs.images
    return isinstance(images, CachedTensors) and len(images) * images.row_bytes <= MAX_DEVICE_BYTES


class WorkerDataLoader(DataLoader[Any]):
    """Starts its workers with `STOP_SIGNALS` blocked, so that they survive until they have left the process group."""

    def __iter__(self) -> Any:
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            return super().__iter__()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def accelerate_batches(
    batches: TrainBatches, device: torch.device, trim_texts: Callable[[Tensor], Tensor] | None
) -> Dataset[TrainBatch]:
    """Return the fastest way to build `batches` for `device` in the training process.

    `trim_texts` is None if the texts are strings, which no model has preprocessed.
    """
    is_accelerated = devices.is_asynchronous(device)
    if is_accelerated and trim_texts and can_keep_on_device(batches):
        return DeviceBatches(batches, device, trim_texts)
    # Without an idle core, the prefetching thread would only slow training down.
    has_idle_core = is_accelerated or torch.get_num_threads() < (os.cpu_count() or 1)
    return PrefetchedBatches(batches) if has_idle_core else batches


def build_train_loader(
    batches: TrainBatches,
    get_next_step: Callable[[], Step],
    num_workers: int,
    device: torch.device,
    trim_texts: Callable[[Tensor], Tensor] | None,
) -> DataLoader[Any]:
    dataset = batches if num_workers else accelerate_batches(batches, device, trim_texts)
    return _build_loader(dataset, StepSampler(batches.steps_per_epoch, get_next_step), num_workers)


def build_overfit_loader(
    batches: TrainBatches, get_next_step: Callable[[], Step], limit: int | float
) -> DataLoader[Any]:
    """`limit` is the Trainer's `overfit_batches`: a count, or a fraction of an epoch."""
    batch_count = limit if isinstance(limit, int) else int(limit * batches.steps_per_epoch)
    sampler = OverfitSampler(batches.steps_per_epoch, get_next_step, min(batch_count, batches.steps_per_epoch))
    return _build_loader(batches, sampler, num_workers=0)


def build_eval_loader(batches: EvalBatches, rank: int, world_size: int) -> DataLoader[Any]:
    return _build_loader(batches, DistributedSampler(batches, world_size, rank, shuffle=False), num_workers=0)


def _build_loader(batches: Dataset[Any], sampler: DistributedSampler[Any], num_workers: int) -> DataLoader[Any]:
    return (WorkerDataLoader if num_workers else DataLoader)(
        batches,
        batch_size=None,  # each item is a batch
        sampler=sampler,
        collate_fn=_identity,
        generator=torch.Generator(),  # starting an epoch must not advance the global RNG
        num_workers=num_workers,
        persistent_workers=num_workers > 0,
        # torch's workers exit when their parent dies. Under forkserver that parent is the server, not the trainer.
        multiprocessing_context="spawn" if num_workers else None,
        worker_init_fn=_leave_process_group,
    )


def _identity(batch: Any) -> Any:
    return batch


def _leave_process_group(worker_id: int) -> None:
    """Detach from signals sent to the process group, so that the trainer can finish its step and save."""
    os.setpgrp()
    for signal_number in signal.sigpending().intersection(STOP_SIGNALS):
        signal.sigwait({signal_number})
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
