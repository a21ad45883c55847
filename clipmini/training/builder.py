"""Building the module, the data module and the Trainer from a `RunConfig`."""

import logging
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import BatchSizeFinder, Checkpoint, LearningRateFinder, ModelSummary, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from clipmini import devices
from clipmini.checkpoint.checkpoint import RunMetadata
from clipmini.checkpoint.mutability import select_storable
from clipmini.checkpoint.settings import Settings
from clipmini.data.datamodule import ClipData
from clipmini.errors import ClipminiError, require_range
from clipmini.training.callbacks.checkpointing import AtomicCheckpointIO, RunCheckpointer
from clipmini.training.callbacks.figures import FigureLogger
from clipmini.training.callbacks.progress import RunProgressBar, ThroughputMonitor
from clipmini.training.callbacks.run_directory import RunDirectory, RunLogger
from clipmini.training.callbacks.stopping import ResumableEarlyStopping, SignalHandler, TimeLimit
from clipmini.training.callbacks.summary import StartupSummary
from clipmini.training.callbacks.threads import ThreadLimit
from clipmini.training.callbacks.validation import ValidationSchedule
from clipmini.training.checks import require_step_limit
from clipmini.training.custom_optimizer import override_optimizers
from clipmini.training.module import ClipModule
from clipmini.training.run_config import RunConfig
from clipmini.version import __version__


class Run(NamedTuple):
    module: ClipModule
    data: ClipData
    trainer: Trainer


def build_training_run(
    config: RunConfig, custom_components: dict[str, Any] | None = None
) -> tuple[Run, RunCheckpointer | None]:
    """Build a run with all callbacks of `clipmini fit`. Their order matters: decide to stop, save, then draw."""
    args, trainer_args = config.args, config.args.trainer
    require_range("validations", args.validations, 1)
    require_range("threads", args.threads, 1, 1024)
    if trainer_args.fast_dev_run:
        return build_run(config, [StartupSummary(None)], custom_components=custom_components), None
    require_step_limit(trainer_args.max_steps, trainer_args.max_epochs)  # Lightning would default to 1,000 epochs

    logger = None if trainer_args.logger is False else RunLogger()
    get_settings = partial(_get_initial_settings, config)
    run_directory = RunDirectory(config.root, config.name, config.run_directory, get_settings, logger)
    callbacks: list[Callback] = [run_directory, StartupSummary(run_directory)]
    if args.threads:
        callbacks.append(ThreadLimit(args.threads))
    if trainer_args.max_time:  # Lightning would put its timer last, too late for the stopping run to be validated
        callbacks.append(TimeLimit(trainer_args.max_time))
    has_interval = trainer_args.check_val_every_n_epoch is not None or trainer_args.val_check_interval is not None
    callbacks += [ValidationSchedule(None if has_interval else args.validations), ThroughputMonitor()]
    if args.early_stopping:
        callbacks.append(ResumableEarlyStopping(args.early_stopping))
    checkpointer = None
    if trainer_args.enable_checkpointing is not False:
        checkpointer = RunCheckpointer(run_directory, SignalHandler(), _build_run_metadata(config))
        callbacks = [checkpointer.signal_handler, *callbacks, checkpointer]
    if logger and args.pictures:
        callbacks.append(FigureLogger(logger))
    return build_run(config, callbacks, logger, custom_components), checkpointer


def build_run(
    config: RunConfig,
    callbacks: Sequence[Callback] = (),
    logger: Logger | None = None,
    custom_components: dict[str, Any] | None = None,
) -> Run:
    """Build a run. `callbacks` and `logger` are added to those that the settings name."""
    silence_lightning()
    seed_everything(config.args.seed_everything, workers=True, verbose=False)
    instantiated = config.parser.instantiate(config.args)
    module = ClipModule(**_get_arguments(instantiated.model) | (custom_components or {}))
    optimizer, scheduler = config.settings.get("optimizer"), config.settings.get("lr_scheduler")
    if optimizer or scheduler:
        override_optimizers(module, optimizer, scheduler)
    data = build_data(config)
    if config.checkpoint:
        module.initialize_from(config.checkpoint, config.is_new_run)
    options = _get_arguments(instantiated.trainer)
    options |= _merge_plugins(options, callbacks, logger, config.is_new_run) | _resolve_automatic_options(options)
    if config.args.model.pretrained and config.is_new_run:
        options["num_sanity_val_steps"] = -1  # validates the base model, so that best.ckpt is never worse than it
    try:
        return Run(module, data, Trainer(**options))
    except (ValueError, TypeError, MisconfigurationException) as error:
        raise ClipminiError(f"A --trainer setting is invalid: {error}") from error


def build_data(config: RunConfig) -> ClipData:
    return ClipData(**config.args.data.as_dict())


def _build_run_metadata(config: RunConfig) -> RunMetadata:
    storable = select_storable(config.settings)
    settings = {name: value for name, value in storable.items() if not name.startswith(("model.", "data."))}
    return RunMetadata(config.name, version=__version__, recipe=select_storable(config.recipe), settings=settings)


def _get_initial_settings(config: RunConfig, trainer: Any) -> tuple[str, Settings]:
    """Return the settings as YAML and as a flat dictionary, with the absolute data path and the Tuner's results."""
    module = trainer.lightning_module
    overrides = {"ckpt_path": None, "model.lr": module.hparams["lr"]}
    if module.data:
        overrides |= {"data.source": module.data.hparams["source"], "data.batch_size": module.data.batch_size}
    return config.dump_yaml(overrides), select_storable(config.settings | overrides)


def _get_arguments(group: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(group).items() if not name.startswith("__")}


def _merge_plugins(
    options: dict[str, Any], run_callbacks: Sequence[Callback], logger: Logger | None, is_new_run: bool
) -> dict[str, Any]:
    """Return the Trainer's callbacks, loggers and plugins: those of `options` combined with clipmini's."""
    user_callbacks = _to_list(options["callbacks"])
    if not is_new_run:  # the run keeps the values that these found at its start
        user_callbacks = [c for c in user_callbacks if not isinstance(c, LearningRateFinder | BatchSizeFinder)]
    # User callbacks run once the run directory exists, and can request a stop before validation and saving.
    leading = [callback for callback in run_callbacks if isinstance(callback, SignalHandler | RunDirectory)]
    callbacks = [*leading, *user_callbacks, *(callback for callback in run_callbacks if callback not in leading)]

    def has_callback(callback_class: type) -> bool:
        return any(isinstance(callback, callback_class) for callback in callbacks)

    if options["enable_progress_bar"] is not False and not has_callback(ProgressBar):
        callbacks.append(RunProgressBar())
    if options["enable_model_summary"] and not has_callback(ModelSummary):
        callbacks.append(ModelSummary(max_depth=3))  # deep enough to show a backbone
    loggers = [*_to_list(logger), *(other for other in _to_list(options["logger"]) if other is not True)]
    return {
        "callbacks": callbacks,
        "logger": loggers or False,
        "plugins": [*_to_list(options["plugins"]), AtomicCheckpointIO()],
        "enable_checkpointing": has_callback(Checkpoint),  # otherwise Lightning would add a ModelCheckpoint
    }


def _resolve_automatic_options(options: dict[str, Any]) -> dict[str, Any]:
    resolved: dict[str, Any] = {}
    if options["accelerator"] in ("auto", "gpu", "cpu", "mps", "cuda"):
        device = devices.select_device(options["accelerator"])
        default_precision = "bf16-mixed" if devices.has_fast_bfloat16(device) else "32-true"
        resolved |= {"accelerator": device.type, "precision": options["precision"] or default_precision}
    if options["check_val_every_n_epoch"] is None and not isinstance(options["val_check_interval"], int):
        resolved["check_val_every_n_epoch"] = 1
    return resolved


def _to_list(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [value] if value else []


def silence_lightning() -> None:
    """Hide Lightning's tips and inapplicable warnings, but not the output of tools that the user enabled."""
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for name in ("profilers", "callbacks.model_summary", "tuner"):
        logging.getLogger(f"lightning.pytorch.{name}").setLevel(logging.INFO)
    for message in (
        "The number of training batches",
        ".*isinstance.treespec, LeafSpec",
        ".*does not have many workers",
        "You requested to overfit but enabled",
    ):
        warnings.filterwarnings("ignore", message)
