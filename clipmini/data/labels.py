"""Class labels from directory names and from templated captions."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from clipmini.data.records import Record
from clipmini.io.text import extract_label, fill_template, normalize_text

type PathParts = tuple[str, ...]

DATE = re.compile(r"(19|20)\d\d([-_. ][01]\d([-_. ][0-3]\d)?)?")
# Google Takeout's "Photos from 2020", in the languages that it is exported in.
YEAR_DIRECTORY = re.compile(r"(photo|foto|фото|zdjęcia)\S* (\w{1,5} )?(19|20)\d\d|(19|20)\d\d ?[年년].{1,3}", re.I)


def assign_labels(directories: Iterable[PathParts], depth: int | None = None) -> dict[PathParts, str]:
    """Map each relative directory to its class label, which is empty if the directory names no class.

    Args:
        directories: The parts of each image's directory, without split directories.
        depth: The number of trailing parts in a label. By default, date directories are ignored, and a label has as
            many parts as distinguish it: `library/indoor` beside `market/indoor` gives `library indoor`.
    """
    distinct = set(directories)
    if depth:
        return {parts: " ".join(parts[-depth:]) for parts in distinct}
    names = {name for parts in distinct for name in parts}
    date_names = set(filter(YEAR_DIRECTORY.fullmatch, names))
    other_names = {name for name in names - date_names if not DATE.fullmatch(name)}
    if other_names and not any(map(str.isdecimal, other_names)):  # otherwise the numbers are the classes
        date_names = names - other_names
    class_paths = {parts: tuple(name for name in parts if name not in date_names) for parts in distinct}
    suffix_counts = Counter(path[start:] for path in set(class_paths.values()) for start in range(len(path)))

    def get_unique_suffix(path: PathParts) -> PathParts:
        return next((path[start:] for start in reversed(range(len(path))) if suffix_counts[path[start:]] == 1), path)

    return {parts: " ".join(get_unique_suffix(path)) for parts, path in class_paths.items()}


@dataclass(frozen=True)
class ClassSet:
    """The classes that a model chooses among, and the template that makes each one's caption."""

    names: list[str]
    template: str

    @property
    def captions(self) -> list[str]:
        return [normalize_text(fill_template(self.template, name)) for name in self.names]

    def build_targets(self, records: Sequence[Record]) -> Tensor:
        """Return an (images, classes) boolean mask of the labels of `records`."""
        indices = {caption.casefold(): index for index, caption in enumerate(self.captions)}
        targets = np.zeros((len(records), len(self.names)), dtype=bool)
        for row, record in zip(targets, records, strict=True):
            row[[indices[caption.casefold()] for caption in record.captions]] = True
        return torch.from_numpy(targets)


def extract_classes(records: Iterable[Record], template: str | None) -> list[str]:
    """Return the sorted labels that filled `template` in the captions of `records`."""
    if not template:
        return []
    captions = {caption for record in records for caption in record.captions}
    labels = sorted(filter(None, (extract_label(template, caption) for caption in captions)))
    return sorted({label.casefold(): label for label in labels}.values())  # 'Cat' and 'cat' are one class
