"""The `clipmini` command. Only this package prints or exits. Each command is a module with a `run_command`."""

from clipmini.cli.entry_point import main

__all__ = ["main"]
