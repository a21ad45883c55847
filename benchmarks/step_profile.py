"""Where the time of a `flickr8k` step goes at 96 px, and what fraction of this CPU's peak FLOP rate it reaches.

python benchmarks/step_profile.py path/to/flickr8k [--precision 32-true]
"""

import argparse
import re
import statistics
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from tabulate import tabulate
from torch.utils.flop_counter import FlopCounterMode

import clipmini
from clipmini.devices import retain_freed_memory
from clipmini.model.ops import apply_linear

OPERATOR_CATEGORIES = {
    "convolutions": "conv",
    "matrix products": "mm$",
    "max pooling": "max_pool",
    "norms, GELU and softmax": "norm|gelu|softmax",
    "copying and clearing memory": "copy|fill|cat",
    "resizing images": "upsample",
}
WARMUP_END, TIMING_END, PROFILING_END = 8, 16, 20  # the steps at which each phase ends


class StepProfiler(Callback):
    """Times some steps, profiles the next few, and counts the FLOPs of the last."""

    def __init__(self) -> None:
        self.starts: list[float] = []
        self.profiler, self.counter = torch.profiler.profile(), FlopCounterMode(display=False)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self.starts.append(time.perf_counter())
        if trainer.global_step == TIMING_END:
            self.profiler.start()
        if trainer.global_step == PROFILING_END:
            self.profiler.stop()
            self.counter.__enter__()

    def on_train_end(self, *_: Any) -> None:
        self.counter.__exit__(None, None, None)


def measure_peak_gflops(precision: str) -> float:
    x, weight, seconds = torch.randn(4096, 1024), torch.randn(1024, 1024), []
    if precision != "32-true":
        x, weight = x.bfloat16(), weight.bfloat16()
    for _ in range(10):
        start_time = time.perf_counter()
        apply_linear(x, weight, None) if precision == "32-true" else x @ weight.T
        seconds.append(time.perf_counter() - start_time)
    return 2 * x.numel() * len(weight) / min(seconds) / 1e9


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--precision", default="bf16-mixed")
    args = parser.parse_args()
    retain_freed_memory()
    settings = {"data.source": args.data, "data.augment.resolutions": [0.667], "model.refit": False}
    settings |= {"trainer.max_steps": PROFILING_END + 1, "trainer.limit_val_batches": 0, "trainer.accelerator": "cpu"}
    with tempfile.TemporaryDirectory() as directory:
        settings |= {"trainer.precision": args.precision, "trainer.default_root_dir": directory}
        module, data, trainer = clipmini.recipe("flickr8k", settings)
        trainer.callbacks.append(step_profiler := StepProfiler())
        trainer.fit(module, data)

    durations: Counter[str] = Counter()
    for operator in step_profiler.profiler.key_averages():
        kind = next(
            (kind for kind, pattern in OPERATOR_CATEGORIES.items() if re.search(pattern, operator.key)), "all else"
        )
        durations[kind] += operator.self_cpu_time_total
    print(
        tabulate(
            [(kind, f"{duration / durations.total():.0%}") for kind, duration in durations.most_common()],
            tablefmt="github",
        )
    )
    seconds = statistics.median(
        step_profiler.starts[step + 1] - step_profiler.starts[step] for step in range(WARMUP_END, TIMING_END)
    )
    gflops, peak = step_profiler.counter.get_total_flops() / 1e9, measure_peak_gflops(args.precision)
    print(f"{seconds:.2f} s for {gflops:.0f} GFLOP: {gflops / seconds / peak:.0%} of the peak, {peak:.0f} GFLOP/s")
