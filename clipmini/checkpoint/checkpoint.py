"""The only reader and writer of checkpoints. They contain tensors and plain values, and loading never runs code."""

import io
import pickle
import zipfile
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from clipmini.checkpoint.migrations import FORMAT_VERSION, format_1, migrate_contents
from clipmini.checkpoint.native_export import read_classes_file, read_export
from clipmini.checkpoint.settings import Settings, build_dataclass, flatten_settings, require_known_names
from clipmini.data.provenance import SplitProvenance
from clipmini.data.readers.options import ReadOptions
from clipmini.data.sample_order import SampleOrder
from clipmini.errors import ClipminiError, require
from clipmini.io.writing import write_bytes
from clipmini.model.config import Architecture, ImageTowerConfig, TextTowerConfig

# The arguments of `ClipData` that are not `ReadOptions`.
BATCH_SETTINGS = (
    "source image_size batch_size captions_per_image flatten_captions augment max_captions num_workers stratify "
    "text_batch_size"
)


@dataclass
class RunMetadata:
    """What `clipmini fit` records about a run. The field names are checkpoint keys.

    Attributes:
        name: The recipe's name, which is also that of the run directory's parent.
        id: Also written in the run directory, to link the two.
        version: The clipmini release that saved the checkpoint.
        recipe: The contents of the config files, so that a later edit can be told from a command-line override.
        settings: The settings other than `model.*` and `data.*`.
        best: The step and validation metrics of best.ckpt.
        latest: The step and metrics of the last validation.
        selection_metric: The validation metric that selects best.ckpt and drives early stopping.
        peak_score: Its highest value so far.
    """

    name: str = "run"
    id: str | None = None
    version: str | None = None
    recipe: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    best: dict[str, Any] | None = None
    latest: dict[str, Any] | None = None
    planned_steps: int | None = None
    stopped_early: bool = False
    selection_metric: str = "rsum"
    peak_score: float | None = None


class Checkpoint:
    """A typed view of a checkpoint in any format. The constructor migrates `contents` in place."""

    def __init__(self, contents: dict[str, Any], path: Path = Path("The checkpoint")) -> None:
        header = contents.get("clipmini") if isinstance(contents, dict) else None
        version = header.get("format_version") if isinstance(header, dict) else None
        if not isinstance(version, int):
            raise ClipminiError(f"{path} is not a clipmini checkpoint.")
        require(
            version <= FORMAT_VERSION,
            f"{path} is in format {version}, newer than this clipmini's {FORMAT_VERSION}. Upgrade clipmini to open it.",
        )
        migrate_contents(contents)
        self.contents, self.path = contents, path

    @classmethod
    def read(cls, path: str | PathLike[str], metadata_only: bool = False) -> Self:
        """Read a .ckpt file or an export directory. With `metadata_only`, tensors are neither read nor verified."""
        path = Path(path).expanduser().absolute()
        if path.is_dir():
            return cls(read_export(path), path)
        require(path.is_file(), f"There is no checkpoint file at {path}.")
        if not metadata_only:
            verify_checksums(path)
        try:
            contents = torch.load(path, map_location="cpu", weights_only=True, mmap=metadata_only)
        except pickle.UnpicklingError as error:
            message = f"{path} is not a clipmini checkpoint: it contains objects other than tensors and plain values."
            raise ClipminiError(message) from error
        except Exception as error:  # torch has no single type for a damaged archive
            raise ClipminiError(f"{path} is truncated, damaged or not a checkpoint.") from error
        return cls(contents, path)

    @classmethod
    def from_pretrained(cls, name: str, architecture: Architecture | None = None) -> Self:
        """Represent the zero-shot model `name` as a checkpoint at step 0 with no weights of its own."""
        # The base model overrides these sizes.
        architecture = architecture or Architecture(ImageTowerConfig(), TextTowerConfig(), embed_dim=64, image_size=224)
        location = str(Path(name).expanduser().absolute()) if Path(name).expanduser().is_dir() else name
        contents = {"state_dict": {}, "global_step": 0, "epoch": 0, "hyper_parameters": {"pretrained": location}}
        store_data_state(contents, read_classes_file(Path(location)))
        store_model_metadata(contents, replace(architecture, pretrained=location), SplitProvenance())
        return cls(contents, Path(name))

    def write(self, path: Path) -> None:
        require(
            all(tensor.isfinite().all() for tensor in self.contents["state_dict"].values()),
            f"The weights are not finite at step {self.step}, so they were not saved. Lower --model.lr.",
        )
        buffer = io.BytesIO()  # on a full disk, torch.save to a file would hide the cause
        torch.save(self.contents, buffer)
        write_bytes(path, buffer.getvalue())

    # Model

    @cached_property
    def architecture(self) -> Architecture:
        values = self.contents["clipmini"]["model"]
        image, text = (
            build_dataclass(ImageTowerConfig, values["image"]),
            build_dataclass(TextTowerConfig, values["text"]),
        )
        return build_dataclass(Architecture, values | {"image": image, "text": text})

    @property
    def weights(self) -> dict[str, Tensor]:
        """The state dict of the `CLIP`."""
        state_dict = self.contents["state_dict"]
        return {name.removeprefix("clip."): tensor for name, tensor in state_dict.items() if name.startswith("clip.")}

    @property
    def model_settings(self) -> dict[str, Any]:
        return self.contents.get("hyper_parameters", {})

    def relocate_base_model(self, pretrained: str) -> None:
        """Point the checkpoint at its moved base model, whose files are still verified against the stored hash."""
        require(
            self.architecture.pretrained,
            f"{self.path} has no base model, so give either --ckpt_path or --model.pretrained.",
        )
        self.architecture = Checkpoint.from_pretrained(pretrained, self.architecture).architecture
        self.model_settings["pretrained"] = self.architecture.pretrained

    # Data

    @cached_property
    def provenance(self) -> SplitProvenance:
        header = self.contents["clipmini"]
        train_hashes = frozenset(header["trained_on"].split())
        if header["held_out"] is None:
            return format_1.InferredProvenance(train_hashes, None)
        eval_hashes = {name: frozenset(hashes.split()) for name, hashes in header["held_out"].items()}
        return SplitProvenance(train_hashes, eval_hashes, header["image_sketches"])

    @property
    def data_settings(self) -> dict[str, Any]:
        """Empty if the model was trained on a custom DataLoader."""
        return self.contents.get("datamodule_hyper_parameters", {})

    @property
    def data_state(self) -> dict[str, Any]:
        """The result of `ClipData.get_state`, or nothing."""
        return self.contents.get("clipmini_data", {})

    @property
    def sample_orders(self) -> dict[str, SampleOrder]:
        orders = self.data_state.get("order", {})
        return {
            name: format_1.parse_order(order) or build_dataclass(SampleOrder, order) for name, order in orders.items()
        }

    @property
    def read_options(self) -> ReadOptions:
        known_names = [*BATCH_SETTINGS.split(), *(option.name for option in fields(ReadOptions))]
        require_known_names(self.data_settings, known_names, "data setting")
        return ReadOptions.from_settings(self.data_settings)

    @property
    def source(self) -> str | None:
        return self.data_settings.get("source")

    @property
    def caption_template(self) -> str | None:
        return self.data_state.get("caption_template") or self.data_settings.get("caption_template")

    @cached_property
    def classes(self) -> list[str]:
        """The labels that filled the caption template in training."""
        if "classes" in self.data_state or not self.caption_template:
            return self.data_state.get("classes", [])
        return format_1.read_classes(str(self.source), self.read_options)

    # Run

    @property
    def step(self) -> int:
        return self.contents["global_step"]

    @property
    def epoch(self) -> int:
        return self.contents["epoch"]

    @cached_property
    def run(self) -> RunMetadata:
        return build_dataclass(RunMetadata, self.contents.get("clipmini_run", {}))

    @property
    def settings(self) -> Settings:
        """All stored settings, named as on the command line."""
        return self.run.settings | flatten_settings({"model": self.model_settings, "data": self.data_settings})

    @property
    def optimizer_names(self) -> list[str]:
        """The class names of the optimizer and of any scheduler. They are compared, and never imported."""
        return self.contents.get("clipmini_optimizer", ["MuonAdamW"])

    def drop_optimizer_state(self) -> None:
        self.contents.pop("optimizer_states", None)

    def describe(self) -> str:
        """Return the path, step and training data, so that the user sees which model a command used."""
        if not self.weights:
            return f"{self.path}, zero-shot"
        return f"{self.path} at step {self.step}, trained on {self.source or 'data that it does not name'}"


def load_weights(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Load stored `weights` into `model`, and raise if the parameter names of the two differ."""
    missing, unexpected = model.load_state_dict(weights, strict=False)
    require_known_names(unexpected, (), "parameter")
    require(not missing, f"The checkpoint lacks the parameters {', '.join(missing[:5])}.")


def verify_checksums(path: Path) -> None:
    """Raise unless every entry of the checkpoint's zip archive matches its CRC-32, which `torch.load` ignores."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                damaged_entry = archive.testzip()
        except Exception as error:  # a damaged header raises any of several types
            raise ClipminiError(f"{path} is truncated, damaged or not a checkpoint.") from error
    require(not damaged_entry, f"{path} is damaged: the checksum of {damaged_entry} does not match. Use another copy.")


def store_model_metadata(contents: dict[str, Any], architecture: Architecture, provenance: SplitProvenance) -> None:
    """Add the `clipmini` key, which makes a Lightning checkpoint loadable without its config."""

    def join_hashes(hashes: frozenset[str]) -> str:
        return " ".join(sorted(hashes))  # one string loads much faster than a list

    eval_hashes = provenance.eval_hashes
    contents["clipmini"] = {
        "format_version": FORMAT_VERSION,
        "model": asdict(architecture),
        "trained_on": join_hashes(provenance.train_hashes),
        "held_out": eval_hashes and {name: join_hashes(hashes) for name, hashes in eval_hashes.items()},
        "image_sketches": provenance.sketches,
    }


def store_data_state(contents: dict[str, Any], state: dict[str, Any]) -> None:
    contents["clipmini_data"] = state


def store_optimizer_names(contents: dict[str, Any], names: list[str]) -> None:
    contents["clipmini_optimizer"] = names


def store_run_metadata(contents: dict[str, Any], run: RunMetadata) -> None:
    contents["clipmini_run"] = asdict(run)
