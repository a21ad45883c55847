"""Counts the reads that would synchronize with an asynchronous device, which the CPU simulates."""

from collections import Counter

import pytest
import torch
from helpers import RECIPES, find_checkpoint, get_recipe_args
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from clipmini import devices
from clipmini.checkpoint.checkpoint import Checkpoint
from clipmini.training.module import ClipModule

READS = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2")


class SynchronizationCounter(TorchDispatchMode):
    """Treats every tensor that is derived from a parameter as being on the device."""

    def __init__(self):
        super().__init__()
        self.on_device, self.by_step, self.step = WeakIdKeyDictionary(), Counter(), 0

    def is_on_device(self, leaf):
        return isinstance(leaf, torch.nn.Parameter) or (isinstance(leaf, torch.Tensor) and leaf in self.on_device)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if any(map(self.is_on_device, tree_leaves((args, kwargs)))):
            self.by_step[self.step] += operator.name().removeprefix("aten::") in READS
            self.on_device.update({leaf: True for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)})
        return result


@pytest.fixture
def simulate_accelerator(monkeypatch):
    monkeypatch.setattr(devices, "is_asynchronous", lambda _: True)
    monkeypatch.setattr("clipmini.training.module.verify_device_numerics", lambda *_: None)


@pytest.fixture
def count_synchronizations(run_cli, monkeypatch, simulate_accelerator):
    def run(*args):
        counter = SynchronizationCounter()
        for name in ("tolist", "cpu", "numpy"):  # on a CPU, these are not dispatched

            def count_read(tensor, read=getattr(torch.Tensor, name)):
                counter.by_step[counter.step] += counter.is_on_device(tensor)
                return read(tensor)

            monkeypatch.setattr(torch.Tensor, name, count_read)
        monkeypatch.setattr(
            ClipModule, "on_train_batch_start", lambda m, *_: setattr(counter, "step", m.global_step + 1)
        )
        options = ["--trainer.max_steps=5", "--trainer.log_every_n_steps=4", "--trainer.limit_val_batches=0"]
        with counter:
            run_cli("fit", *args, *options, "--data.batch_size=4", "--trainer.accelerator=cpu")
        return [counter.by_step[step] for step in (2, 3, 4)]

    return run


@pytest.mark.parametrize("recipe", RECIPES)
def test_only_logging_steps_synchronize(count_synchronizations, recipe, image_directory, encoders):
    *ordinary, logged = count_synchronizations(*get_recipe_args(recipe, image_directory, encoders))
    assert ordinary == [0, 0]
    assert logged > 0


def test_injected_synchronization_is_counted(count_synchronizations, monkeypatch):
    monkeypatch.setattr(ClipModule, "on_before_backward", lambda self, loss: bool(loss.isfinite()))
    assert count_synchronizations()[:2] == [1, 1]


def test_deferred_non_finite_loss_is_not_saved(run_failing, tiny, monkeypatch, simulate_accelerator):
    compute_loss = ClipModule.compute_loss

    def infinite_at_step_6(self, batch):  # the gradients and weights stay finite
        loss, accuracy = compute_loss(self, batch)
        return loss + (torch.inf if self.global_step == 5 else 0), accuracy

    monkeypatch.setattr(ClipModule, "compute_loss", infinite_at_step_6)
    assert "at step 6" in run_failing(*tiny, "--trainer.log_every_n_steps=50")
    assert 0 < Checkpoint.read(find_checkpoint(".")).step < 6
