"""The resolved configuration of a command: the output of `clipmini.config`, and the input of the builder."""

from dataclasses import dataclass
from pathlib import Path

from jsonargparse import ArgumentParser, Namespace

from clipmini.checkpoint.checkpoint import Checkpoint
from clipmini.checkpoint.settings import Settings, flatten_settings


@dataclass(frozen=True)
class RunConfig:
    """Everything that a command decides before it does any work.

    Attributes:
        command: `fit`, `validate`, `test`, `predict` or `inspect`.
        parser: The command's parser, which serializes and instantiates `args`.
        args: Every setting, checked for its type.
        name: The recipe's name, which is that of its runs' parent directory.
        recipe: The contents of the config files.
        checkpoint: The checkpoint to resume or evaluate, or the initial weights of a new run.
        is_new_run: Whether training starts at step 0.
        run_directory: The existing directory in which a resumed run continues.
    """

    command: str
    parser: ArgumentParser
    args: Namespace
    name: str
    recipe: Settings
    checkpoint: Checkpoint | None = None
    is_new_run: bool = False
    run_directory: Path | None = None

    @property
    def settings(self) -> Settings:
        return flatten_settings(self.args.as_dict())

    @property
    def root(self) -> Path:
        """The directory that contains `lightning_logs`."""
        return Path(self.args.trainer.default_root_dir or ".")

    def dump_yaml(self, overrides: Settings | None = None) -> str:
        args = self.args.clone()
        for name, value in (overrides or {}).items():
            args[name] = value
        return self.parser.dump(args)
