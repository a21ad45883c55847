"""Every quality figure in docs/results.md: trains each arm of an experiment with each seed, and prints a table.

    python benchmarks/experiments.py recipes path/to/flickr8k --seeds 0 1 2

Each run's metrics are stored in --output, and a run that is already there is not repeated. In `recipes`, each arm has a
cache of its own, so its first seed pays for decoding and for frozen backbones.
"""

import argparse
import csv
import json
import os
import random
import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from measure import CLIPMINI, REFERENCE_COMMAND, find_newest_run, measure_command, parse_overhead_seconds
from PIL import Image
from reference.flickr8k import read_split
from tabulate import tabulate
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from clipmini.data.readers.shapes import SHAPES, draw_shape

SAMPLING = {
    "one caption an epoch": "--data.captions_per_image=1",
    "flattened": "--data.captions_per_image=1 --data.flatten_captions=true",
    "three captions an image": "--data.captions_per_image=3",
}
BASELINE = "flickr8k_baseline --trainer.max_steps=1860 --trainer.precision=null --validations=1"
SHORT = "flickr8k --trainer.max_steps=230 --validations=1 --data.image_size=80 --data.augment.resolutions=[0.8]"
SHORT += " --data.augment.mixup=0"
BATCH_PARTITIONS = {
    "one pass": "",
    "micro-batches of 32": "--model.micro_batch_size=32",
    "two processes": "--trainer.devices=2 --trainer.strategy=ddp",
}
SIZES = [300, 1000, 6000]
EXPERIMENTS = {
    "shapes": {name: name for name in ("shapes", "shapes_cnn", "shapes_scenes")},
    "recipes": {
        "reference": "reference",
        **{name: name for name in ("flickr8k_baseline", "flickr8k_quick", "flickr8k", "flickr8k_pretrained")},
        "flickr8k_quick in float32": "flickr8k_quick --trainer.precision=32-true",
        "flickr8k in float32": "flickr8k --trainer.precision=32-true",
    },
    "sampling": {name: f"{BASELINE} {option}" for name, option in SAMPLING.items()},
    "sampling_quick": {name: f"flickr8k_quick --trainer.max_steps=368 {option}" for name, option in SAMPLING.items()},
    "ablation": {
        "everything": SHORT,
        "no convolutional stem": f"{SHORT} --model.image.stem=[] --model.image.patch_size=16",
        "AdamW alone": f"{SHORT} --model.optimizer.muon_lr_scale=null",
        "one caption an image": f"{SHORT} --data.captions_per_image=1",
        "pooling at one token": f"{SHORT} --model.image.pooling=cls --model.text.pooling=end",
        "no stemming": f"{SHORT} --model.text.stemmer=null",
        "no embedding batch norm": f"{SHORT} --model.image.standardise=false --model.text.standardise=false",
    },
    "divided": {name: f"{SHORT} --trainer.max_steps=600 {option}" for name, option in BATCH_PARTITIONS.items()},
    "crop": {
        f"{name}, min_crop {crop}": f"custom --data.source={{tables}}/{table} --data.augment.min_crop={crop} {length}"
        for name, table, length in (("counting", "counting", "--trainer.max_steps=250"), ("photos", "1000.csv", ""))
        for crop in (0.4, 1)
    },
    "custom": {
        name: f"custom --data.source={{tables}}/1000.csv --validations=1 {option}"
        for name, option in {
            "everything": "",
            "no self-supervision": "--model.self_supervision=0",
            "no resize and pad": "--data.augment.shrink=0",
            "residual stem": "--model.image.residual_stem=true",
        }.items()
    },
    "own_data": {
        f"{recipe} on {count}": f"{recipe} --data.source={{tables}}/{count}.csv"
        for recipe in ("custom", "flickr8k_pretrained", "finetune_text")
        for count in SIZES
    },
}
HEADLINE = "recipes"  # the one experiment that scores the test split


def write_tables(data: Path, directory: Path) -> None:
    """For each of `SIZES`, write a table of that many training images and the whole validation split."""
    train, val = (list(zip(*read_split(data, split), strict=True)) for split in ("train", "val"))
    for count in SIZES:
        parts = {"train": train[:count], "val": val}
        rows = [
            (path, text, split)
            for split, part in parts.items()
            for path, image_captions in part
            for text in image_captions
        ]
        with (directory / f"{count}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("image", "caption", "split"), *rows])


def write_counting_dataset(directory: Path) -> None:
    """Write 600 images of one to six equal shapes, with captions such as '3 red circle'."""
    directory.mkdir(exist_ok=True)
    rng = random.Random(0)
    for index in range(600):
        count, color, shape = rng.randint(1, 6), rng.choice(["red", "blue"]), rng.choice(SHAPES)
        tile, image = draw_shape(color, shape, "center").crop((10, 10, 22, 22)), Image.new("RGB", (60, 60))
        for cell in rng.sample(range(25), count):
            image.paste(tile, (12 * (cell % 5), 12 * (cell // 5)))
        image.save(directory / f"{index}.png")
        (directory / f"{index}.txt").write_text(f"{count} {color} {shape}")


def parse_reference_output(output: str) -> dict[str, Any]:
    *epochs, last = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    return {
        "steps": epochs[-1]["step"],
        "seconds": epochs[-1]["train_s"],  # training alone, which is the stricter comparison
        "val acc": epochs[-1]["val"]["acc64"],
        "val rsum": epochs[-1]["val"]["rsum"],
        "test rsum": last["test"]["rsum"],
        "curve": [(epoch["train_s"], epoch["val"]["rsum"]) for epoch in epochs],
    }


def train_arm(arm: str, seed: int, directory: Path, args: argparse.Namespace) -> dict[str, Any]:
    environment: dict[str, object] = (
        {"CLIPMINI_CACHE": directory.parent / "cache"} if args.experiment == HEADLINE else {}
    )
    if args.jobs > 1:
        environment["OMP_NUM_THREADS"] = max(1, (os.cpu_count() or 1) // args.jobs)
    if arm == "reference":
        return parse_reference_output(
            measure_command([*REFERENCE_COMMAND, "--root", args.data, "--seed", seed], **environment).output
        )
    recipe, *options = (word.replace("{tables}", str(args.output)) for word in arm.split())
    source = [] if recipe.startswith("shapes") else [f"--data.source={args.data}"]
    options += [f"--seed_everything={seed}", f"--trainer.default_root_dir={directory}", "--trainer.profiler=simple"]
    start_time = time.time()
    run = measure_command([*CLIPMINI, "fit", "--config", recipe, *source, *options], **environment)

    events = EventAccumulator(str(find_newest_run(directory)), size_guidance={"scalars": 0}).Reload()
    recall_sums = events.Scalars("val/rsum")
    result = {"steps": recall_sums[-1].step, "seconds": run.seconds, "GB": run.memory_gb}
    result |= {f"{kind} %": 100 * seconds / run.seconds for kind, seconds in parse_overhead_seconds(run.output).items()}
    result["train acc"] = 100 * statistics.mean(event.value for event in events.Scalars("train/acc")[-10:])
    result |= {
        f"val {name}": 100 * events.Scalars(f"val/{name}")[-1].value for name in ("acc", "i2t_r1", "t2i_r1", "rsum")
    }
    if before := re.search(r"recall sum from about (\d+)", run.output):
        result["before CCA"] = int(before[1])
    result["best val rsum"] = 100 * max(event.value for event in recall_sums)
    if "val/swap_acc" in events.Tags()["scalars"]:
        result["val swap_acc"] = 100 * events.Scalars("val/swap_acc")[-1].value
    result["curve"] = [(event.wall_time - start_time, 100 * event.value) for event in recall_sums]
    if args.experiment == HEADLINE:
        best = find_newest_run(directory) / "checkpoints/best.ckpt"
        result["test"] = measure_command([*CLIPMINI, "test", "--ckpt_path", best], **environment).output
        result["test rsum"] = 100 * float(re.findall(r"test/rsum (\S+)", result["test"])[0])
    return result


def summarize_seeds(results: list[dict[str, Any]]) -> dict[str, str]:
    """Return each metric's mean and range over the seeds."""
    columns = {name: [r[name] for r in results] for name, value in results[0].items() if isinstance(value, int | float)}
    return {
        name: f"{statistics.mean(values):.1f}" + (f" ({min(values):.1f}-{max(values):.1f})" * (len(set(values)) > 1))
        for name, values in columns.items()
    }


def main(args: argparse.Namespace) -> None:
    arms = {name: arm for name, arm in EXPERIMENTS[args.experiment].items() if not args.only or name in args.only}
    args.output.mkdir(parents=True, exist_ok=True)
    if any("{tables}" in arm for arm in arms.values()):
        write_tables(args.data.absolute(), args.output)
        write_counting_dataset(args.output / "counting")

    def get_result(name: str, seed: int) -> dict[str, Any]:
        directory = args.output / args.experiment / name / f"seed_{seed}"
        directory.mkdir(parents=True, exist_ok=True)
        if not (file := directory / "result.json").exists():
            file.write_text(json.dumps(train_arm(arms[name], seed, directory, args)))
        return json.loads(file.read_text())

    with ThreadPoolExecutor(args.jobs) as pool:
        runs = {name: [pool.submit(get_result, name, seed) for seed in args.seeds] for name in arms}
    rows = [{"arm": name, **summarize_seeds([run.result() for run in seeds])} for name, seeds in runs.items()]
    print(tabulate(rows, "keys", "github", disable_numparse=True))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument("data", type=Path, nargs="?", help="Flickr8k in its original layout")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", nargs="+", metavar="ARM")
    parser.add_argument("--jobs", type=int, default=1, help="concurrent runs; above 1, the timings are invalid")
    parser.add_argument("--output", type=Path, default=Path("lightning_logs/benchmarks"))
    main(parser.parse_args())
