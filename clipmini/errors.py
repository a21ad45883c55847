"""Errors that the user can fix. The CLI prints them without a traceback."""

import importlib.util
from types import ModuleType


class ClipminiError(Exception):
    """An error whose message names the cause and, where there is one, the fix."""


def require(condition: object, message: str) -> None:
    """Raise `ClipminiError(message)` unless `condition` is truthy."""
    if not condition:
        raise ClipminiError(message)


def require_range(option: str, value: float | None, minimum: float, maximum: float | None = None) -> None:
    """Raise unless the `value` of `--option` is None or lies in the closed range."""
    allowed = f"at least {minimum}" if maximum is None else f"from {minimum} to {maximum}"
    is_valid = value is None or (minimum <= value and (maximum is None or value <= maximum))
    require(is_valid, f"--{option} is {value}, but must be {allowed}.")


def require_extra(package: str, extra: str) -> None:
    """Raise, naming the install command for `extra`, unless `package` is installed."""
    require(
        importlib.util.find_spec(package),
        f'{package} is not installed. In the clipmini directory, run: pip install -e ".[{extra}]"',
    )


def import_extra(module: str, extra: str) -> ModuleType:
    """Import `module`, which the optional dependency group `extra` provides."""
    require_extra(module.partition(".")[0], extra)
    return importlib.import_module(module)
