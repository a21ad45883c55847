"""`clipmini report`."""

from pathlib import Path
from typing import Any

from clipmini.cli.model_loading import load_model
from clipmini.cli.terminal import print_lines
from clipmini.reporting.report import write_report


def run_command(
    ckpt_paths: list[str], output: Path, source: str | None = None, split: str | None = None, **model_options: Any
) -> None:
    models = (load_model(path, source=source, **model_options) for path in ckpt_paths)
    print_lines(write_report(models, output, source, split))
