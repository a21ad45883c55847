"""Loading a source: reading, validating and decoding its samples."""

import logging
from dataclasses import replace

from clipmini.data.caption_validation import validate_captions
from clipmini.data.dataset import CaptionDataset
from clipmini.data.readers.flickr8k import is_flickr8k
from clipmini.data.readers.options import ReadOptions
from clipmini.data.readers.source import read_source
from clipmini.data.records import Record, Source, merge_rows
from clipmini.data.split import Split
from clipmini.data.splitting import find_leaks
from clipmini.errors import require
from clipmini.io import cache
from clipmini.io.discovery import hash_images
from clipmini.io.image_cache import decode_images
from clipmini.io.preprocessing import PreprocessingConfig
from clipmini.io.writing import write_text

log = logging.getLogger(__name__)
MAX_ERRORS_SHOWN = 30


def load_dataset(location: str, options: ReadOptions, image_size: int) -> CaptionDataset:
    """Load the source at `location`. Invalid samples are an error unless `options.skip_bad` is set."""
    source = read_source(location, options)
    records, errors = merge_rows(source.rows)
    source.rows = []  # frees the memory of a large table
    if records:
        validate_captions(records, location, source.read_from.get("captions", "it"))
    unmerged, decode_errors = _decode_records(location, records, PreprocessingConfig(image_size))
    errors += decode_errors
    if errors:
        message = _format_errors(f"{len(errors)} bad entries:", errors, location)
        require(
            options.skip_bad and len(unmerged),
            f"{location} has {message}\nFix them, or skip them with --data.skip_bad true.",
        )
        log.warning(f"Skipping {message}")
    require(len(unmerged), f"{location} contains no captioned images.")

    samples = _merge_identical_images(unmerged) if source.has_embedded_images else unmerged
    samples = _drop_leaked_files(samples, source, options, location)
    uses_protocol = source.uses_flickr8k_protocol or is_flickr8k(samples.records)
    samples.uses_flickr8k_protocol = unmerged.uses_flickr8k_protocol = uses_protocol
    return CaptionDataset(location, source, samples, unmerged, [*errors, *source.skipped])


def _decode_records(location: str, records: list[Record], config: PreprocessingConfig) -> tuple[Split, list[str]]:
    """Return the records whose images can be read and decoded, and an error message for each of the others."""
    hashes_and_sizes, read_errors = hash_images(location, [record.image for record in records])
    for record, (content_hash, byte_count) in zip(records, hashes_and_sizes, strict=True):
        record.content_hash, record.byte_count = content_hash, byte_count
    readable = [record for record in records if record.content_hash]
    pixels, decode_errors = decode_images([r.image for r in readable], [r.content_hash for r in readable], config)
    errors = [
        f"{record.location}: {record.image.name}: {read_errors.get(index) or decode_errors[record.content_hash]}"
        for index, record in enumerate(records)
        if index in read_errors or record.content_hash in decode_errors
    ]
    valid_indices = [index for index, record in enumerate(readable) if record.content_hash not in decode_errors]
    return Split("all", readable, pixels, config).select(valid_indices), errors


def _merge_identical_images(samples: Split) -> Split:
    """Merge rows that embed the same image, once per caption, into one record."""
    first_indices: dict[tuple[str, str | None], int] = {}
    records: dict[int, Record] = {}
    for index, record in enumerate(samples.records):
        first_index = first_indices.setdefault((record.content_hash, record.split), index)
        merged = records.setdefault(first_index, replace(record, captions=[], labels=[]))
        merged.captions += record.captions
        merged.labels += record.labels
    return replace(samples.select(list(records)), records=list(records.values()))


def _drop_leaked_files(samples: Split, source: Source, options: ReadOptions, location: str) -> Split:
    """Drop training files that are also in an evaluation split. Raise instead if the user can move them."""
    if not (leaks := find_leaks(samples.records, samples.hashes)):
        return samples
    title = "These images are in both the training split and a held-out one:"
    require(
        source.has_embedded_images or options.skip_bad,
        f"{_format_errors(title, list(map(_format_leak, leaks)), location)}\n"
        "Move them, or drop them from training with --data.skip_bad true.",
    )
    leaked_hashes = {group[0].content_hash for group in leaks}
    dropped = {
        index: record
        for index, record in enumerate(samples.records)
        if record.content_hash in leaked_hashes and (record.split or "train") == "train"
    }
    source.skipped += [f"{record.image.name}: it is also in a held-out split" for record in dropped.values()]
    source.notes.append(f"{len(dropped)} images were also in a held-out split, and were dropped from training.")
    return samples.select([index for index in range(len(samples)) if index not in dropped])


def _format_leak(records: list[Record]) -> str:
    train_first = sorted(records, key=lambda record: record.split not in ("train", None))
    return " = ".join(f"{record.image.name} ({record.split or 'train'})" for record in train_first)


def _format_errors(title: str, errors: list[str], location: str) -> str:
    """Indent the first `MAX_ERRORS_SHOWN` errors under `title`. If there are more, write them all to a file."""
    lines = errors[:MAX_ERRORS_SHOWN]
    if len(errors) > len(lines):
        path = cache.get_error_log_path(location)
        write_text(path, "\n".join(errors) + "\n")
        lines.append(f"... all {len(errors)} are listed in {path}")
    return "\n  ".join([title, *lines])
