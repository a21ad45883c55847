"""Writing embeddings to a NumPy archive or a Parquet table, in chunks that fit in memory."""

import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from clipmini.io.text import SURROGATES, escape_text
from clipmini.io.writing import replace_file, require_replaceable

BYTES_PER_CHUNK = 8 << 20
PARQUET_METADATA = {b"written_by": b"clipmini"}


class Embeddings(NamedTuple):
    """The arrays of an output file. The embeddings are tensors or `CachedTensors`."""

    image_ids: list[str]
    image_embeddings: Any
    captions: list[str]
    caption_image_ids: list[str]
    text_embeddings: Any


def require_embeddings_output(path: Path) -> None:
    """Raise if `path` exists and is not an embeddings file that clipmini wrote."""

    def is_previous_output(path: Path) -> bool:
        if not zipfile.is_zipfile(path):
            from pyarrow import parquet

            return parquet.read_schema(path).metadata == PARQUET_METADATA
        with zipfile.ZipFile(path) as archive:
            return {name.removesuffix(".npy") for name in archive.namelist()} == set(Embeddings._fields)

    require_replaceable(path, is_previous_output, "a file of embeddings that clipmini wrote")


def write_embeddings(path: Path, embeddings: Embeddings) -> None:
    require_embeddings_output(path)
    write = _write_parquet if path.suffix.lower() == ".parquet" else _write_npz
    with replace_file(path) as temporary_path:
        write(temporary_path, embeddings)


def _write_npz(path: Path, embeddings: Embeddings) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, values in embeddings._asdict().items():
            is_text = isinstance(values, list)
            entry = zipfile.ZipInfo(f"{name}.npy")
            # NumPy pads every string to the longest. That padding compresses well, and floats do not.
            entry.compress_type = zipfile.ZIP_DEFLATED if is_text else zipfile.ZIP_STORED
            dtype = f"<U{max([1, *map(len, values)])}" if is_text else "<f4"
            shape = (len(values),) if is_text else (len(values), values.shape[-1])
            with archive.open(entry, "w", force_zip64=True) as file:
                np.lib.format.write_array_header_1_0(file, {"descr": dtype, "fortran_order": False, "shape": shape})
                for indices in _split_into_chunks(len(values), np.dtype(dtype).itemsize * int(np.prod(shape[1:]))):
                    file.write(np.asarray(_read_chunk(values, indices), dtype).tobytes())


def _write_parquet(path: Path, embeddings: Embeddings) -> None:
    """Write one row per image, then one per caption. A modality with no rows has no columns."""
    import pyarrow as pa
    from pyarrow import parquet

    embed_dim = embeddings.image_embeddings.shape[-1]
    arrays = {name: values for name, values in embeddings._asdict().items() if len(values)}
    embedding_type = pa.list_(pa.float32(), embed_dim)
    types = {name: pa.string() if isinstance(values, list) else embedding_type for name, values in arrays.items()}

    def build_column(name: str, indices: range) -> Any:
        values = _read_chunk(arrays[name], indices)
        if isinstance(values, list):  # Parquet cannot store a file name that is not UTF-8
            return pa.array([escape_text(text) if SURROGATES.search(text) else text for text in values])
        return pa.FixedSizeListArray.from_arrays(values.flatten().numpy(), embed_dim)

    schema = pa.schema(types, PARQUET_METADATA)
    with parquet.ParquetWriter(path, schema) as writer:
        for modality_names in (Embeddings._fields[:2], Embeddings._fields[2:]):
            for indices in _split_into_chunks(len(getattr(embeddings, modality_names[0])), 4 * embed_dim):
                columns = [
                    build_column(name, indices) if name in modality_names else pa.nulls(len(indices), types[name])
                    for name in arrays
                ]
                writer.write_table(pa.Table.from_arrays(columns, schema=schema))


def _split_into_chunks(row_count: int, row_bytes: int) -> Iterator[range]:
    chunk_size = max(1, BYTES_PER_CHUNK // row_bytes)
    return (range(start, min(start + chunk_size, row_count)) for start in range(0, row_count, chunk_size))


def _read_chunk(values: Any, indices: range) -> Any:
    return values[indices.start : indices.stop] if isinstance(values, list) else values[list(indices)]
