"""Resolving a command's settings, checkpoint and run directory, once and before any work.

In increasing precedence, settings come from the defaults, a checkpoint or a default recipe, the config files, and the
command line.
"""

import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from clipmini.checkpoint import runs
from clipmini.checkpoint.checkpoint import Checkpoint
from clipmini.checkpoint.mutability import Mutability, require_unchanged, select_settings, select_storable
from clipmini.checkpoint.settings import CLASS_SETTINGS, Settings, flatten_settings, require_known_names
from clipmini.config import parser, recipes
from clipmini.config.recipes import merge_settings
from clipmini.data.augmentation import Augmentation
from clipmini.data.readers.options import ReadOptions
from clipmini.errors import require, require_range
from clipmini.evaluation.splits import resolve_evaluation_source
from clipmini.factory import CustomComponents
from clipmini.training.run_config import RunConfig
from clipmini.version import __version__

log = logging.getLogger(__name__)
COMPONENT_SETTINGS = [f"model.{component.name}" for component in fields(CustomComponents)]
SOURCE_SETTINGS = ["data.source", *(f"data.{option.name}" for option in fields(ReadOptions))]


@dataclass(frozen=True)
class CliArguments:
    """A parsed command line.

    Attributes:
        recipe_paths: The config files.
        recipe: Their merged contents.
        argv: The other arguments.
        overrides: The settings that `argv` gives.
    """

    command: str
    recipe_paths: list[Path]
    recipe: Settings
    argv: list[str]
    overrides: Settings

    @property
    def settings(self) -> Settings:
        return self.recipe | self.overrides

    @property
    def user_source(self) -> str | None:
        """The source that the user chose. One that a built-in recipe names is only a default."""
        has_user_recipe = not all(map(recipes.is_builtin, self.recipe_paths))
        return (self.settings if has_user_recipe else self.overrides).get("data.source")

    def build_config(
        self, base: Settings, name: str, recipe: Settings, checkpoint: Checkpoint | None = None
    ) -> RunConfig:
        """Apply `argv` to the `base` settings, and validate the result."""
        if self.overrides.keys() & recipes.UNSET_STEP_LIMITS:
            base = base | recipes.UNSET_STEP_LIMITS
        with parser.allow_local_imports(self.recipe_paths):
            args = parser.parse_arguments(self.command, self.argv, base)
        parser.require_non_null(self.command, args)
        require_range("seed_everything", args.seed_everything, 0, 2**32 - 1)
        for option in ("output", "trainer.default_root_dir"):  # a shell does not expand ~ after = or in YAML
            if args.get(option):
                args[option] = str(Path(args[option]).expanduser())
        if self.command == "predict" and "trainer.precision" not in self.overrides:  # as `embed` and `clipmini.load`
            args["trainer.precision"] = "32-true"
        return RunConfig(self.command, parser.get_parser(self.command), args, name, recipe, checkpoint)


def resolve_config(command: str, argv: list[str]) -> RunConfig:
    cli = parse_command_line(command, argv)
    ckpt_path, init_from = cli.settings.get("ckpt_path"), cli.settings.get("init_from")
    if not ckpt_path and command not in ("fit", "inspect"):
        return _resolve_zero_shot_evaluation(cli)
    if not (ckpt_path or init_from):
        return _resolve_new_run(cli)
    if ckpt_path and init_from:
        log.info("--init_from applies only to a new run; --ckpt_path has the weights.")

    root = Path(cli.settings.get("trainer.default_root_dir") or ".").expanduser()
    recipe_name = runs.get_recipe_name(cli.recipe_paths[0]) if cli.recipe_paths else None
    if not ckpt_path and not runs.list_runs(root, recipe_name):  # a new run may start from another recipe's weights
        recipe_name = None
    checkpoint = runs.resolve_checkpoint(str(ckpt_path or init_from), root, recipe_name, cli.user_source)
    if not ckpt_path:
        return _resolve_fine_tuning(cli, checkpoint)
    return _resolve_resume(cli, checkpoint) if command == "fit" else _resolve_evaluation(cli, checkpoint)


def resolve_recipe(name: str, overrides: Mapping[str, Any]) -> RunConfig:
    """Return the config of `clipmini fit --config NAME` with `overrides` as its other options."""
    options = [f"--{setting}={parser.format_value(value)}" for setting, value in flatten_settings(overrides).items()]
    return resolve_config("fit", ["--config", name, *options])


def parse_command_line(command: str, argv: list[str]) -> CliArguments:
    names, argv = parser.split_config_arguments(argv)
    paths = [recipes.find_recipe(name) for name in names]
    recipe = parser.drop_empty_groups(command, recipes.read_recipes(paths))
    # An option such as --optimizer.lr is parsed by the class that a config file names.
    classes = {name: recipe[name] for name in (*COMPONENT_SETTINGS, *CLASS_SETTINGS) if recipe.get(name)}
    with parser.allow_local_imports(paths):
        overrides = flatten_settings(parser.parse_arguments(command, argv, classes, defaults=False).as_dict())
    return CliArguments(command, paths, recipe, argv, overrides)


def load_custom_components(names: list[str]) -> CustomComponents:
    """Import the towers and the loss that the config files `names` specify."""
    cli = parse_command_line("test", [f"--config={name}" for name in names])
    settings = {name: cli.recipe[name] for name in COMPONENT_SETTINGS if name in cli.recipe}
    config = cli.build_config(settings, "", {})
    model = config.parser.instantiate(config.args).model
    return CustomComponents(model.image_tower, model.text_tower, model.loss if callable(model.loss) else None)


def _resolve_new_run(cli: CliArguments) -> RunConfig:
    is_pretrained = bool(cli.settings.get("model.pretrained"))
    require(cli.settings.get("data.source") or not is_pretrained, "Name the data to fine-tune on with --data.source.")
    adapts_images = cli.settings.get("model.lora_rank") != 0
    name, recipe, base = _select_recipe(cli, cli.settings.get("data.source", "shapes"), is_pretrained, adapts_images)
    return replace(cli.build_config(base, name, recipe), is_new_run=True)


def _select_recipe(
    cli: CliArguments, source: str, is_pretrained: bool, adapts_images: bool
) -> tuple[str, Settings, Settings]:
    """Return the run's name, the config files' settings, and those settings merged with any default recipe."""
    # A config file extends `finetune_text`, so that it gets no adapters that it does not ask for.
    default_path = recipes.get_default_recipe(source, is_pretrained, adapts_images and not cli.recipe_paths)
    if not cli.recipe_paths:
        recipe = recipes.read_recipes([default_path])
        return default_path.stem, recipe, recipe
    base = {} if recipes.defines_architecture(cli.recipe) else recipes.read_recipes([default_path])
    return runs.get_recipe_name(cli.recipe_paths[0]), cli.recipe, merge_settings(base, cli.recipe)


def _resolve_fine_tuning(cli: CliArguments, checkpoint: Checkpoint) -> RunConfig:
    """Resolve a new run with the checkpoint's architecture and, unless others are given, its data and recipe."""
    stored, new_source = _get_stored_settings(cli.command, checkpoint), cli.settings.get("data.source")
    require(new_source or checkpoint.source, f"{checkpoint.path} does not name its data. Add --data.source.")
    if new_source or cli.recipe_paths:
        is_pretrained, adapts_images = bool(checkpoint.architecture.pretrained), checkpoint.architecture.lora_rank > 0
        name, recipe, base = _select_recipe(cli, str(new_source or checkpoint.source), is_pretrained, adapts_images)
    else:
        name, recipe, base = _sanitize_run_name(checkpoint), checkpoint.run.recipe, stored
    if not new_source:
        base = {setting: stored[setting] for setting in SOURCE_SETTINGS if setting in stored} | base
    if checkpoint.architecture.backbones.get("image") and not checkpoint.architecture.lora_rank:
        # The image features are cached, so pixels cannot be augmented.
        augmentation = Augmentation(mixup=base.get("data.augment.mixup", 0.0))
        base = base | flatten_settings(asdict(augmentation), "data.augment.")
        base |= {"model.image.average_mirror": False, "model.self_supervision": 0.0}

    architecture = select_settings(stored, Mutability.ARCHITECTURE)
    require(
        architecture["model.pretrained"] or not base.get("model.pretrained"),
        f"{checkpoint.path} was not fine-tuned from a pretrained CLIP or SigLIP, so that recipe cannot start from it.",
    )
    config = replace(cli.build_config(base | architecture, name, recipe, checkpoint), is_new_run=True)
    require_unchanged(architecture, config.settings, "Fine-tuning keeps the checkpoint's architecture.")
    return config


def _resolve_resume(cli: CliArguments, checkpoint: Checkpoint) -> RunConfig:
    require(
        checkpoint.path.is_file(),
        f"{checkpoint.path} is an exported model, which has no run to resume. Start one from it with --init_from.",
    )
    require(checkpoint.source, f"{checkpoint.path} was trained on a custom DataLoader. Resume it from Python.")
    stored = _get_stored_settings(cli.command, checkpoint)
    base = merge_settings(stored, _get_recipe_edits(cli, checkpoint))
    config = cli.build_config(base, _sanitize_run_name(checkpoint), cli.recipe or checkpoint.run.recipe, checkpoint)
    require_unchanged(
        select_settings(stored, Mutability.ARCHITECTURE, Mutability.RUN),
        config.settings,
        "That cannot change within a run. To start a new one from these weights, use --init_from.",
    )
    # Only last.ckpt continues in its run directory. Continuing from an earlier step would overwrite later work.
    is_last = checkpoint.path.resolve().name == "last.ckpt"
    return replace(config, run_directory=runs.find_run_directory(checkpoint) if is_last else None)


def _resolve_evaluation(cli: CliArguments, checkpoint: Checkpoint) -> RunConfig:
    stored, edits = _get_stored_settings(cli.command, checkpoint), _get_recipe_edits(cli, checkpoint)
    _, read_options = resolve_evaluation_source(checkpoint, (edits | cli.overrides).get("data.source"))
    data_settings = flatten_settings(asdict(read_options) | {"augment": asdict(Augmentation())}, "data.")
    base = merge_settings(stored | data_settings, edits)
    config = cli.build_config(base, _sanitize_run_name(checkpoint), {}, checkpoint)
    fixed = select_settings(stored, Mutability.ARCHITECTURE, Mutability.RUN)
    model_settings = {name: fixed[name] for name in fixed if name.startswith("model.") or name == "data.image_size"}
    require_unchanged(model_settings, config.settings, "Omit that setting.")
    return config


def _resolve_zero_shot_evaluation(cli: CliArguments) -> RunConfig:
    """Use only the source settings of the config files, since the rest describe another model."""
    settings = cli.settings
    require(
        settings.get("model.pretrained"),
        f"{cli.command} needs --ckpt_path (a file, 'last' or 'best') or a pretrained model (--model.pretrained).",
    )
    require(settings.get("data.source"), "Name the data to evaluate it on with --data.source.")
    base = {name: settings[name] for name in (*SOURCE_SETTINGS, "model.pretrained") if name in settings}
    return cli.build_config({"data.image_size": 224} | base, "zero_shot", {})


def _get_stored_settings(command: str, checkpoint: Checkpoint) -> Settings:
    """Return the checkpoint's settings. A setting that is newer than the checkpoint has its default."""
    defaults = parser.get_default_settings(command)
    require_known_names(checkpoint.settings, defaults, "setting")
    base = {name: value for name, value in defaults.items() if name.startswith(("model.", "data."))}
    base["model.loss"] = None if "loss" in checkpoint.architecture.custom_components else "infonce"
    stored = select_storable(base | checkpoint.settings | {"data.image_size": checkpoint.architecture.image_size})
    classes = {name: stored[name] for name in CLASS_SETTINGS if stored.get(name)}
    with_defaults = flatten_settings(parser.parse_arguments(command, [], classes).as_dict()) if classes else {}
    return stored | {name: with_defaults[name] for name in classes}


def _get_recipe_edits(cli: CliArguments, checkpoint: Checkpoint) -> Settings:
    """Return the settings of the config files that have changed since the run began.

    Unchanged ones must not apply, or they would undo the run's command-line overrides. A built-in recipe that has
    changed with a release does not count as edited.
    """
    old, new, paths = checkpoint.run.recipe, cli.recipe, cli.recipe_paths
    is_same_recipe = len(paths) == 1 and runs.get_recipe_name(paths[0]) == checkpoint.run.name
    if not new or (is_same_recipe and recipes.is_builtin(paths[0]) and checkpoint.run.version != __version__):
        return {}
    defaults = parser.get_default_settings(cli.command)
    removed = {name: defaults[name] for name in select_storable(old) if name not in new and name in defaults}
    changed = {name: value for name, value in new.items() if name not in old or old[name] != value}
    return (removed if recipes.defines_architecture(new) else {}) | changed


def _sanitize_run_name(checkpoint: Checkpoint) -> str:
    """Return the run's name as a single path component, since a checkpoint may be untrusted."""
    return Path(str(checkpoint.run.name)).name.strip(".") or "run"
