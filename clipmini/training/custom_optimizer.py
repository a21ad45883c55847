"""A user's optimizer or scheduler, from `--optimizer` and `--lr_scheduler` or from `configure_optimizers`."""

import copy
from types import SimpleNamespace
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import LightningCLI, instantiate_class
from lightning.pytorch.utilities.types import LRSchedulerConfig

from clipmini.errors import ClipminiError, require
from clipmini.training.optimizer import MuonAdamW

type ClassSpecification = dict[str, Any]  # `class_path` and `init_args`


def override_optimizers(
    module: LightningModule, optimizer: ClassSpecification | None, scheduler: ClassSpecification | None
) -> None:
    """Replace `module.configure_optimizers`, as LightningCLI does. A scheduler alone drives the default optimizer."""
    build_default_optimizer = module.configure_optimizers

    def configure_optimizers() -> Any:
        parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
        try:
            instance: Any = instantiate_class(parameters, optimizer) if optimizer else build_default_optimizer()
            scheduler_instance = instantiate_class(instance, scheduler) if scheduler else None
            return LightningCLI.configure_optimizers(module, instance, scheduler_instance)
        except (ValueError, TypeError) as error:
            raise ClipminiError(f"An --optimizer or --lr_scheduler setting is invalid: {error}") from error

    module.configure_optimizers = configure_optimizers  # type: ignore[method-assign]


def _get_user_schedulers(trainer: Trainer) -> list[LRSchedulerConfig]:
    """Return the scheduler configs, other than that of the Tuner's sweep."""
    configs = trainer.lr_scheduler_configs
    return [config for config in configs if not type(config.scheduler).__module__.startswith("lightning.pytorch.tuner")]


def has_default_schedule(trainer: Trainer) -> bool:
    return isinstance(trainer.optimizers[0], MuonAdamW) and not _get_user_schedulers(trainer)


def get_class_names(trainer: Trainer) -> list[str]:
    schedulers = [config.scheduler for config in _get_user_schedulers(trainer)]
    return [type(instance).__name__ for instance in (*trainer.optimizers, *schedulers)]


def require_stored_names(trainer: Trainer, stored_names: list[str] | None) -> None:
    """Raise if a resumed run would load the state of other classes."""
    names = get_class_names(trainer)
    require(
        not stored_names or stored_names == names,
        f"This checkpoint was trained with {' and '.join(stored_names or ())}, not {' and '.join(names)}. A checkpoint "
        "never names your code, so give --optimizer and --lr_scheduler again, or --config with the run's config.yaml.",
    )


def make_plateau_resumable(trainer: Trainer) -> None:
    """Schedule ReduceLROnPlateau by the batch index. By the epoch, Lightning skips its first update after a resume."""
    for config in trainer.lr_scheduler_configs:
        if config.reduce_on_plateau and (config.interval, config.frequency) == ("epoch", 1):
            config.interval, config.frequency = "step", int(trainer.num_training_batches)


def store_pending_plateau_update(checkpoint: dict[str, Any], trainer: Trainer) -> None:
    """Apply ReduceLROnPlateau's update to a `checkpoint` from a validation hook. Lightning applies it only later."""
    if not (trainer.validating and trainer.state.fn == "fit"):
        return
    for index, config in enumerate(trainer.lr_scheduler_configs if "lr_schedulers" in checkpoint else ()):
        is_due = config.interval == "step" and trainer.global_step % config.frequency == 0
        if config.reduce_on_plateau and is_due and config.monitor in trainer.callback_metrics:
            scheduler: Any = copy.copy(config.scheduler)
            scheduler.optimizer = SimpleNamespace(param_groups=checkpoint["optimizer_states"][0]["param_groups"])
            scheduler.step(trainer.callback_metrics[config.monitor])
            checkpoint["lr_schedulers"][index] = scheduler.state_dict()
