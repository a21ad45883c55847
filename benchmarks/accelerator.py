"""Checks and times clipmini on CUDA or MPS, and prints a table to send with a report.

    python benchmarks/accelerator.py path/to/flickr8k [--device auto] [--only doctor tests ...]

It needs a clone with the `dev` extra. `finetune` downloads 1.5 GB. A failed part is reported, and the rest still run.
"""

import argparse
import platform
import re
import sys
import tempfile
from pathlib import Path

import torch
from measure import CLIPMINI, find_newest_run, measure_command, measure_reference_speed, read_pairs_per_second
from synthetic_classes import write_classes
from tabulate import tabulate

from clipmini.devices import get_device_name, select_device
from clipmini.reporting.report import read_curves

THROUGHPUT_STEPS = 180


def build_fit_command(root: Path, *options: object) -> list[object]:
    return [*CLIPMINI, "fit", f"--trainer.accelerator={device.type}", f"--trainer.default_root_dir={root}", *options]


def run_doctor(root: Path) -> str:
    return measure_command([*CLIPMINI, "doctor", f"--device={device.type}"]).output.splitlines()[-1]


def run_tests(root: Path) -> str:
    tests = Path(__file__).parents[1] / "tests"
    return measure_command([sys.executable, "-m", "pytest", "-q", "-m", "accelerator", tests]).output.splitlines()[-1]


def run_throughput(root: Path) -> str:
    measure_command(
        build_fit_command(root, "--config=flickr8k_baseline", source, f"--trainer.max_steps={THROUGHPUT_STEPS}")
    )
    speed = read_pairs_per_second(root)
    reference_speed, _ = measure_reference_speed(args.data, THROUGHPUT_STEPS, device.type)
    return f"{speed:.0f} pairs/s, {speed / reference_speed:.1f}x the reference implementation's {reference_speed:.0f}"


def run_flickr8k(root: Path, *options: str, **environment: object) -> str:
    command = build_fit_command(root, "--config=flickr8k", source, *options)
    run = measure_command(command, CLIPMINI_CACHE=root / "cache", **environment)
    return f"{run.seconds:.0f} s, validation recall sum {get_last_recall_sum(root):.1f}"


def run_compiled(root: Path, **environment: object) -> str:
    """Use an empty compiler cache, so that the time includes compilation."""
    return run_flickr8k(root, "--model.compile=true", TORCHINDUCTOR_CACHE_DIR=root / "inductor", **environment)


def run_cuda_graphs(root: Path) -> str:
    return run_compiled(root, TORCHINDUCTOR_CUDAGRAPHS=1) if device.type == "cuda" else "skipped: it needs CUDA"


def run_resume(root: Path) -> str:
    measure_command(build_fit_command(root, "--config=flickr8k_quick", source, "--trainer.max_time=00:00:00:01"))
    output = measure_command(build_fit_command(root, "--ckpt_path=last")).output
    [step] = re.findall(r"Resuming .* at step (\d+)", output)
    return f"resumed at step {step}, validation recall sum {get_last_recall_sum(root):.1f}"


def run_finetune(root: Path) -> str:
    options = ["--config=finetune", f"--data.source={write_classes(root / 'images')}", "--model.probe_steps=0"]
    run = measure_command(build_fit_command(root, *options))  # without the probe, which would make LoRA unnecessary
    return f"{run.seconds:.0f} s, {re.findall(r'accuracy went from \S+ to \S+%', run.output)[0]}"


def get_last_recall_sum(root: Path) -> float:
    return list(read_curves(find_newest_run(root))["val/recall_sum"].values())[-1]


parts = {name.removeprefix("run_"): part for name, part in globals().items() if name.startswith("run_")}
parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("data", type=Path)
parser.add_argument("--device", default="auto")
parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
args = parser.parse_args()
device, source = select_device(args.device), f"--data.source={args.data}"
rows = [("machine", f"{get_device_name(device)} ({device.type}), {platform.platform()}, torch {torch.__version__}")]
for name in args.only:
    print(f"Running {name}.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as directory:
        try:
            rows.append((name, parts[name](Path(directory))))
        except SystemExit as failure:
            print(failure, file=sys.stderr)
            rows.append((name, f"FAILED: {str(failure).strip().splitlines()[-1]}"))
print(tabulate(rows, ["part", "result"], "github"))
