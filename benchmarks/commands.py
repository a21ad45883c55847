"""Times everything that a user calls, on a small and a large input, each from an empty cache.

    python benchmarks/commands.py path/to/flickr8k [--recipes flickr8k flickr8k_pretrained]

The small input is 500 of the images; the large one is all of them.
"""

import argparse
import csv
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from os import environ
from pathlib import Path

from gradio_client import Client
from measure import CLIPMINI, find_newest_run, measure_command, parse_overhead_seconds
from reference.flickr8k import read_split
from tabulate import tabulate

import clipmini

Timings = Iterator[tuple[str, float]]


def time_call(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def write_small_dataset(data: Path, directory: Path) -> Path:
    rows = []
    directory.mkdir()
    for path, captions in list(zip(*read_split(data, "train"), strict=True))[:500]:
        (directory / path.name).write_bytes(path.read_bytes())
        rows += [(path.name, caption) for caption in captions]
    with (directory / "captions.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("image", "caption"), *rows])
    return directory


def time_commands(recipe: str, source: Path, captions: list[str], work_directory: Path) -> Timings:
    def time_command(*args: object) -> float:
        return measure_command([*CLIPMINI, *args]).seconds

    environ["CLIPMINI_CACHE"] = str(work_directory / "cache")
    fit = ["fit", f"--config={recipe}", f"--data.source={source}", f"--trainer.default_root_dir={work_directory}"]
    fit += ["--model.refit=false"]  # `experiments.py recipes` times that
    one_step = [*fit, "--trainer.max_steps=1", "--trainer.limit_val_batches=0"]
    yield "--help", time_command("--help")
    yield "fit --help", time_command("fit", "--help")
    yield "fit one step, empty cache", time_command(*one_step)
    yield "fit one step", time_command(*one_step)
    last = ["--ckpt_path", find_newest_run(work_directory) / "checkpoints/last.ckpt"]
    yield "resume for one step", time_command("fit", *last, "--trainer.max_steps=2")
    # One validation, one set of figures and three saves: last.ckpt before and after the step, and best.ckpt.
    durations = parse_overhead_seconds(
        measure_command([*CLIPMINI, *fit, "--trainer.max_steps=1", "--trainer.profiler=simple"]).output
    )
    yield "within fit, a validation", durations["validation"]
    yield "within fit, the figures", durations["figures"]
    yield "within fit, a save", durations["saving"] / 3
    yield "test", time_command("test", *last)
    yield "predict", time_command("predict", *last, "--output", work_directory / "out.npz")
    yield "report", time_command("report", *last, "--output", work_directory / "report")
    yield "search, first", time_command("search", *last, "--images", source, "--text", "a dog")
    yield "search, again", time_command("search", *last, "--images", source, "--text", "a child")
    yield "classify, after a search", time_command("classify", *last, "--images", source, "--labels", "dog", "child")
    yield (
        "embed, after classify",
        time_command("embed", *last, "--images", source, "--output", work_directory / "all.parquet"),
    )
    yield "export", time_command("export", *last, "--output", work_directory / "exported")
    yield from time_demo([*CLIPMINI, "demo", *last, "--images", source])
    yield from time_api(Path(last[1]), sorted(source.rglob("*.jpg"))[:1000], captions)


def time_demo(command: list[object]) -> Timings:
    start_time = time.perf_counter()
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as server:
        try:
            address = next(line.split()[1] for line in server.stdout if line.startswith("Open"))
            yield "demo, start", time.perf_counter() - start_time
            query = partial(Client(address, verbose=False, download_files=False).predict, api_name="/search_text")
            texts = [f"a {who} in the {where}" for who in ("dog", "man", "girl") for where in ("snow", "water", "park")]
            yield "demo, a query", statistics.median(time_call(partial(query, text)) for text in texts)
        finally:
            server.kill()


def time_api(checkpoint: Path, images: list[Path], captions: list[str]) -> Timings:
    yield (
        "import and load",
        measure_command([sys.executable, "-c", f"import clipmini; clipmini.load(r'{checkpoint}')"]).seconds,
    )
    model = clipmini.load(checkpoint)
    model.encode_texts(captions[:1])  # imports what it needs; "search, again" includes that cost
    yield "encode_images, 500 or 1,000", time_call(lambda: model.encode_images(images))
    yield "encode_texts, 2,500 or 5,000", time_call(lambda: model.encode_texts(captions[: 5 * len(images)]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--recipes", nargs="+", default=["flickr8k", "flickr8k_pretrained"])
    args = parser.parse_args()
    environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    texts = [caption for image_captions in read_split(args.data, "val")[1] for caption in image_captions]
    with tempfile.TemporaryDirectory() as directory:
        sources = {"small": write_small_dataset(args.data, Path(directory, "photos")), "large": args.data.absolute()}
        columns = {
            f"{recipe}, {size}": dict(time_commands(recipe, source, texts, Path(directory, recipe, size)))
            for recipe in args.recipes
            for size, source in sources.items()
        }
    rows = [(name, *(column[name] for column in columns.values())) for name in next(iter(columns.values()))]
    print(tabulate(rows, ["seconds", *columns], "github", ".2f"))
