"""Times fine-tuning on captions and a pretrained model's first search, beside plain transformers loops.

    python benchmarks/pretrained.py path/to/flickr8k [--only search subset subset_lora flickr8k]

The parts share a cache that starts empty. `search` encodes the test images and `subset` some of the others, so the time
for `flickr8k` from an empty cache is the sum of those three. `subset_lora` reuses the features of `subset`.
"""

import argparse
import csv
import os
import shutil
import sys
from pathlib import Path

import measure
from measure import CLIPMINI
from reference.flickr8k import read_split

BASE = "google/siglip2-base-patch16-224"
REFERENCE = [sys.executable, str(Path(__file__).with_name("reference") / "plain_transformers.py")]


def print_measurement(title: str, command: list[object], lines: int = 1) -> None:
    measure.print_measurement(title, measure.measure_command(command), lines)


def build_finetune_command(source: Path, root: Path, recipe: str = "finetune_text") -> list[object]:
    return [*CLIPMINI, "fit", f"--config={recipe}", f"--data.source={source}", f"--trainer.default_root_dir={root}"]


def copy_test_images(data: Path, output: Path) -> Path:
    (output / "photos").mkdir(exist_ok=True)
    for path in read_split(data, "test")[0]:
        shutil.copy(path, output / "photos")
    return output / "photos"


def benchmark_search(data: Path, output: Path) -> None:
    command = [
        *CLIPMINI,
        "search",
        f"--model.pretrained={BASE}",
        "--images",
        copy_test_images(data, output),
        "--top_k=1",
    ]
    print_measurement("first search of 1,000 images", [*command, "--text=a dog in snow"])
    print_measurement("second search", [*command, "--text=a child on a swing"])


def benchmark_reference_search(data: Path, output: Path) -> None:
    print_measurement("plain search", [*REFERENCE, "search", BASE, copy_test_images(data, output)])


def write_subset_table(data: Path, output: Path) -> Path:
    """Write a table of 1,000 training images and 300 validation images."""
    rows = [("image", "caption", "split")]
    for split, count in (("train", 1000), ("val", 300)):
        images = list(zip(*read_split(data, split), strict=True))[:count]
        rows += [(str(path), caption, split) for path, image_captions in images for caption in image_captions]
    with (output / "subset.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return output / "subset.csv"


def benchmark_subset(data: Path, output: Path) -> None:
    print_measurement(
        "finetune_text on 1,000 images", build_finetune_command(write_subset_table(data, output), output / "subset"), 8
    )


def benchmark_subset_lora(data: Path, output: Path) -> None:
    command = build_finetune_command(write_subset_table(data, output), output / "subset", "finetune")
    print_measurement("finetune on 1,000 images", command, 8)


def benchmark_reference_subset(data: Path, output: Path) -> None:
    command = [*REFERENCE, "finetune", BASE, write_subset_table(data, output)]
    print_measurement("plain loop on 1,000 images, in bfloat16", [*command, "--bfloat16"])
    print_measurement("its steps in float32", [*command, "--time_steps=1"])


def benchmark_flickr8k(data: Path, output: Path) -> None:
    print_measurement("finetune_text on Flickr8k", build_finetune_command(data, output / "flickr8k"), 8)


if __name__ == "__main__":
    parts = {name.removeprefix("benchmark_"): part for name, part in globals().items() if name.startswith("benchmark_")}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--output", type=Path, default=Path("lightning_logs/benchmarks/pretrained"))
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    os.environ["CLIPMINI_CACHE"] = str(args.output.absolute() / "cache")
    for name in args.only:
        parts[name](args.data.absolute(), args.output.absolute())
