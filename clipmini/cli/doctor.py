"""`clipmini doctor`: check the device's numerics, and compare its speed with the CPU's."""

import platform
from importlib.metadata import version

import torch

from clipmini import devices
from clipmini.backbones.hub import is_model_cached
from clipmini.cli.terminal import print_lines
from clipmini.config import recipes
from clipmini.config.resolve import resolve_config
from clipmini.errors import require
from clipmini.training import diagnostics
from clipmini.training.run_config import RunConfig
from clipmini.version import __version__

SHAPES_OPTIONS = ["--data.source=shapes", "--data.augment.flip=false", "--data.augment.min_crop=1"]
TIMED_RECIPE, RESUMED_RECIPE, RESUME_TOLERANCE = "flickr8k", "flickr8k_quick", 0.05


def run_command(device: str = "auto", recipe_names: list[str] | None = None) -> None:
    target = devices.select_device(device)
    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "lightning", "torchmetrics", "pillow"))
    print_lines(f"clipmini {__version__}, Python {platform.python_version()}, {packages}", platform.platform())
    note = ", so the CPU is compared with itself" if target.type == "cpu" else ""
    print_lines(f"Device: {target} ({devices.get_device_name(target)}){note}")

    results = [_check_recipe(names, target) for names in ([recipe_names] if recipe_names else _list_cached_recipes())]
    resume_error = diagnostics.measure_resume_error(_resolve_on_shapes([RESUMED_RECIPE], target), target)
    results.append(resume_error <= (0 if target.type == "cpu" else RESUME_TOLERANCE))
    _print_status("ok" if results[-1] else "FAILED", f"a resumed run: {resume_error:.0e}")
    require(
        all(results),
        f"Training on {target} gives wrong results here. Use --trainer.accelerator cpu, or try another torch release.",
    )
    _compare_speeds(recipe_names or [TIMED_RECIPE], target)


def _resolve_on_shapes(recipe_names: list[str], device: torch.device) -> RunConfig:
    configs = [f"--config={name}" for name in recipe_names]
    return resolve_config("fit", [*configs, *SHAPES_OPTIONS, f"--trainer.accelerator={device.type}"])


def _print_status(status: str, message: str) -> None:
    print_lines(f"{status:<12}{message}")


def _list_cached_recipes() -> list[list[str]]:
    """Return the built-in recipes that need no download, and print the others."""
    cached = []
    for name, path in recipes.list_builtin_recipes().items():
        settings = recipes.read_recipes([path])
        if all(is_model_cached(value) for key, value in settings.items() if key.endswith("pretrained")):
            cached.append([name])
        else:
            _print_status("skipped", f"{name}, which needs a download: clipmini doctor --config {name}")
    return cached


def _check_recipe(recipe_names: list[str], device: torch.device) -> bool:
    results = diagnostics.compare_recipe_with_cpu(_resolve_on_shapes(recipe_names, device), device)
    failures = [result for result in results if not result.passed]
    errors = ", ".join(f"{name} {relative_error:.0e}" for name, relative_error in failures or results)
    _print_status("FAILED" if failures else "ok", f"{recipe_names[0]}: {errors}")
    return not failures


def _compare_speeds(recipe_names: list[str], device: torch.device) -> None:
    seconds = {
        target.type: diagnostics.measure_step_seconds(_resolve_on_shapes(recipe_names, target))
        for target in dict.fromkeys([device, torch.device("cpu")])
    }
    timings = " and ".join(f"{1000 * duration:.0f} ms on {name}" for name, duration in seconds.items())
    print_lines(f"A step of {recipe_names[0]} takes {timings}.")
    if seconds["cpu"] < seconds[device.type]:
        print_lines("The CPU is faster here. To use it, add --trainer.accelerator cpu.")
