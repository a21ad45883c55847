"""`clipmini inspect`."""

import textwrap
from functools import partial
from pathlib import Path
from typing import Any

from clipmini.cli.terminal import format_table, print_json, print_lines
from clipmini.data.dataset import Splits
from clipmini.data.provenance import SplitProvenance
from clipmini.errors import require
from clipmini.io.writing import require_replaceable, write_bytes
from clipmini.reporting.summaries import describe_classes, describe_source, summarize_dataset
from clipmini.training.builder import build_data
from clipmini.training.run_config import RunConfig

EXAMPLES_PER_SPLIT, MAX_LINES = 2, 20


def run_command(config: RunConfig) -> None:
    from clipmini.reporting import figures  # matplotlib is slow to import, and `fit` imports this module

    output = config.args.output and Path(config.args.output)
    if output:
        require(output.suffix.lower() == ".png", f"--output is {output}, but must be a .png file.")
        require_replaceable(
            output, partial(figures.is_clipmini_png, label=figures.CONTACT_SHEET), figures.CONTACT_SHEET
        )
    dataset = build_data(config).dataset
    splits = dataset.make_splits(config.checkpoint.provenance if config.checkpoint else SplitProvenance())
    summary = summarize_dataset(dataset, splits)
    if output:
        write_bytes(output, figures.render_png(figures.draw_contact_sheet(splits.list_distinct())))
    if config.args.json:
        print_json(summary)
    else:
        print_lines(
            describe_source(dataset),
            *describe_classes(dataset, splits),
            *_format_summary(summary, splits),
            *([f"Drew {output}"] if output else []),
        )


def _format_summary(summary: dict[str, Any], splits: Splits) -> list[str]:
    counts = [(split.name, f"{len(split):,}", f"{len(split.captions):,}") for split in splits.list_distinct()]
    counts.append(("all", f"{summary['images']:,}", f"{summary['captions']:,}"))
    examples = [
        (split.name, record.image.name, textwrap.shorten(record.captions[0], 70))
        for split in splits.list_distinct()
        for record in split.records[:: max(1, len(split) // EXAMPLES_PER_SPLIT)][:EXAMPLES_PER_SPLIT]
    ]
    duplicates, leaks = (list(map(" = ".join, summary[key])) for key in ("duplicates", "duplicates_across_splits"))
    return [
        *("", format_table(counts, ["split", "images", "captions"], colalign=["left", "right", "right"])),
        *summary["notes"],
        *("", format_table(examples, ["split", "image", "first caption"])),
        *_format_section("Copies and near-duplicates", duplicates),
        *_format_section("On both sides of the predefined splits", leaks),
        *_format_section("Skipped", summary["left_out"]),
    ]


def _format_section(title: str, lines: list[str]) -> list[str]:
    footer = [f"... and {len(lines) - MAX_LINES:,} more, which --json lists"] if len(lines) > MAX_LINES else []
    return ["", f"{title}: {len(lines) or 'none'}", *(f"  {line}" for line in [*lines[:MAX_LINES], *footer])]
