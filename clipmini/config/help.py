"""Help texts that the CLI needs without importing torch. The full option list takes seconds to build."""

TRAINER_COMMANDS = {
    "fit": "train a model, or resume a run",
    "validate": "evaluate a model on the validation split",
    "test": "evaluate a model on the test split",
    "predict": "write a split's embeddings to a file",
    "inspect": "show how a source is read, without training",
}
CHECKPOINT_HELP = "a checkpoint, an export directory, or 'best' or 'last' of the newest run"

DATA_OPTIONS = {
    "--data.source SOURCE": "a directory, a table, a Hub id, shapes or shapes_scenes",
    "--data.caption_template T": "turns a class label into a caption (default: 'a photo of {}')",
    "--data.caption_column NAME": "the caption column, if it is not detected",
    "--data.skip_bad true": "skip invalid images and rows",
}
MODEL_OPTIONS = {"--ckpt_path FILE": CHECKPOINT_HELP, "--model.pretrained ID": "or a pretrained CLIP or SigLIP"}
DEVICE_OPTIONS = {"--trainer.accelerator NAME": "auto (the default), cpu, mps or cuda"}
SPLIT_OPTIONS = {"--split NAME": "train, val, test or all"}
OUTPUT_OPTIONS = {"--output FILE": "the .npz or .parquet file to write"}
COMMON_OPTIONS = {
    "fit": {
        "--config RECIPE": "a YAML file or a built-in recipe, such as finetune, custom or flickr8k",
        **DATA_OPTIONS,
        "--ckpt_path last": "resume the newest run, or give a file",
        "--init_from FILE": "start a new run from a checkpoint's weights",
        "--trainer.max_steps N": "total training steps; the schedules scale with it",
        "--trainer.max_time D:H:M:S": "save and stop after this long",
        "--data.batch_size N": "images in the contrastive batch",
        "--model.lr RATE": "the peak learning rate",
        **DEVICE_OPTIONS,
    },
    "validate": MODEL_OPTIONS | DATA_OPTIONS | DEVICE_OPTIONS,
    "test": MODEL_OPTIONS | SPLIT_OPTIONS | DATA_OPTIONS | DEVICE_OPTIONS,
    "predict": MODEL_OPTIONS | OUTPUT_OPTIONS | SPLIT_OPTIONS | DATA_OPTIONS | DEVICE_OPTIONS,
    "inspect": DATA_OPTIONS | {"--json": "print JSON, with every record", "--output sheet.png": "draw a contact sheet"},
}


def format_short_help(command: str) -> str:
    options = COMMON_OPTIONS[command] | {
        "--print_config": "show every setting's value",
        "--help-all": "list every option",
    }
    lines = [f"  {option:<29}{description}" for option, description in options.items()]
    return "\n".join([f"usage: clipmini {command} [options]", "", TRAINER_COMMANDS[command], "", *lines])
