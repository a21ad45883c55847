"""In-memory migration of older checkpoints. All knowledge of an older format lives in this package."""

from typing import Any

from clipmini.checkpoint.migrations import format_1, format_2

FORMAT_VERSION = 3
CHECKPOINT_FORMAT_BY_EXPORT_VERSION = {1: 2, 2: 3}


def migrate_contents(contents: dict[str, Any]) -> None:
    """Upgrade `contents` in place to `FORMAT_VERSION`."""
    for version, upgrade in {1: format_1.upgrade_contents, 2: format_2.upgrade_contents}.items():
        if contents["clipmini"]["format_version"] == version:
            upgrade(contents)
            contents["clipmini"]["format_version"] = version + 1
