"""The commands that take the settings of the model, the data and the Trainer: resolve the config, then dispatch."""

import shlex
import signal

from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from clipmini.cli import evaluate, fit, inspect
from clipmini.config.resolve import resolve_config
from clipmini.errors import ClipminiError
from clipmini.training.device_check import DeviceMismatchError


def run_command(command: str, argv: list[str]) -> None:
    config = resolve_config(command, [argument for argument in argv if argument != "--print_config"])
    if "--print_config" in argv:
        print(config.dump_yaml())
        raise SystemExit(0)
    try:
        {"fit": fit, "inspect": inspect}.get(command, evaluate).run_command(config)
    except DeviceMismatchError as error:
        cpu_command = shlex.join(["clipmini", command, *argv, "--trainer.accelerator", "cpu"])
        raise ClipminiError(f"{error}\n  {cpu_command}") from error
    except MisconfigurationException as error:
        raise ClipminiError(str(error)) from error
    except SIGTERMException:  # raised before training starts, and Lightning would exit with 0
        raise SystemExit(128 + signal.SIGTERM) from None
