"""`clipmini fit`."""

import logging
import shlex
from contextlib import suppress
from pathlib import Path

import yaml

from clipmini.checkpoint.checkpoint import Checkpoint
from clipmini.checkpoint.mutability import Mutability, get_mutability, has_custom_code
from clipmini.checkpoint.runs import CONFIG_FILE
from clipmini.cli.metric_table import format_accuracy, format_metrics
from clipmini.cli.terminal import print_lines
from clipmini.config import parser
from clipmini.data.readers.source import resolve_source
from clipmini.devices import retain_freed_memory
from clipmini.errors import require
from clipmini.evaluation.baseline import compare_with_baseline
from clipmini.inference.encoder import Encoder
from clipmini.training.builder import Run, build_data, build_training_run
from clipmini.training.callbacks.checkpointing import RunCheckpointer
from clipmini.training.callbacks.stopping import TrainingInterrupted
from clipmini.training.run_config import RunConfig

log = logging.getLogger(__name__)


def run_command(config: RunConfig) -> None:
    resumed = None if config.is_new_run else config.checkpoint
    if config.checkpoint:
        log.info(f"{'Resuming' if resumed else 'Starting from the weights of'} {config.checkpoint.describe()}.")
    if resumed and (outcome := _describe_finished_run(config, resumed)):
        _require_same_data(config, resumed)
        print_lines(f"{resumed.path} {outcome}")
        return
    if not config.args.model.micro_batch_size:  # which suggests that memory is scarce
        retain_freed_memory()

    run, checkpointer = build_training_run(config)
    module, data, trainer = run
    try:
        trainer.fit(module, datamodule=data, ckpt_path=resumed.path if resumed else None)
    except TrainingInterrupted as interruption:
        if checkpointer and trainer.is_global_zero:
            command = _format_resume_command(config, checkpointer.get_path("last"))
            with suppress(OSError):  # the terminal may be closed
                print_lines(f"Saved at step {interruption.step}. To resume:", f"  {command}")
        trainer.strategy.barrier()
        raise SystemExit(128 + interruption.signal_number) from None
    if checkpointer and trainer.is_global_zero:
        _print_outcome(config, run, checkpointer)


def _describe_finished_run(config: RunConfig, checkpoint: Checkpoint) -> str:
    """Return why the run has no steps left and how to extend it, or an empty string if it has some."""
    progress = {"max_steps": checkpoint.step, "max_epochs": checkpoint.epoch}
    for name, count in progress.items():
        limit = config.args.trainer[name] or -1
        require(not 0 < limit < count, f"--trainer.{name} is {limit}, but the checkpoint has already done {count}.")
    if any((config.args.trainer[name] or -1) == count for name, count in progress.items()):
        return f"finished at step {checkpoint.step}. To continue, raise --trainer.max_steps."
    patience, stored_patience = config.args.early_stopping, checkpoint.run.settings.get("early_stopping")
    if checkpoint.run.stopped_early and patience and stored_patience and patience <= stored_patience:
        return f"stopped early at step {checkpoint.step}. To continue, raise --early_stopping above {stored_patience}."
    return ""


def _require_same_data(config: RunConfig, checkpoint: Checkpoint) -> None:
    """Raise if --data.source is another dataset. A finished run loads no data, so nothing else would notice."""
    source = config.args.data.source
    require(
        resolve_source(source) == checkpoint.source
        or build_data(config).dataset.matches_provenance(checkpoint.provenance),
        f"{checkpoint.path} was trained on {checkpoint.source}, not on {source}. To start a run on {source}, omit "
        "--ckpt_path.",
    )


def _print_outcome(config: RunConfig, run: Run, checkpointer: RunCheckpointer) -> None:
    metadata, step = checkpointer.metadata, run.trainer.global_step
    best, planned_steps = metadata.best, metadata.planned_steps or 0
    if best and hasattr(run.module, "retrieval"):
        print_lines("", format_metrics(best, run.module.retrieval, "val", "val"))
        if run.module.classification and "class_acc" in best:
            print_lines(format_accuracy(best, run.module.classification, "val"))
        is_at_chance = run.module.retrieval.describe_chance_result(best)
        title = "The checkpoint with these scores" if is_at_chance else "Best checkpoint"
        print_lines(f"{title} (step {best['step']} of {planned_steps}): {checkpointer.get_path('best')}")
        if run.module.architecture.pretrained:
            _print_baseline_comparison(run, checkpointer.get_path("best"))
    else:
        print_lines(f"Last checkpoint: {checkpointer.get_path('last')}")
    if step < planned_steps and metadata.stopped_early:
        metric = f"val/{metadata.selection_metric}"
        print_lines(f"The run stopped early at step {step} of {planned_steps}, since {metric} was no longer improving.")
    elif step == 0 and best and best.get("balanced_acc") == 1:
        print_lines(
            "The text head alone classifies every validation image, so the image tower is unchanged. To adapt it too:",
            f"  {_format_resume_command(config, checkpointer.get_path('last'))}",
        )
    elif step < planned_steps:
        print_lines(
            f"The run is not finished: it stopped at step {step} of {planned_steps}. To resume:",
            f"  {_format_resume_command(config, checkpointer.get_path('last'))}",
        )


def _print_baseline_comparison(run: Run, checkpoint_path: Path) -> None:
    log.info("Comparing it with the zero-shot base model on the test split.")
    precision = "float32" if run.trainer.precision == "32-true" else "fast"
    model = Encoder(Checkpoint.read(checkpoint_path), str(run.trainer.strategy.root_device), precision=precision)
    print_lines(compare_with_baseline(model, run.data.splits.test, run.data.dataset.get_classes()).sentence)


def _format_resume_command(config: RunConfig, checkpoint_path: Path) -> str:
    """Return the command, with those non-default Trainer settings that a checkpoint does not store."""
    command = ["clipmini", "fit", "--ckpt_path", str(checkpoint_path)]
    defaults = parser.get_default_settings(config.command)
    if has_custom_code(config.settings):
        command += ["--config", str(checkpoint_path.parent.parent / CONFIG_FILE)]
    for key, value in yaml.safe_load(config.dump_yaml())["trainer"].items():
        name = f"trainer.{key}"
        if get_mutability(name) is Mutability.NOT_STORED and key != "default_root_dir" and value != defaults[name]:
            command += [f"--{name}", parser.format_value(value)]
    return shlex.join(command)
