"""The data settings that control how a source is read. `ClipData` documents them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self


@dataclass(frozen=True)
class ReadOptions:
    image_column: str | None = None
    caption_column: str | None = None
    image_folder: str | None = None
    caption_template: str | None = None
    skip_bad: bool = False
    split_folders: bool | None = None
    hub_config: str | None = None
    hub_revision: str | None = None
    label_depth: int | None = None

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Select the read options from all of `ClipData`'s settings."""
        return cls(**{field.name: settings[field.name] for field in fields(cls) if field.name in settings})
