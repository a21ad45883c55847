"""Hugging Face datasets: on the Hub, saved to disk, or as Parquet files.

`datasets` takes a second to import, so it is imported inside the functions.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from clipmini.data.readers.columns import Entries, build_row, read_entries, select_columns
from clipmini.data.readers.options import ReadOptions
from clipmini.data.records import Source
from clipmini.data.split_names import parse_split_name
from clipmini.errors import ClipminiError, require
from clipmini.io import cache
from clipmini.io.discovery import ImageFile, get_file_signature
from clipmini.io.hub import describe_download_error, download_with_retries, split_revision


def read_hub_dataset(name: str, options: ReadOptions) -> Source:
    """Download the dataset once. Its file paths are cached, so that later runs make no request."""
    import datasets

    cache_key = cache.hash_values(name, options.hub_config, options.hub_revision)
    paths_by_split = cache.get_value("downloads", cache_key) or {}
    if not paths_by_split or not all(Path(path).exists() for paths in paths_by_split.values() for path in paths):
        downloaded = _download_dataset(name, options)
        paths_by_split = {split: [file["filename"] for file in part.cache_files] for split, part in downloaded.items()}
        cache.set_value("downloads", cache_key, paths_by_split)
    splits = {
        split: datasets.concatenate_datasets(list(map(datasets.Dataset.from_file, paths)))
        for split, paths in paths_by_split.items()
    }
    return _read_splits(splits, Path(name), "a Hugging Face dataset", options)


def _download_dataset(name: str, options: ReadOptions) -> Any:
    import datasets

    repo_id, revision = split_revision(name)
    revision = revision or options.hub_revision
    try:
        return download_with_retries(lambda: datasets.load_dataset(repo_id, options.hub_config, revision=revision))
    except Exception as error:  # the network, the Hub and the dataset builder each have their own types
        cause = _diagnose_download_error(error, repo_id, revision, options.hub_config)
        raise ClipminiError(f"'{name}' is not a local path, and {cause}") from error


def _diagnose_download_error(error: Exception, repo_id: str, revision: str | None, config_name: str | None) -> str:
    """Return why `load_dataset` failed. It discards the Hub's exception type, so one more request recovers that."""
    import datasets
    import huggingface_hub

    try:
        if isinstance(error, datasets.exceptions.DatasetNotFoundError):
            url = huggingface_hub.hf_hub_url(repo_id, ".gitattributes", repo_type="dataset", revision=revision)
            huggingface_hub.get_hf_file_metadata(url)
        elif type(error) is ValueError:
            config_names = datasets.get_dataset_config_names(repo_id, revision=revision)
            if config_name not in config_names and (config_name or len(config_names) > 1):
                return f"--data.hub_config is {config_name}. Set it to one of: {', '.join(config_names)}."
    except huggingface_hub.errors.RemoteEntryNotFoundError:
        pass  # the repository is accessible
    except Exception as hub_error:
        return describe_download_error(hub_error)
    return describe_download_error(error)


def read_saved_dataset(directory: Path, options: ReadOptions) -> Source:
    """Read the output of `save_to_disk`."""
    import datasets

    saved = datasets.load_from_disk(str(directory))
    return _read_splits(saved if isinstance(saved, dict) else {"train": saved}, directory, "a saved dataset", options)


def read_parquet(path: Path, options: ReadOptions) -> Source:
    import datasets

    try:
        dataset = datasets.Dataset.from_parquet(str(path))
    except (ValueError, datasets.exceptions.DatasetsError) as error:
        raise ClipminiError(f"{path} is not a readable Parquet file: {error.__cause__ or error}") from error
    return _read_dataset(dataset, path, path.stem, "Parquet", options)


def _read_splits(splits: dict[str, Any], location: Path, layout: str, options: ReadOptions) -> Source:
    if len(splits) == 1:
        [(name, dataset)] = splits.items()
        return _read_dataset(dataset, location / name, name, layout, options)
    require(
        "train" in map(parse_split_name, splits),
        f"{location} has the splits {', '.join(splits)}, and none is for training. Save one of them with "
        "save_to_disk, and set --data.source to that directory.",
    )
    sources = {
        name: _read_dataset(splits[name], location / name, name, layout, options)
        for name in filter(parse_split_name, splits)
    }
    rows = [
        row._replace(split=name if row.split is None else row.split)
        for name, source in sources.items()
        for row in source.rows
    ]
    skipped = [f"the split '{name}': it is not a train, val or test split" for name in splits if name not in sources]
    first = next(iter(sources.values()))
    return replace(first, rows=rows, read_from={"splits": ", ".join(sources)} | first.read_from, skipped=skipped)


def _read_dataset(dataset: Any, location: Path, name_prefix: str, layout: str, options: ReadOptions) -> Source:
    import datasets
    import pyarrow as pa

    features, header = dataset.features, dataset.column_names
    image_features = [name for name in header if isinstance(features[name], datasets.Image)]
    if len(image_features) == 1 and not options.image_column:  # there may also be a file_name column
        options = replace(options, image_column=image_features[0])
    columns = select_columns(header, options, location)
    image_column = dataset.data[columns.image]
    is_struct = pa.types.is_struct(image_column.type)
    is_embedded = is_struct or pa.types.is_binary(image_column.type) or pa.types.is_large_binary(image_column.type)

    column_names = [*columns.captions, *filter(None, [columns.split]), *([] if is_embedded else [columns.image])]
    table = dataset.data.select(column_names).to_pylist()
    for name in column_names:
        if isinstance(label := getattr(features[name], "feature", features[name]), datasets.ClassLabel):
            for cells in table:
                ids = cells[name] if isinstance(cells[name], list) else [cells[name]]
                cells[name] = [label.names[index] for index in ids if index is not None and index >= 0]
    if columns.split and isinstance(features[columns.split], datasets.ClassLabel):
        table = [cells | {columns.split: "".join(cells[columns.split])} for cells in table]
    entries: Entries = [(f"{location} row {number}", cells) for number, cells in enumerate(table, 1)]
    if not is_embedded:
        return read_entries(location, entries, options, layout, columns)

    signature = cache.hash_values([get_file_signature(Path(file["filename"])) for file in dataset.cache_files])
    has_paths = is_struct and "path" in image_column.type.names
    paths = pa.compute.struct_field(image_column, "path").to_pylist() if has_paths else [None] * len(table)
    rows = []
    for index, (path, entry) in enumerate(zip(paths, entries, strict=True)):
        name = f"{name_prefix}/{index:08}/{Path(path or '').name}".rstrip("/")
        image = ImageFile(name, signature, partial(_read_image_cell, image_column, index, location.parent))
        rows.append(build_row(*entry, image, columns))
    return Source(rows, layout, columns.describe(), is_labeled=columns.is_labeled, has_embedded_images=True)


def _read_image_cell(column: Any, index: int, directory: Path) -> bytes:
    """Read a cell that holds an image's bytes, or a struct with its bytes or its path."""
    cell = column[index].as_py()
    if isinstance(cell, dict):
        cell = cell.get("bytes") or (cell.get("path") and (directory / cell["path"]).read_bytes())
    if not cell:
        raise ValueError("the row contains no image")
    return cell
