"""Terminal output. All text is escaped here, so that a caption or a file name cannot inject control codes."""

import json
import logging
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from clipmini.io.text import escape_text

OUT_OF_MEMORY_MESSAGE = (
    "There is not enough memory. Lower --data.batch_size, --data.image_size, --model.text.context_length or a tower's "
    "width, or set --model.micro_batch_size."
)


def print_lines(*lines: object) -> None:
    print(escape_text("\n".join(map(str, lines))), flush=True)


def print_paths(paths: Iterable[str]) -> None:
    """Print one path per line. A pipe receives the exact bytes, so that another program can open each file."""
    for path in paths:
        safe_path = f"./{path}" if path.startswith("-") else path  # which a program would read as an option
        if sys.stdout.isatty():
            print_lines(safe_path.replace("\n", "\\n"))
        elif "\n" in path:
            logging.getLogger(__name__).warning(f"Skipped {path!r}, whose name has a line break. --json includes it.")
        else:
            sys.stdout.buffer.write(os.fsencode(safe_path) + b"\n")


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))  # escapes all non-ASCII characters


def format_table(rows: Iterable[Sequence[Any]], headers: Sequence[str], **options: Any) -> str:
    from tabulate import tabulate

    cells = [["" if cell is None else escape_text(str(cell)).replace("\n", "\\n") for cell in row] for row in rows]
    return tabulate(cells, headers, disable_numparse=True, **options)


def exit_with_error(message: str) -> NoReturn:
    print(f"error: {escape_text(message)}", file=sys.stderr)
    raise SystemExit(1) from None


def is_out_of_memory(error: Exception) -> bool:
    """Match the message of each of torch's allocators, which have no common exception type."""
    patterns = ("can't allocate memory", "out of memory", "Invalid buffer size", "size calculation overflowed")
    return isinstance(error, MemoryError) or any(pattern in str(error) for pattern in patterns)


class EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_text(super().format(record))


def configure_logging() -> None:
    """Send clipmini's log to stderr."""
    handler = logging.StreamHandler()
    handler.setFormatter(EscapingFormatter())
    log = logging.getLogger("clipmini")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
