"""Which settings a checkpoint stores, and when each may change."""

import re
from enum import Enum, auto
from fnmatch import fnmatchcase
from typing import Any

from clipmini.checkpoint.settings import CLASS_SETTINGS, Settings
from clipmini.errors import require
from clipmini.model.config import WEIGHT_INDEPENDENT_SETTINGS
from clipmini.model.losses import LOSSES

TORCH_CLASS_PATTERN = r"torch\.optim\.(lr_scheduler\.)?[A-Z]\w*|lightning\.pytorch\.cli\.ReduceLROnPlateau"


class Mutability(Enum):
    ARCHITECTURE = auto()  # fixed for any run that starts from these weights
    RUN = auto()  # fixed within a run
    MUTABLE = auto()  # stored, and a resume may change it
    NOT_STORED = auto()  # specific to the machine, or may name a class


# The first pattern that matches a name applies. A test checks that each one matches an option.
RULES = [
    # Locations are verified by their contents.
    (Mutability.MUTABLE, "data.source data.image_folder data.*_column data.skip_bad data.split_folders data.hub_*"),
    (Mutability.MUTABLE, "data.label_depth early_stopping"),
    # These do not change the objective.
    (Mutability.MUTABLE, "model.micro_batch_size model.compile data.num_workers pictures trainer.log_every_n_steps"),
    (Mutability.MUTABLE, "model.refit threads validations trainer.val_check_interval trainer.check_val_every_n_epoch"),
    (Mutability.MUTABLE, "trainer.m??_steps trainer.m??_epochs trainer.precision trainer.gradient_clip_*"),
    (Mutability.NOT_STORED, "model.image_tower model.text_tower"),
    (Mutability.RUN, "optimizer lr_scheduler trainer.overfit_batches"),
    (Mutability.RUN, " ".join(f"model.*.{name}" for name in WEIGHT_INDEPENDENT_SETTINGS)),
    (Mutability.ARCHITECTURE, "model.image.* model.text.* model.embed_dim model.pretrained data.image_size"),
    (Mutability.ARCHITECTURE, "model.lora_*"),
    (Mutability.RUN, "model.* data.* seed_everything trainer.limit_train_batches trainer.limit_val_batches"),
]


def get_mutability(name: str) -> Mutability:
    for mutability, patterns in RULES:
        if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
            return mutability
    return Mutability.NOT_STORED


def select_settings(settings: Settings, *mutabilities: Mutability) -> Settings:
    return {name: value for name, value in settings.items() if get_mutability(name) in mutabilities}


def select_storable(settings: Settings) -> Settings:
    """Return the settings that belong to a run, without any value that would make the parser import code."""
    stored = select_settings(settings, Mutability.ARCHITECTURE, Mutability.RUN, Mutability.MUTABLE)
    return {name: value for name, value in stored.items() if _is_storable(name, value)}


def has_custom_code(settings: Settings) -> bool:
    """Return whether `settings` name a tower, a loss, an optimizer or a scheduler that a checkpoint cannot store."""
    stored = select_storable(settings)
    names = ("model.image_tower", "model.text_tower", "model.loss", *CLASS_SETTINGS)
    return any(settings.get(name) and name not in stored for name in names)


def _is_storable(name: str, value: Any) -> bool:
    if name == "model.loss":
        return value is None or (isinstance(value, str) and value in LOSSES)
    if name in CLASS_SETTINGS:
        return value is None or _is_torch_class_specification(value)
    return _is_primitive(value)


def _is_primitive(value: Any, string_pattern: str = ".*") -> bool:
    if isinstance(value, list | tuple):
        return all(_is_primitive(item, string_pattern) for item in value)
    if isinstance(value, str):
        return bool(re.fullmatch(string_pattern, value, re.DOTALL))
    return isinstance(value, int | float | None)


def _is_torch_class_specification(value: Any) -> bool:
    """Return whether `value` names one of torch's optimizers or schedulers, with no argument that is an import path."""
    if not isinstance(value, dict) or value.keys() - {"class_path", "init_args"}:
        return False
    arguments = value.get("init_args", {})
    return (
        bool(re.fullmatch(TORCH_CLASS_PATTERN, str(value.get("class_path"))))
        and isinstance(arguments, dict)
        and _is_primitive(list(arguments.values()), string_pattern=r"[\w/]*")
    )


def require_unchanged(stored: Settings, requested: Settings, advice: str) -> None:
    """Raise, ending with `advice`, if `requested` changes any of the `stored` settings."""

    def is_relocation(name: str) -> bool:  # a base model is identified by its hash, not by its path
        return name.endswith("pretrained") and None not in (stored[name], requested[name])

    def is_custom_code(name: str) -> bool:  # which is not stored, and is checked once it has been instantiated
        return stored[name] is None and not _is_storable(name, requested[name])

    changes = [
        f"--{name} is {value} in the checkpoint, not {requested[name]}"
        for name, value in stored.items()
        if requested[name] != value and not is_relocation(name) and not is_custom_code(name)
    ]
    require(not changes, f"{'; '.join(changes)}. {advice}")
