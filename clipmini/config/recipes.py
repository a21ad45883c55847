"""Recipes: YAML files of settings, built-in or the user's."""

from pathlib import Path

import yaml

from clipmini.checkpoint.settings import Settings, flatten_settings
from clipmini.data.readers.source import SYNTHETIC_SOURCES
from clipmini.errors import ClipminiError, require
from clipmini.io.text import read_text

PACKAGE_DIRECTORY = Path(__file__).parent.parent
# A wheel has the recipes inside the package, and a checkout has them beside it.
RECIPE_DIRECTORY = next(filter(Path.is_dir, (PACKAGE_DIRECTORY / "configs", PACKAGE_DIRECTORY.parent / "configs")))
UNSET_STEP_LIMITS = {"trainer.max_steps": -1, "trainer.max_epochs": None}


def list_builtin_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(RECIPE_DIRECTORY.glob("*.yaml"))}


def find_recipe(name: str) -> Path:
    """Return the file `name` or, if there is none, the built-in recipe of that name."""
    path, builtin = Path(name).expanduser(), list_builtin_recipes()
    if path.is_file():
        return path
    require(
        path.stem in builtin and path.parent in (Path(), Path("configs")),
        f"There is no config at {name}. Give a YAML file, or one of: {', '.join(builtin)}.",
    )
    return builtin[path.stem]


def get_default_recipe(source: str, is_pretrained: bool, adapts_images: bool) -> Path:
    if is_pretrained:
        return RECIPE_DIRECTORY / ("finetune.yaml" if adapts_images else "finetune_text.yaml")
    return RECIPE_DIRECTORY / (f"{source}.yaml" if source in SYNTHETIC_SOURCES else "custom.yaml")


def is_builtin(path: Path) -> bool:
    """Return whether `path` is a built-in recipe, or an unmodified copy of one."""
    builtin_path = RECIPE_DIRECTORY / path.name
    return builtin_path.is_file() and builtin_path.read_bytes() == path.read_bytes()


def read_recipes(paths: list[Path]) -> Settings:
    """Read and merge `paths`, of which later ones take precedence."""
    settings: Settings = {}
    for path in paths:
        try:
            content = yaml.safe_load(text := read_text(path))
            _require_unique_keys(path, yaml.compose(text, yaml.SafeLoader), "", {})
        except (yaml.YAMLError, RecursionError) as error:
            raise ClipminiError(f"{path} is not valid YAML: {error}") from error
        require(isinstance(content, dict), f"{path} must contain settings, such as 'data: {{batch_size: 64}}'.")
        settings = merge_settings(settings, flatten_settings(content))
    return settings


def merge_settings(base: Settings, overrides: Settings) -> Settings:
    """Apply `overrides` to `base`. Overriding either `max_steps` or `max_epochs` unsets the other."""
    return base | (UNSET_STEP_LIMITS if overrides.keys() & UNSET_STEP_LIMITS else {}) | overrides


def defines_architecture(recipe: Settings) -> bool:
    """Return whether `recipe` configures a tower. If not, it is applied on top of the default recipe."""
    return any(
        name.startswith(("model.image.", "model.text.", "model.image_tower", "model.text_tower")) for name in recipe
    )


def _require_unique_keys(path: Path, node: yaml.Node | None, prefix: str, line_numbers: dict[str, int]) -> None:
    """Raise for a duplicate key, of which PyYAML silently keeps the last. `line_numbers` collects the names seen."""
    for key, value in node.value if isinstance(node, yaml.MappingNode) else []:
        name, line_number = f"{prefix}{key.value}", key.start_mark.line + 1
        require(
            name not in line_numbers,
            f"{path} sets '{name}' twice, on lines {line_numbers.get(name)} and {line_number}.",
        )
        line_numbers[name] = line_number
        _require_unique_keys(path, value, f"{name}.", line_numbers)
