"""Large images, large datasets, large evaluations and large batches.

python benchmarks/scale.py path/to/flickr8k
"""

import argparse
import csv
import os
import sys
import tempfile
import time
from pathlib import Path

from measure import CLIPMINI, measure_command
from PIL import Image
from reference.flickr8k import read_split

from clipmini.io.discovery import map_in_threads
from clipmini.io.images import load_image
from clipmini.io.preprocessing import PreprocessingConfig

EVALUATION = """
import torch
from clipmini.evaluation.retrieval import Retrieval
images, texts = (torch.nn.functional.normalize(torch.randn(count, 256)) for count in (5000, 25000))
retrieval = Retrieval(images, texts, torch.arange(25000) // 5, torch.arange(5000), torch.arange(25000))
retrieval.compute_metrics(torch.tensor(10))
"""


def benchmark_large_images(data: Path, work_directory: Path) -> None:
    files = [work_directory / f"{index}.jpg" for index in range(24)]
    for file, image in zip(files, read_split(data, "train")[0], strict=False):
        noise = Image.effect_noise((4000, 3000), 40).convert("RGB")  # or they would be far smaller than a camera's
        Image.blend(Image.open(image).resize(noise.size), noise, 0.1).save(file, quality=92)
    start_time = time.perf_counter()
    for file in files:
        Image.open(file).convert("RGB").resize((144, 144))
    plain = time.perf_counter() - start_time
    list(map_in_threads(lambda file: load_image(file, PreprocessingConfig(144)), files))
    clipmini_seconds = time.perf_counter() - start_time - plain
    speedup = plain / clipmini_seconds
    print(f"12-megapixel JPEGs: {len(files) / clipmini_seconds:.0f} a second, {speedup:.1f}x a plain Pillow loop")


def benchmark_large_datasets(data: Path, work_directory: Path) -> None:
    images = [
        (path.read_bytes(), image_captions) for path, image_captions in zip(*read_split(data, "train"), strict=True)
    ]
    rows = []
    for index in range(80_000):
        content, captions = images[index % len(images)]
        (work_directory / f"copy{index}.jpg").write_bytes(content + str(index).encode())  # so that no two are identical
        rows += [(f"copy{index}.jpg", f"{caption} {index // len(images)}") for caption in captions]
    for count, starts in ((8_000, ("first", "second")), (80_000, ("first", "second", "with 100 new images, a"))):
        with (table := work_directory / f"{count}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("image", "caption"), *rows[: 5 * count]])
        options = [
            "--trainer.max_steps=1",
            "--trainer.limit_val_batches=0",
            f"--trainer.default_root_dir={work_directory}",
        ]
        for start in starts:
            if "new" in start:
                append_images(table, *read_split(data, "val"))
            run = measure_command(
                [*CLIPMINI, "fit", "--config=custom", "--model.refit=false", f"--data.source={table}", *options]
            )
            print(f"{count:,} images, {start} start and one step: {run.seconds:.1f} s, {run.memory_gb:.2f} GB")


def append_images(table: Path, paths: list[Path], captions: list[list[str]]) -> None:
    with table.open("a", newline="") as file:
        csv.writer(file).writerows(
            (path.absolute(), image_captions[0]) for path, image_captions in zip(paths[:100], captions, strict=False)
        )


def benchmark_large_evaluation(data: Path, work_directory: Path) -> None:
    run = measure_command([sys.executable, "-c", EVALUATION])
    print(f"Scoring 5,000 x 25,000: {run.seconds:.1f} s, {run.memory_gb:.2f} GB")


def benchmark_large_batches(data: Path, work_directory: Path) -> None:
    fit = [*CLIPMINI, "fit", "--config=flickr8k_baseline", f"--data.source={data}", "--trainer.max_steps=2"]
    fit += ["--trainer.limit_val_batches=0", f"--trainer.default_root_dir={work_directory}"]
    # With a micro-batch size set, neither run keeps freed memory, so the two compare fairly.
    for batch, micro_batch_size in ((128, 128), (2048, 64)):
        options = [f"--data.batch_size={batch}", f"--model.micro_batch_size={micro_batch_size}"]
        print(f"{' '.join(options)}: {measure_command([*fit, *options]).memory_gb:.2f} GB")


if __name__ == "__main__":
    parts = {name.removeprefix("benchmark_"): part for name, part in globals().items() if name.startswith("benchmark_")}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        os.environ["CLIPMINI_CACHE"] = f"{directory}/cache"
        for name in args.only:
            parts[name](args.data, Path(directory))
