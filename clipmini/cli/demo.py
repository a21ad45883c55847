"""`clipmini demo`."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from clipmini.cli.model_loading import load_model
from clipmini.cli.terminal import print_lines
from clipmini.data.readers.tables import read_captions
from clipmini.io.cleanup import ensure_cleanup
from clipmini.reporting.demo import launch_demo


def run_command(
    images: Path | None = None,
    captions: Path | None = None,
    source: str | None = None,
    port: int | None = None,
    **model_options: Any,
) -> None:
    model = load_model(source=source, **model_options)
    # Gradio keeps uploads and thumbnails in this directory, and would leave them while a tab is open.
    directory = tempfile.mkdtemp(prefix="clipmini-demo-")
    with ensure_cleanup(lambda: shutil.rmtree(directory, ignore_errors=True)):
        os.environ["GRADIO_TEMP_DIR"] = directory
        app = launch_demo(model, images, read_captions(captions) if captions else [], source, port)
        print_lines(f"Open {app.local_url} (Ctrl-C stops it)")
        app.block_thread()
