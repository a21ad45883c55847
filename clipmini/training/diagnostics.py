"""The measurements of `clipmini doctor`, each on a recipe's own model."""

import tempfile
import time
import warnings
from pathlib import Path

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn.utils import parameters_to_vector

from clipmini.data.batches import Step
from clipmini.data.loaders import accelerate_batches
from clipmini.training import device_check
from clipmini.training.builder import Run, build_run
from clipmini.training.callbacks.checkpointing import AtomicCheckpointIO
from clipmini.training.loop_state import get_data_source
from clipmini.training.run_config import RunConfig

TIMED_STEPS, RESUME_STEPS = 5, 6


def compare_recipe_with_cpu(config: RunConfig, device: torch.device) -> list[device_check.CheckResult]:
    module, data, trainer = _set_up_run(config)
    step = device_check.get_step_settings(trainer, data)
    return device_check.compare_with_cpu(device, module.clip, module.architecture, module.optimizer_config, step)


def measure_resume_error(config: RunConfig, device: torch.device) -> float:
    """Return the relative error between the weights of an uninterrupted run and of one resumed halfway."""
    weights, halfway = [], RESUME_STEPS // 2
    warnings.filterwarnings("ignore", "Checkpoint directory .* exists")  # both runs use it
    with tempfile.TemporaryDirectory() as directory:
        for ckpt_path in (None, Path(directory, f"step={halfway}.ckpt")):
            module, data, _ = build_run(config)
            Trainer(
                accelerator=device.type,
                devices=1,
                max_steps=RESUME_STEPS,
                limit_val_batches=0,
                logger=False,
                enable_progress_bar=False,
                enable_model_summary=False,
                plugins=[AtomicCheckpointIO()],
                callbacks=[ModelCheckpoint(directory, "{step}", every_n_train_steps=halfway, save_top_k=-1)],
            ).fit(module, datamodule=data, ckpt_path=ckpt_path)
            weights.append(parameters_to_vector(module.parameters()).detach().cpu())
    return device_check.compute_max_relative_error(weights[1:], weights[:1])


def measure_step_seconds(config: RunConfig) -> float:
    """Return the mean duration of a step with its augmentation, in the recipe's precision and at all resolutions."""
    module, data, trainer = _set_up_run(config)
    device = trainer.strategy.root_device
    optimizer = module.to(device).configure_optimizers()
    batches = accelerate_batches(data.build_train_batches(), device, data.trim_texts)
    for _ in range(2):  # the first pass is a warmup
        start_time = time.perf_counter()
        for step in range(TIMED_STEPS):
            batch = module.transfer_batch_to_device(batches[Step(step, TIMED_STEPS)], device, 0)
            with trainer.precision_plugin.forward_context():
                loss, _ = module.compute_loss(batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        module.clip.logit_scale.item()  # synchronizes with the device
    return (time.perf_counter() - start_time) / TIMED_STEPS


def _set_up_run(config: RunConfig) -> Run:
    """Build the model as `Trainer.fit` would, without training."""
    module, data, trainer = run = build_run(config)
    module.trainer = data.trainer = trainer
    trainer.strategy.connect(module)
    get_data_source(trainer).instance = data
    module.setup("doctor")
    return run
