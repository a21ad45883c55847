"""The list of commands, and the options of those without a Trainer. Nothing heavy is imported until one runs."""

import argparse
import importlib
import threading
from pathlib import Path
from typing import Any

from clipmini.config.help import CHECKPOINT_HELP, TRAINER_COMMANDS, format_short_help
from clipmini.version import __version__

REPEATABLE: dict[str, Any] = {"nargs": "+", "action": "extend"}


def dispatch_command(argv: list[str]) -> None:
    """Call `run_command` in the module named after the command, with the options as keyword arguments."""
    if argv and argv[0] in TRAINER_COMMANDS:
        if {"-h", "--help"}.intersection(argv):
            print(format_short_help(argv[0]))
            raise SystemExit(0)
        trainer_argv = ["--help" if argument == "--help-all" else argument for argument in argv[1:]]
        import_command("trainer_commands").run_command(argv[0], trainer_argv)
        return
    options = vars(build_parser().parse_args(argv or ["--help"]))
    import_command(options.pop("command")).run_command(**options)


def import_command(name: str) -> Any:
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())  # the default lock is a semaphore, which an exit on Ctrl-C would report as leaked
    return importlib.import_module(f"clipmini.cli.{name}")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("clipmini", description="Train a small CLIP on a laptop, and use it.")
    parser.add_argument("--version", action="version", version=f"clipmini {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in TRAINER_COMMANDS.items():
        commands.add_parser(name, help=summary)

    def add_command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, argument_default=argparse.SUPPRESS)

    add_search_options(add_command("search", "find images by text or by example, or captions for an image"))
    add_classify_options(add_command("classify", "classify images with labels of your choice"))
    add_duplicates_options(add_command("duplicates", "list the groups of copies in a directory of images"))
    add_embed_options(add_command("embed", "write the embeddings of a directory of images, or of a file of captions"))
    add_export_options(
        add_command("export", "write a model as a portable directory: native, adapter, ONNX or transformers")
    )
    add_report_options(add_command("report", "write curves, galleries and metrics as PNG, JSON and HTML"))
    add_demo_options(add_command("demo", "try a model in the browser"))
    add_runs_options(add_command("runs", "list the runs in this directory"))
    add_command("cache", "show the cache's size").add_argument("--clear", action="store_true", help="empty it")
    add_doctor_options(add_command("doctor", "check that this machine's device trains correctly, and time it"))
    return parser


def add_search_options(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    gallery = parser.add_mutually_exclusive_group(required=True)
    gallery.add_argument("--images", type=expand_path, metavar="DIR", help="search the images in this directory")
    gallery.add_argument("--captions", type=expand_path, metavar="FILE", help="search the captions in this file")
    query = parser.add_mutually_exclusive_group(required=True)
    query.add_argument("--text", dest="query_texts", metavar="TEXT", help="one or more text queries", **REPEATABLE)
    query.add_argument(
        "--image", dest="query_images", type=expand_path, metavar="FILE", help="or image queries", **REPEATABLE
    )
    parser.add_argument("--top_k", type=int, metavar="N", help="number of results (default: 5)")
    parser.add_argument("--min_score", type=float, metavar="X", help="drop results with a lower cosine similarity")
    output = parser.add_mutually_exclusive_group()
    output.add_argument("--paths", dest="as_paths", action="store_true", help="print only image paths, one per line")
    add_json_option(output)


def add_duplicates_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--images", type=expand_path, required=True, metavar="DIR", help="a directory of images")
    add_json_option(parser)


def add_classify_options(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument("--images", type=expand_path, required=True, metavar="DIR", help="a directory, or one image")
    parser.add_argument("--labels", nargs="+", help="the classes (default: those trained on, or the directory names)")
    parser.add_argument("--templates", nargs="+", help="prompts to average, such as 'a photo of a {}'")
    add_json_option(parser)


def add_embed_options(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument("--images", type=expand_path, metavar="DIR", help="a directory of images")
    parser.add_argument("--captions", type=expand_path, metavar="FILE", help="a table, or one caption per line")
    parser.add_argument("--output", type=expand_path, required=True, metavar="FILE", help="an .npz or .parquet file")


def add_export_options(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_options(parser)
    parser.add_argument("--output", type=expand_path, required=True, metavar="DIR", help="the directory to write")
    formats = ["clipmini", "adapter", "onnx", "transformers"]
    parser.add_argument("--format", dest="export_format", choices=formats, help="default: clipmini")


def add_report_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ckpt_path", dest="ckpt_paths", required=True, metavar="FILE", help=CHECKPOINT_HELP, **REPEATABLE
    )
    parser.add_argument("--output", type=expand_path, required=True, metavar="DIR", help="the directory to write")
    parser.add_argument("--split", choices=["val", "test"], help="default: val, or all unseen images of a new source")
    add_config_option(parser)
    add_source_option(parser)
    add_device_option(parser)


def add_demo_options(parser: argparse.ArgumentParser) -> None:
    add_model_options(parser)
    parser.add_argument("--images", type=expand_path, metavar="DIR", help="the gallery (default: the validation split)")
    parser.add_argument("--captions", type=expand_path, metavar="FILE", help="a table, or one caption per line")
    parser.add_argument("--port", type=int, help="the port on 127.0.0.1 (default: the first free one from 7860)")


def add_doctor_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", dest="recipe_names", action="append", metavar="RECIPE", help="default: all recipes")
    add_device_option(parser)


def add_runs_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--trainer.default_root_dir", dest="root", type=expand_path, help="the parent of lightning_logs"
    )
    parser.add_argument("--sort", choices=["time", "score"], help="oldest first (the default), or best score first")
    add_json_option(parser)


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add_checkpoint_options(parser)
    add_device_option(parser)


def add_checkpoint_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ckpt_path", metavar="FILE", help=CHECKPOINT_HELP)
    parser.add_argument("--model.pretrained", dest="pretrained", metavar="ID", help="or a pretrained CLIP or SigLIP")
    add_config_option(parser)
    add_source_option(parser)


def add_config_option(parser: argparse.ArgumentParser) -> None:
    description = "the YAML file that names the model's custom towers or loss, if it has any"
    parser.add_argument("-c", "--config", dest="recipe_names", action="append", metavar="FILE", help=description)


def add_source_option(parser: argparse.ArgumentParser) -> None:
    description = "'best' and 'last' prefer a run on this source; also the new location of the run's data"
    parser.add_argument("--data.source", dest="source", help=description)


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="auto (the default), cpu, mps or cuda")


def add_json_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--json", dest="as_json", action="store_true", help="print JSON instead of a table")


def expand_path(text: str) -> Path:
    """Expand ~, which a shell does not do in `--option=~/path`."""
    return Path(text).expanduser()
