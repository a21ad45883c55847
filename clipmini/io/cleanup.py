"""Removal of temporary files when a signal terminates the process without unwinding the stack."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

_callbacks: list[Callable[[], None]] = []


@contextmanager
def ensure_cleanup(callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback` when the block exits, or when `exit_on_signal` is called inside the block."""
    _callbacks.append(callback)
    try:
        yield
    finally:
        callback()
        _callbacks.remove(callback)


def exit_on_signal(signal_number: int) -> NoReturn:
    """Run the pending cleanup callbacks, then exit immediately with status 128 + `signal_number`."""
    for callback in _callbacks[::-1]:
        with suppress(Exception):
            callback()
    os._exit(128 + signal_number)
