"""A pretrained model, loaded lazily. transformers takes seconds to import, and cached features do not need it."""

import json
import shutil
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from clipmini.backbones.hub import fetch_model_card, resolve_snapshot
from clipmini.backbones.snapshot import WEIGHT_FILES, Snapshot
from clipmini.errors import ClipminiError, import_extra, require
from clipmini.io import cache
from clipmini.model.ops import patch_linear_layers


class BaseModel:
    """The files, weights and transformers module of one model, shared by its backbones and by their copies.

    Args:
        name: A Hub id or a directory.
        modalities: `image`, `text` or both.
        stored_metadata: What a checkpoint recorded about the model. Files with another hash are refused.
    """

    def __init__(self, name: str, modalities: tuple[str, ...], stored_metadata: dict[str, Any] | None = None) -> None:
        self.name, self.modalities, self.stored_metadata = name, modalities, stored_metadata or {}
        self._device_weights: dict[tuple[str, torch.device], Tensor] = {}

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @cached_property
    def snapshot(self) -> Snapshot:
        is_local_origin = self.stored_metadata and not self.stored_metadata.get("revision")
        require(
            not is_local_origin or "/" in self.name or Path(self.name).is_dir(),
            f"This model was trained on the local directory '{self.name}'. Give that directory's path with "
            "--model.pretrained, or as clipmini.load(path, pretrained=...).",
        )
        snapshot = resolve_snapshot(self.name, self.modalities, self.stored_metadata.get("revision"))
        require(
            not self.stored_metadata or snapshot.sha256 == self.stored_metadata["sha256"],
            f"The model at {self.name} is not the one that this checkpoint was trained on: its hash differs.",
        )
        return snapshot

    @property
    def sha256(self) -> str:
        """The hash of the model's files, which a checkpoint knows without reading them."""
        return self.stored_metadata.get("sha256") or self.snapshot.sha256

    @property
    def public_name(self) -> str:
        """The Hub id, or the directory's name without its path."""
        name = self.stored_metadata.get("id", self.name)
        return Path(name).name if Path(name).is_absolute() else name

    @cached_property
    def module(self) -> Any:
        """The frozen transformers model, with optimized linear layers."""
        # Eager attention is faster on a CPU for the short sequences of a single-modality model.
        module = self.load_module("sdpa" if len(self.modalities) > 1 else "eager")
        patch_linear_layers(module)
        return module

    @cached_property
    def config(self) -> dict[str, Any]:
        """The transformers config with its defaults filled in. Computing it also validates the weights, once."""
        config = cache.get_or_compute("configs", self.snapshot.sha256, lambda: self.module.config.to_json_string(False))
        return json.loads(config)

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        return self.snapshot.load_weights()

    def get_weight(self, name: str, device: torch.device) -> Tensor:
        """Return one tensor of `weights` in float32 on `device`, copying it only once."""
        if (name, device) not in self._device_weights:
            self._device_weights[name, device] = self.weights[name].to(device, torch.float32)
        return self._device_weights[name, device]

    def load_module(self, attention: str = "eager") -> Any:
        """Load a new frozen copy of the model. Raise for missing weights, which transformers would leave random."""
        module, info = self._call_from_pretrained(
            "AutoModel",
            use_safetensors=self.snapshot.get_weight_files()[0].suffix == ".safetensors",
            weights_only=True,
            dtype=torch.float32,
            attn_implementation=attention,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # they are reported below, by name
        )
        missing = [name for name in info["missing_keys"] if not name.startswith("pooler.")]  # the pooler is unused
        mismatched = [name for name, *_ in info["mismatched_keys"]]
        # Another task's head may be left over, but not a layer of the model itself.
        child_names = dict(module.named_children())
        unused = (name.removeprefix(f"{module.base_model_prefix}.") for name in info["unexpected_keys"])
        unexpected = [name for name in unused if name.split(".")[0] in child_names and name.endswith(".weight")]
        invalid = sorted([*missing, *mismatched, *unexpected])
        require(
            not invalid,
            f"The weights of {self.name} do not match its architecture: {len(invalid)} are missing, unexpected or of "
            f"another shape, such as {', '.join(invalid[:2])}.",
        )
        return module.eval().requires_grad_(False)

    def load_tokenizer(self) -> Any:
        tokenizer = self._call_from_pretrained("AutoTokenizer")
        require(
            len(tokenizer) > len(set(tokenizer.all_special_ids)),
            f"The tokenizer of {self.name} has an empty vocabulary. {self.snapshot.directory} is incomplete.",
        )
        return tokenizer

    def copy_files(self, directory: Path) -> None:
        """Copy the model card, and every file needed to load the model, into the new `directory`."""
        index_paths = self.snapshot.find_files(tuple(f"{name}.index.json" for name in WEIGHT_FILES))
        directory.mkdir()
        for path in filter(None, [*self.snapshot.get_required_files(), *index_paths, fetch_model_card(self.snapshot)]):
            shutil.copyfile(path, directory / path.name)

    def _call_from_pretrained(self, class_name: str, **options: Any) -> Any:
        directory, transformers = self.snapshot.directory, import_extra("transformers", "pretrained")
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            with torch.random.fork_rng(devices=[]):  # the run's RNG state must not depend on whether loading happened
                return getattr(transformers, class_name).from_pretrained(directory, trust_remote_code=False, **options)
        except Exception as error:  # each architecture and file format has its own types
            reason = str(error).strip().partition("\n")[0]
            raise ClipminiError(f"{self.name} cannot be loaded without running its own code: {reason}") from error
