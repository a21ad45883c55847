"""Runs a whole command as a user would, and measures it from outside."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

CLIPMINI = [sys.executable, "-m", "clipmini"]
REFERENCE_COMMAND = [sys.executable, str(Path(__file__).with_name("reference") / "baseline.py")]
OVERHEAD_PATTERNS = {  # the rows of Lightning's profiler
    "validation": r"val_next|\.validation_step|ClipModule\.on_validation",
    "figures": r"FigureLogger\.on_(validation|train)_end",
    "CCA": r"FitCCAProjection\.",
    "saving": r" save_checkpoint",
}


@dataclass
class Measurement:
    seconds: float
    memory_gb: float  # the peak beyond mapped files on Linux; elsewhere, with them
    output: str


def measure_command(command: list[object], **environment: object) -> Measurement:
    with tempfile.TemporaryFile("w+") as output:
        variables = os.environ | {name: str(value) for name, value in environment.items()}
        start_time, peak = time.perf_counter(), 0
        process = psutil.Popen(list(map(str, command)), stdout=output, stderr=subprocess.STDOUT, env=variables)
        while process.poll() is None:
            with suppress(psutil.Error):
                memory = process.memory_info()
                peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.02)
        seconds = time.perf_counter() - start_time
        output.seek(0)
        text = output.read()
    if process.returncode:
        raise SystemExit(f"{command} failed:\n{text}")
    return Measurement(seconds, peak / 1e9, text)


def print_measurement(title: str, run: Measurement, line_count: int = 1) -> None:
    last_lines = run.output.splitlines()[-line_count:]
    print(f"{title}: {run.seconds:.0f} s, {run.memory_gb:.1f} GB", *last_lines, sep="\n  ", flush=True)


def parse_overhead_seconds(output: str) -> dict[str, float]:
    """Return the seconds of each kind of overhead, from the output of `--trainer.profiler simple`."""
    rows = [line.split("|") for line in output.splitlines() if line.startswith("|")]
    return {
        kind: sum(float(seconds) for _, name, _, _, seconds, *_ in rows if re.search(pattern, name))
        for kind, pattern in OVERHEAD_PATTERNS.items()
    }


def read_pairs_per_second(root: Path) -> float:
    """Return the mean training speed of the newest run under `root`."""
    from clipmini.reporting.report import read_curves  # which imports torch

    return statistics.harmonic_mean(read_curves(find_newest_run(root))["train/pairs_per_s"].values())


def measure_reference_speed(data: Path, step_count: int, device: str = "cpu") -> tuple[float, float]:
    """Return the reference implementation's pairs per second, and its peak memory in GB."""
    run = measure_command([*REFERENCE_COMMAND, "--root", data, "--steps", step_count, "--device", device])
    return json.loads(run.output.splitlines()[-1])["pairs_per_s"], run.memory_gb


def find_newest_run(root: Path) -> Path:
    return max(root.glob("lightning_logs/*/version_*"), key=lambda directory: directory.stat().st_mtime)
