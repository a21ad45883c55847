"""Pairs per second on the baseline's architecture, in float32: clipmini, the reference and open_clip.

python -m venv peer && peer/bin/pip install 'open_clip_torch[training]'
python benchmarks/throughput.py path/to/flickr8k --open_clip peer/bin/python
"""

import argparse
import csv
import json
import re
import statistics
import tempfile
from pathlib import Path

from measure import CLIPMINI, measure_command, measure_reference_speed, read_pairs_per_second
from reference.flickr8k import read_split

OPEN_CLIP_MODEL = {
    "embed_dim": 192,
    "vision_cfg": {"image_size": 128, "patch_size": 16, "width": 192, "layers": 4, "head_width": 48},
    "text_cfg": {"context_length": 32, "vocab_size": 49408, "width": 192, "layers": 4, "heads": 4},
}
OPEN_CLIP_MAIN = (
    "import sys, open_clip; open_clip.add_model_config(sys.argv[1]);"
    "from open_clip_train.main import main; main(sys.argv[2:])"
)
STEPS, BATCH = 90, 64


def measure_clipmini(data: Path, work_directory: Path) -> tuple[float, float]:
    options = [
        f"--trainer.max_steps={STEPS}",
        f"--trainer.default_root_dir={work_directory}",
        "--trainer.accelerator=cpu",
    ]
    run = measure_command([*CLIPMINI, "fit", "--config=flickr8k_baseline", f"--data.source={data}", *options])
    return read_pairs_per_second(work_directory), run.memory_gb


def measure_open_clip(data: Path, work_directory: Path, python: str) -> tuple[float, float]:
    paths, captions = read_split(data.absolute(), "train")
    rows = [
        (path, image_captions[index % 5])
        for index, (path, image_captions) in enumerate(zip(paths, captions, strict=True))
    ]
    with (work_directory / "train.tsv").open("w", newline="") as file:
        csv.writer(file, delimiter="\t").writerows([("filepath", "title"), *rows[: STEPS * BATCH]])
    (work_directory / "baseline.json").write_text(json.dumps(OPEN_CLIP_MODEL))
    options = f"--model baseline --dataset-type csv --batch-size {BATCH} --epochs 1 --workers 1 --precision fp32"
    options += " --device cpu --log-every-n-steps 1 --save-frequency 0"
    files = ["--train-data", work_directory / "train.tsv", "--logs", work_directory / "open_clip"]
    run = measure_command([python, "-c", OPEN_CLIP_MAIN, work_directory / "baseline.json", *options.split(), *files])
    seconds = [float(match) for match in re.findall(r"Batch \(t\): ([\d.]+)", run.output)]
    return BATCH / statistics.mean(seconds[1:]), run.memory_gb  # its first step waits for the loader to start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--open_clip", metavar="PYTHON", help="the interpreter of an environment that has it")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        results = {"open_clip": measure_open_clip(args.data, Path(directory), args.open_clip)} if args.open_clip else {}
        results["reference"] = measure_reference_speed(args.data, STEPS)
        results["clipmini"] = measure_clipmini(args.data, Path(directory))
    for name, (speed, memory) in results.items():
        print(f"{name:<10} {speed:6.0f} pairs/s {memory:5.2f} GB   clipmini: {results['clipmini'][0] / speed:.2f}x")
