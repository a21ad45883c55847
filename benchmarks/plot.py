"""Draws validation quality against time from the results of `experiments.py recipes`."""

import argparse
import json
from itertools import cycle
from pathlib import Path

from matplotlib.figure import Figure

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("lightning_logs/benchmarks"))
    parser.add_argument("--output", type=Path, default=Path("quality-against-time.png"))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    figure = Figure((8, 4.2), layout="constrained")
    axes = figure.subplots()
    files = sorted(args.results.glob(f"recipes/*/seed_{args.seed}/result.json"))
    for file, marker in zip(files, cycle("os^DvPX")):
        seconds, recall_sums = zip(*json.loads(file.read_text())["curve"], strict=True)
        axes.plot(seconds, recall_sums, marker=marker, markersize=5, label=file.parents[1].name)
    axes.set(xscale="log", xlabel="seconds", ylabel="validation recall sum (of 600)", ylim=0)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    figure.savefig(args.output)
