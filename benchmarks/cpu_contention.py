"""Times a step of flickr8k_quick when idle and beside busy processes, with three OpenMP settings.

python benchmarks/cpu_contention.py path/to/flickr8k
"""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import CLIPMINI, find_newest_run, measure_command

from clipmini.reporting.report import read_curves

BUSY_PER_CORE = 3
ARMS: dict[str, dict[str, object]] = {
    "clipmini's settings": {},
    "torch's spinning threads": {"GOMP_SPINCOUNT": 300_000, "KMP_BLOCKTIME": 200},
    "no spinning": {"OMP_WAIT_POLICY": "PASSIVE"},
}
FIT = [*CLIPMINI, "fit", "--config=flickr8k_quick", f"--data.source={sys.argv[1]}", "--model.refit=false"]
FIT += ["--trainer.max_steps=8", "--trainer.log_every_n_steps=1", "--trainer.limit_val_batches=0"]


def measure_pairs_per_second(environment: dict[str, object]) -> float:
    with tempfile.TemporaryDirectory() as directory:
        measure_command([*FIT, f"--trainer.default_root_dir={directory}"], **environment)
        return statistics.median(read_curves(find_newest_run(Path(directory)))["train/pairs_per_s"].values())


idle_speeds = {name: measure_pairs_per_second(environment) for name, environment in ARMS.items()}
busy_count = BUSY_PER_CORE * (os.cpu_count() or 1)
busy_processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(busy_count)]
try:
    for name, speed in idle_speeds.items():
        slowdown = speed / measure_pairs_per_second(ARMS[name])
        print(
            f"{name}: {speed:.0f} pairs/s when idle, {slowdown:.1f}x slower beside {busy_count} busy processes",
            flush=True,
        )
finally:
    for process in busy_processes:
        process.kill()
