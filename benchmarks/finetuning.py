"""Runs `finetune` on each source from an empty cache, beside its alternatives.

    python benchmarks/finetuning.py SOURCE... [--flickr8k DATA] [--only finetune regression retention peft reference]

The source `invented` is generated. `regression` needs scikit-learn and `peft` needs peft; both take labeled tables.
`retention` scores the model on Flickr8k's validation split, and `reference` times the published baseline on Flickr8k.
"""

import argparse
import shutil
import sys
from pathlib import Path

from measure import CLIPMINI, REFERENCE_COMMAND, find_newest_run, measure_command, print_measurement
from synthetic_classes import write_classes

BENCHMARKS = Path(__file__).parent
PARTS = ["finetune", "regression", "retention", "peft", "reference"]

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("sources", nargs="+")
parser.add_argument("--flickr8k", type=Path)
parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS[:1])
parser.add_argument("--output", type=Path, default=Path("lightning_logs/benchmarks/finetuning"))
args = parser.parse_args()
if not args.flickr8k and {"retention", "reference"}.intersection(args.only):
    parser.error("retention and reference need --flickr8k")

if "reference" in args.only:
    print_measurement("The reference implementation", measure_command([*REFERENCE_COMMAND, "--root", args.flickr8k]))
for name in args.sources:
    source = write_classes(args.output / "images") if name == "invented" else Path(name).absolute()
    root = args.output / f"{source.parent.name}_{source.stem}"
    commands = {
        "finetune": [
            *CLIPMINI,
            "fit",
            "--config=finetune",
            f"--data.source={source}",
            f"--trainer.default_root_dir={root}",
        ],
        "regression": [sys.executable, BENCHMARKS / "logistic_regression.py", source],
        "peft": [sys.executable, BENCHMARKS / "reference/plain_peft.py", source],
    }
    if "finetune" in args.only:
        shutil.rmtree(root / "cache", ignore_errors=True)
    for part in filter(args.only.__contains__, commands):
        print_measurement(f"{name}, {part}", measure_command(commands[part], CLIPMINI_CACHE=root / "cache"), 12)
    if "retention" in args.only:
        best = find_newest_run(root) / "checkpoints/best.ckpt"
        command = [*CLIPMINI, "validate", f"--ckpt_path={best}", f"--data.source={args.flickr8k}"]
        print_measurement(f"{name}, retention", measure_command(command, CLIPMINI_CACHE=args.output / "cache"))
