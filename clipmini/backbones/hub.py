"""Resolving a model name to a local snapshot, downloading it from the Hub if necessary."""

import logging
import math
from contextlib import suppress
from fnmatch import fnmatch
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from clipmini.backbones.snapshot import WEIGHT_FILES, Snapshot, hash_file_cached
from clipmini.errors import ClipminiError, require, require_extra
from clipmini.io import cache
from clipmini.io.hub import describe_download_error, download_with_retries, split_revision
from clipmini.io.writing import verify_manifest

log = logging.getLogger(__name__)
CONFIG_PATTERNS = ["*.json", "*.txt", "*.model"]  # never code


def resolve_snapshot(name: str, modalities: tuple[str, ...], revision: str | None = None) -> Snapshot:
    """Return the model in the directory `name`, or on the Hub as `ID[@REVISION]`. `revision` overrides the latter's."""
    require_extra("transformers", "pretrained")  # before a download that could not be used
    if Path(name).is_dir():
        snapshot = Snapshot(name, Path(name), None, modalities)
    else:
        require(
            not Path(name).is_absolute(), f"There is no pretrained model at {name}. If it moved, give its new path."
        )
        repo_id, named_revision = split_revision(name)
        directory = _get_snapshot_directory(repo_id, revision or named_revision)
        snapshot = Snapshot(name, directory, directory.name, modalities)
    verify_manifest(snapshot.directory, snapshot.get_required_files(), hash_file_cached)
    return snapshot


def is_model_cached(name: str) -> bool:
    """Return whether transformers is installed and the Hub cache has the weights of `name`."""
    from huggingface_hub import try_to_load_from_cache

    repo_id, revision = split_revision(name)
    paths = (try_to_load_from_cache(repo_id, file_name, revision=revision) for file_name in WEIGHT_FILES)
    return bool(find_spec("transformers")) and any(isinstance(path, str) for path in paths)


def fetch_model_card(snapshot: Snapshot) -> Path | None:
    """Return the model's README, which states its license. Only an export needs it, so it is downloaded on demand."""
    from huggingface_hub import hf_hub_download

    if snapshot.revision and not snapshot.find_files(("README.md",)):
        with suppress(Exception):  # it may not exist, and the Hub may be unreachable
            hf_hub_download(split_revision(snapshot.name)[0], "README.md", revision=snapshot.revision)
    return next(iter(snapshot.find_files(("README.md",))), None)


def _get_snapshot_directory(repo_id: str, revision: str | None) -> Path:
    """Download unless clipmini has before. Another program may have left an incomplete snapshot in the Hub cache."""
    from huggingface_hub import constants

    key_prefix = f"{constants.HF_HUB_CACHE}/{repo_id}"
    paths = list(map(Path, cache.get_value("downloads", f"{key_prefix}@{revision}") or []))
    if paths and all(map(Path.exists, paths)):
        return paths[0].parent
    try:
        directory, file_names = download_with_retries(lambda: _download_snapshot(repo_id, revision))
    except Exception as error:  # the network and the Hub each have their own types
        cause = describe_download_error(error)
        raise ClipminiError(f"The model '{repo_id}' is not a local directory, and {cause}") from error
    for alias in (revision, directory.name):
        cache.set_value("downloads", f"{key_prefix}@{alias}", [str(directory / name) for name in file_names])
    return directory


def _download_snapshot(repo_id: str, revision: str | None) -> tuple[Path, list[str]]:
    """Return the snapshot directory, and the names of its files, of which there are none if the Hub is unreachable."""
    from huggingface_hub import errors, snapshot_download, utils  # slow to import

    download: Any = partial(snapshot_download, repo_id, revision=revision, ignore_patterns=["*/*"])
    for weight_pattern in ("model*.safetensors", "pytorch_model*.bin"):
        patterns = [*CONFIG_PATTERNS, weight_pattern]
        try:
            with utils.disable_progress_bars():
                files = download(allow_patterns=patterns, dry_run=True)
        except errors.DryRunError:  # offline: fall back to the Hub cache
            return Path(download(allow_patterns=patterns)), []
        if any(fnmatch(file.filename, weight_pattern) for file in files):
            break
    if byte_count := sum(file.file_size for file in files if file.will_download):
        log.info(f"Downloading {repo_id}: {math.ceil(byte_count / 1e6):,} MB, once.")
    return Path(download(allow_patterns=patterns)), [file.filename for file in files]
