"""Train a small CLIP on a laptop, and run inference with it.

Imports are deferred into the functions, so that `clipmini --help` does not import torch.
"""

from typing import TYPE_CHECKING, Any, Literal

from clipmini.version import __version__

if TYPE_CHECKING:
    from collections.abc import Mapping
    from os import PathLike

    from clipmini.inference.encoder import Encoder
    from clipmini.training.builder import Run

__all__ = ["__version__", "load", "recipe"]


def load(
    checkpoint: str | PathLike[str] | None = None,
    device: str = "auto",
    *,
    pretrained: str | PathLike[str] | None = None,
    precision: Literal["float32", "fast"] | None = None,
    **custom_components: Any,
) -> Encoder:
    """Load a model for inference. No dataset or config is needed.

    Args:
        checkpoint: A `.ckpt` file, an export directory, or `best` or `last` of the newest run in `./lightning_logs`.
        device: `auto`, `cpu`, `mps` or `cuda`.
        pretrained: The Hub id or directory of a pretrained CLIP or SigLIP, in place of `checkpoint`.
        precision: With `fast`, frozen backbones and search galleries use bfloat16 where the hardware supports it, and
            galleries skip flip augmentation. Defaults to `float32` for a CLIP or SigLIP base, and otherwise to `fast`.
        custom_components: The `image_tower` and `text_tower` that were passed to `ClipModule`, if any.
    """
    from clipmini.inference.encoder import load_encoder

    return load_encoder(checkpoint, device, pretrained, precision, custom_components)


def recipe(name: str | PathLike[str], settings: Mapping[str, Any] | None = None, **custom_components: Any) -> Run:
    """Return the module, data module and Trainer that `clipmini fit --config NAME` would use.

    Args:
        name: A built-in recipe or a YAML file.
        settings: Overrides, named as on the command line: `{"data.source": "photos", "model.lr": 0.01}`.
        custom_components: A custom `image_tower`, `text_tower` or `loss`, as `ClipModule` takes them.
    """
    from clipmini.config.resolve import resolve_recipe
    from clipmini.training.builder import build_training_run

    return build_training_run(resolve_recipe(str(name), settings or {}), custom_components)[0]
