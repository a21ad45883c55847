"""Process setup, dispatch to a command, and conversion of errors to one-line messages."""

import atexit
import gc
import io
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from clipmini.io.cleanup import STOP_SIGNALS, exit_on_signal

INTERRUPT_MESSAGE = "\nStopped. What was finished is kept; to continue, run the same command again.\n"


def main(args: Sequence[str] | None = None) -> None:
    """Run the command line `args`, which defaults to `sys.argv`."""
    has_succeeded = threading.Event()
    if args is None:  # the command is the whole process
        atexit.register(skip_interpreter_teardown, has_succeeded)  # registered first, so it runs last
    with exit_on_stop_signals(restore_handlers=args is not None):
        # Imported here, so that the signal handlers are installed first.
        from clipmini.cli.arguments import dispatch_command
        from clipmini.cli.terminal import OUT_OF_MEMORY_MESSAGE, configure_logging, exit_with_error, is_out_of_memory
        from clipmini.errors import ClipminiError

        configure_process()
        configure_logging()
        try:
            dispatch_command(list(sys.argv[1:] if args is None else args))
        except BrokenPipeError:  # as with `| head`
            raise SystemExit(128 + signal.SIGPIPE) from None
        except (ClipminiError, OSError) as error:
            exit_with_error(str(error))
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            exit_with_error(OUT_OF_MEMORY_MESSAGE)
        except KeyboardInterrupt:
            sys.stderr.write(INTERRUPT_MESSAGE)
            raise SystemExit(128 + signal.SIGINT) from None
    has_succeeded.set()


def skip_interpreter_teardown(has_succeeded: threading.Event) -> None:
    """Exit without destroying torch's and Lightning's modules, which takes up to a second."""
    if has_succeeded.is_set():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)


def configure_process() -> None:
    # Imports and large tables create millions of long-lived objects, and rescanning them would take seconds.
    gc.set_threshold(200_000)
    # By default OpenMP threads spin for a long time, which starves the thread that they wait for on a busy machine.
    # GNU's and LLVM's runtimes read these variables when torch is imported.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
        os.environ.setdefault("KMP_BLOCKTIME", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # the terminal's encoding may lack a caption's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    # Figures go only to files. A notebook's backend would be inherited, and may not be installed.
    if "matplotlib" not in sys.modules:
        os.environ["MPLBACKEND"] = "agg"


@contextmanager
def exit_on_stop_signals(restore_handlers: bool) -> Iterator[None]:
    """Exit immediately on a signal, since an import can swallow a KeyboardInterrupt or turn it into another error.

    This is safe because files are written atomically. Training installs its own handler.
    """

    def handle_signal(signal_number: int, frame: object) -> None:
        with suppress(OSError):
            os.write(2, INTERRUPT_MESSAGE.encode())
        exit_on_signal(signal_number)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # An ignored SIGHUP or SIGTERM stays ignored, as nohup expects.
    signal_numbers = [n for n in STOP_SIGNALS if n == signal.SIGINT or signal.getsignal(n) != signal.SIG_IGN]
    previous_handlers = {number: signal.signal(number, handle_signal) for number in signal_numbers}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler if restore_handlers else signal.SIG_DFL)
