"""`clipmini duplicates`."""

import logging
from pathlib import Path

from clipmini.cli.terminal import print_json, print_lines
from clipmini.data.edited_copies import find_copy_groups

log = logging.getLogger(__name__)


def run_command(images: Path, as_json: bool = False) -> None:
    groups = [list(map(str, group)) for group in find_copy_groups(images)]
    if as_json:
        print_json({"groups": groups})
    elif groups:
        print_lines("\n\n".join("\n".join(path.replace("\n", "\\n") for path in group) for group in groups))
    log.info(f"Found {len(groups):,} groups of copies, with {sum(map(len, groups)):,} images. Nothing was deleted.")
