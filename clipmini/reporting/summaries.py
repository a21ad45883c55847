"""Summaries of a dataset, for `clipmini inspect` and for the start of a run."""

import textwrap
from collections import defaultdict
from itertools import compress
from typing import Any

from clipmini.data.dataset import CaptionDataset, Splits
from clipmini.data.records import Record
from clipmini.data.split import Split
from clipmini.io.discovery import summarize_skipped
from clipmini.model.clip import CLIP

MAX_SAMPLED_CAPTIONS = 50_000


def describe_source(dataset: CaptionDataset) -> str:
    """Return how the source was read, and a count of the skipped entries by reason."""
    origins = "".join(f"; {part} from {origin}" for part, origin in dataset.source.read_from.items())
    description = f"Read {dataset.location} as {dataset.source.layout}{origins}."
    if dataset.skipped:
        reasons = textwrap.shorten(summarize_skipped(dataset.skipped), 1000)
        description += f"\n{len(dataset.skipped):,} skipped, which `clipmini inspect` lists: {reasons}"
    return description


def describe_classes(dataset: CaptionDataset, splits: Splits) -> list[str]:
    """Return a line on the classes of labeled data, and one for each split that lacks some of them."""
    if not (classes := dataset.get_classes()):
        return []
    counts = classes.build_targets(dataset.samples.records).sum(0)
    sizes = f"{counts.min():,} to {counts.max():,}" if counts.min() < counts.max() else f"{counts.max():,}"
    lines = [f"{len(counts):,} classes of {sizes} images, captioned as '{classes.template}'."]
    for split in splits.list_distinct():
        if absent := list(compress(classes.names, ~classes.build_targets(split.records).any(0))):
            names = textwrap.shorten(", ".join(absent), 80)
            lines.append(f"The {split.name} split has no image of {len(absent)} classes: {names}")
    return lines


def describe_split(split: Split, clip: CLIP) -> str:
    """Return the split's size, and its out-of-vocabulary and truncation rates under `clip`'s tokenizer."""
    stride = len(split.captions) // MAX_SAMPLED_CAPTIONS + 1
    oov_rate, truncation_rate, empty_count = clip.text_tower.compute_tokenization_stats(split.captions[::stride])
    return (
        f"{split.name:<5} {len(split):>7,} images {len(split.captions):>8,} captions"
        f"  {_format_rate(oov_rate)} of words unknown, {_format_rate(truncation_rate)} of captions truncated"
        + (f"; {stride * empty_count:,} captions have no known word, and share one embedding" if empty_count else "")
    )


def _format_rate(rate: float) -> str:
    return "under 0.1%" if 0 < rate < 0.001 else f"{rate:.1%}"


def summarize_dataset(dataset: CaptionDataset, splits: Splits) -> dict[str, Any]:
    """Return the output of `clipmini inspect --json`."""
    groups = defaultdict(list)
    for record, group_id in zip(dataset.samples.records, dataset.group_ids, strict=True):
        groups[group_id].append(get_image_name(record))
    return {
        "source": dataset.location,
        "layout": dataset.source.layout,
        "read_from": dataset.source.read_from,
        "images": len(dataset.samples),
        "captions": len(dataset.samples.captions),
        "splits": {split.name: len(split) for split in splits.list_distinct()},
        "notes": splits.notes,
        "duplicates": [names for names in groups.values() if len(names) > 1],
        "duplicates_across_splits": [
            list(map(get_image_name, group)) for group in dataset.find_cross_split_duplicates()
        ],
        "left_out": dataset.skipped,
        "records": [
            {"image": get_image_name(record), "captions": record.captions, "split": split.name}
            | ({"label": record.labels[0], "labels": record.labels} if record.labels else {})
            for split in splits.list_distinct()
            for record in split.records
        ],
    }


def get_image_name(record: Record) -> str:
    """Return the image's path or, if it is not a file of its own, its name."""
    return str(record.image.path or record.image.name)
