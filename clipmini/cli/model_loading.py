"""Loading the model that the options of an inference command name."""

import logging

from clipmini.checkpoint.runs import resolve_model
from clipmini.devices import retain_freed_memory
from clipmini.inference.encoder import Encoder

log = logging.getLogger(__name__)


def load_model(
    ckpt_path: str | None = None,
    pretrained: str | None = None,
    source: str | None = None,
    device: str = "auto",
    precision: str | None = "fast",
    recipe_names: list[str] | None = None,
) -> Encoder:
    retain_freed_memory()
    checkpoint = resolve_model(ckpt_path, pretrained, source)
    log.info(f"Using {checkpoint.describe()}.")
    if not recipe_names:
        return Encoder(checkpoint, device, precision=precision)
    from clipmini.config.resolve import load_custom_components  # imports Lightning, which takes seconds

    return Encoder(checkpoint, device, load_custom_components(recipe_names), precision)
