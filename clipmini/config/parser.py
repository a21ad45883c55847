"""The parser of the commands that use a Trainer, built from the signatures of the data, the module and the Trainer."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Literal

from jsonargparse import ArgumentParser, Namespace
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LRSchedulerTypeTuple
from torch.optim import Optimizer

from clipmini.checkpoint.settings import Settings, flatten_settings
from clipmini.config.help import CHECKPOINT_HELP, TRAINER_COMMANDS
from clipmini.data.datamodule import ClipData
from clipmini.errors import ClipminiError, require
from clipmini.training.module import ClipModule

USAGE = "%(prog)s [--config RECIPE] [--data.source SOURCE] [--ckpt_path last|FILE] [options]"
TRAINER_DEFAULTS = {
    "trainer.devices": 1,
    "trainer.num_sanity_val_steps": 0,
    "trainer.enable_model_summary": False,
    "trainer.log_every_n_steps": 10,
    "trainer.check_val_every_n_epoch": None,
    "trainer.use_distributed_sampler": False,
}
# A run's config.yaml has these, but only their defaults are supported.
HIDDEN_OPTIONS = ("trainer.accumulate_grad_batches", "trainer.barebones")
NULLABLE_OPTIONS = (
    "model.loss",
    "trainer.num_sanity_val_steps",
    "trainer.enable_model_summary",
    "trainer.log_every_n_steps",
)


@cache
def get_parser(command: str) -> ArgumentParser:
    parser = ArgumentParser(
        prog=f"clipmini {command}",
        description=TRAINER_COMMANDS[command],
        usage=USAGE,
        exit_on_error=False,
        allow_abbrev=False,
    )
    add_argument = parser.add_argument
    add_argument("-c", "--config", action="config", help="A YAML file, or the name of a built-in recipe.")
    add_argument("--ckpt_path", type=str | None, help=CHECKPOINT_HELP)
    add_argument("--init_from", type=str | None, help="Start a new run from this checkpoint's weights.")
    add_argument("--seed_everything", type=int, default=0, help="Seed of the initial weights and of every batch.")
    add_argument("--validations", type=int, default=10, help="Maximum number of validations, evenly spaced.")
    add_argument("--early_stopping", type=int | None, help="Patience: validations without a better score.")
    add_argument("--pictures", type=bool, default=True, help="Log figures to TensorBoard.")
    add_argument("--threads", type=int | None, help="Number of CPU threads. Defaults to one per core.")
    if command == "predict":
        add_argument("--output", type=str, default="embeddings.npz", help="The .npz or .parquet file to write.")
    if command in ("test", "predict"):
        description = "Defaults to test or, for a new source without splits, to all images not trained on."
        add_argument("--split", type=Literal["train", "val", "test", "all"] | None, help=description)
    if command == "inspect":
        add_argument("--json", action="store_true", help="Print JSON, with every record.")
        add_argument("--output", type=str | None, help="Draw a contact sheet in this .png file.")
    parser.add_class_arguments(ClipData, "data", instantiate=False, sub_configs=True)
    parser.add_class_arguments(ClipModule, "model", instantiate=False, sub_configs=True, skip={"image_size"})
    for base_class, name, first_argument in (
        (Optimizer, "optimizer", "params"),
        (LRSchedulerTypeTuple, "lr_scheduler", "optimizer"),
    ):
        parser.add_subclass_arguments(base_class, name, skip={first_argument}, instantiate=False, fail_untyped=False)
    parser.add_class_arguments(Trainer, "trainer", instantiate=False, sub_configs=True, fail_untyped=False)
    parser.set_defaults(TRAINER_DEFAULTS)
    for action in parser._actions:
        if action.dest in HIDDEN_OPTIONS:
            action.help = argparse.SUPPRESS
    return parser


@contextmanager
def allow_local_imports(recipe_paths: Sequence[Path]) -> Iterator[None]:
    """Let class paths name modules beside a config file or in the working directory. Installed ones take precedence."""
    original = list(sys.path)
    sys.path += [str(directory.absolute()) for directory in (*(path.parent for path in recipe_paths), Path())]
    try:
        yield
    finally:
        sys.path[:] = original


def split_config_arguments(argv: list[str]) -> tuple[list[str], list[str]]:
    """Return the values of `--config`, and the remaining arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-c", "--config", action="append", default=[])
    known, remaining = parser.parse_known_args(argv)
    return known.config, remaining


def parse_arguments(command: str, argv: list[str], base: Settings, defaults: bool = True) -> Namespace:
    """Parse `argv`, which overrides `base`, which overrides the defaults."""
    parser = get_parser(command)
    try:
        namespace = parser.parse_object(Namespace(base).as_dict(), defaults=defaults)
        return parser.parse_args(argv, namespace=namespace, defaults=False)
    except argparse.ArgumentError as error:
        raise ClipminiError(f"{error}\n`clipmini {command} --help-all` lists the options.") from error


@cache
def get_default_settings(command: str) -> Settings:
    return flatten_settings(get_parser(command).get_defaults().as_dict())


def drop_empty_groups(command: str, settings: Settings) -> Settings:
    """Drop a heading such as `model:` whose lines are all commented out, which YAML reads as null."""
    groups = {name.rpartition(".")[0] for name in get_default_settings(command)}
    return {name: value for name, value in settings.items() if value is not None or name not in groups}


def require_non_null(command: str, args: Namespace) -> None:
    """Raise for a null where the default is not null, since jsonargparse accepts null for any type."""
    settings = flatten_settings(args.as_dict())
    for name, default in get_default_settings(command).items():
        is_nullable = default is None or name in NULLABLE_OPTIONS
        require(
            is_nullable or settings.get(name) is not None, f"--{name} needs a value, such as {json.dumps(default)}."
        )


def format_value(value: object) -> str:
    """Return `value` as a command-line argument."""
    if isinstance(value, list | tuple | dict | bool | None):
        return json.dumps(value, default=str, ensure_ascii=False)
    return str(value)
