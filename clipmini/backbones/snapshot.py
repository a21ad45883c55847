"""The local files of one revision of a pretrained model, and their hash."""

import hashlib
import json
import zipfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from clipmini.errors import require
from clipmini.io import cache
from clipmini.io.discovery import get_file_signature
from clipmini.io.text import read_text
from clipmini.io.writing import hash_file

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")  # in order of preference
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
TOKENIZER_CONFIG_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TOKENIZER_FILES = ("tokenizer.json", "spiece.model")
VOCABULARY_FILES = ("vocab.txt", "vocab.json", "merges.txt", "tokenizer.model", "sentencepiece.bpe.model")


@dataclass
class Snapshot:
    """One revision of a model in a local directory.

    Attributes:
        name: The Hub id or directory that the user gave.
        revision: The commit hash, or None for a local directory.
        modalities: `image`, `text` or both, which determines the required files.
    """

    name: str
    directory: Path
    revision: str | None
    modalities: tuple[str, ...]

    def find_files(self, names: tuple[str, ...]) -> list[Path]:
        """Return the paths of those `names` that exist."""
        return [self.directory / name for name in names if (self.directory / name).exists()]

    def get_weight_files(self) -> list[Path]:
        for name in WEIGHT_FILES:
            if (self.directory / name).exists():
                return [self.directory / name]
            if (index_path := self.directory / f"{name}.index.json").exists():
                shard_names = set(json.loads(index_path.read_text())["weight_map"].values())
                return [self.directory / shard_name for shard_name in sorted(shard_names)]
        return [self.directory / WEIGHT_FILES[0]]

    def get_required_files(self) -> list[Path]:
        """Return the files that determine the model's output, and raise if one is missing."""
        paths = [self.directory / "config.json", *self.get_weight_files()]
        missing = [path.name for path in paths if not path.exists()]
        if "image" in self.modalities:
            paths += (processor_paths := self.find_files(PROCESSOR_FILES)[:1])
            missing += [] if processor_paths else [PROCESSOR_FILES[0]]
        if "text" in self.modalities:
            tokenizer_paths = self.find_files(TOKENIZER_FILES) or self.find_files(VOCABULARY_FILES)
            paths += [*tokenizer_paths, *self.find_files(TOKENIZER_CONFIG_FILES)]
            missing += [] if tokenizer_paths else ["its tokenizer's files"]
        require(
            not missing,
            f"{self.name} cannot be loaded: {self.directory} lacks {' and '.join(missing)}. "
            f"It must be a complete transformers model for {' and '.join(self.modalities)} inputs.",
        )
        return paths

    @cached_property
    def sha256(self) -> str:
        return combine_hashes([hash_file_cached(path) for path in self.get_required_files()])

    def load_weights(self) -> dict[str, Tensor]:
        """Return the state dict, memory-mapped where the format allows. Pickles are read with `weights_only`."""
        weights: dict[str, Tensor] = {}
        for path in self.get_weight_files():
            if path.suffix == ".safetensors":
                weights |= safetensors.torch.load_file(path)
            else:
                weights |= torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        return weights

    def read_config(self) -> dict[str, Any]:
        return json.loads(read_text(self.directory / "config.json"))

    def read_processor_config(self) -> dict[str, Any]:
        config = json.loads(read_text(self.find_files(PROCESSOR_FILES)[0]))
        return config.get("image_processor", config)


def hash_file_cached(path: Path) -> str:
    """Return the file's SHA-256, cached by file signature, since weights take seconds to hash."""
    return cache.get_or_compute("hashes", f"{path.resolve()}:{get_file_signature(path)}", lambda: hash_file(path))


def combine_hashes(hashes: list[str]) -> str:
    return hashlib.sha256(bytes.fromhex("".join(hashes))).hexdigest()
