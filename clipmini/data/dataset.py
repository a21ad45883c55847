"""A loaded source, and its division into splits without train/test leakage."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import torch

from clipmini.data.deduplication import find_duplicate_groups
from clipmini.data.image_comparison import THUMBNAIL_SIZE
from clipmini.data.labels import ClassSet, extract_classes
from clipmini.data.provenance import SplitProvenance
from clipmini.data.records import Record, Source
from clipmini.data.sketches import find_copies
from clipmini.data.split import Split
from clipmini.data.splitting import assign_splits, find_leaks
from clipmini.errors import require
from clipmini.io.preprocessing import PreprocessingConfig


@dataclass
class Splits:
    """The three splits, and caveats to print with their metrics. With only one evaluation split, `test` is `val`."""

    train: Split
    val: Split
    test: Split
    notes: list[str]
    is_synthetic: bool = False

    def __getitem__(self, name: str) -> Split:
        return {"train": self.train, "val": self.val, "test": self.test}[name]

    def list_distinct(self) -> list[Split]:
        return list({split.name: split for split in (self.train, self.val, self.test)}.values())

    def extend_provenance(self, provenance: SplitProvenance) -> SplitProvenance:
        """Return the provenance of a model that goes on to train on these splits."""
        eval_hashes = {split.name: frozenset(split.hashes) for split in self.list_distinct()[1:]}
        sketches = provenance.sketches
        has_new_images = sketches is None or not provenance.train_hashes.issuperset(self.train.hashes)
        if has_new_images and not self.is_synthetic:  # the mirror image of a synthetic scene is another scene
            sketches = torch.cat([self.train.get_sketches(), *([] if sketches is None else [sketches])]).unique(dim=0)
        return SplitProvenance(provenance.train_hashes.union(self.train.hashes), eval_hashes, sketches)


@dataclass
class CaptionDataset:
    """The valid samples of a source.

    Attributes:
        location: The value of --data.source.
        source: The reader's metadata.
        samples: All valid samples.
        unmerged_samples: The same before rows with an identical embedded image were merged.
        skipped: A `name: reason` message for each excluded entry.
    """

    location: str
    source: Source
    samples: Split
    unmerged_samples: Split
    skipped: list[str]

    @cached_property
    def group_ids(self) -> list[int]:
        """For each image, an id that it shares with its near-duplicates."""
        if self.source.is_synthetic:
            return list(range(len(self.samples)))
        pixels = self.samples.get_pixels(PreprocessingConfig(max(THUMBNAIL_SIZE, self.samples.preprocessing.size)))
        return find_duplicate_groups(self.location, self.samples.hashes, pixels)

    @property
    def has_predefined_splits(self) -> bool:
        return any(record.split in ("val", "test") for record in self.samples.records)

    def get_classes(self, trained_classes: Sequence[str] = ()) -> ClassSet | None:
        """Return the classes of labeled data, or a model's `trained_classes` if they include all of those."""
        if not (template := self.source.caption_template):
            return None
        names = extract_classes(self.samples.records, template)
        is_subset = set(map(str.casefold, names)) <= set(map(str.casefold, trained_classes))
        return ClassSet(list(trained_classes) if is_subset else names, template)

    def find_cross_split_duplicates(self) -> list[list[Record]]:
        """Return the groups of near-duplicates that the predefined splits put in both training and evaluation."""
        return find_leaks(self.samples.records, self.group_ids)

    def matches_provenance(self, provenance: SplitProvenance) -> bool:
        """Return whether this is the dataset of the model's last run, at any location."""
        known_splits, hashes = provenance.get_split_names(self.samples.records), set(self.samples.hashes)
        eval_hashes = {content_hash for content_hash, name in known_splits.items() if name != "train"}
        return bool(eval_hashes) and eval_hashes <= hashes <= known_splits.keys() and hashes != eval_hashes

    def make_splits(self, provenance: SplitProvenance = SplitProvenance()) -> Splits:
        """Split the samples so that no evaluation image is one that the model has trained on, or will train on."""
        samples, notes = self.samples, list(self.source.notes)
        trained_hashes = compress(samples.hashes, provenance.find_trained_images(samples.hashes, samples.get_sketches))
        known_splits = provenance.get_split_names(samples.records) | dict.fromkeys(trained_hashes, "train")
        if self._contradicts_split_directories(known_splits):
            split_names = [known_splits[content_hash] for content_hash in samples.hashes]
            notes.append("This run did not use the split directories, so it keeps the splits that it started with.")
        else:
            split_names, generated = assign_splits(samples.records, self.group_ids, known_splits)
            if generated:
                notes.append(
                    f"The source has no {' or '.join(generated)} split, so a seeded split by image generated one; "
                    "its scores are not comparable with published ones."
                )
            if duplicates := self.find_cross_split_duplicates():
                notes.append(
                    f"{len(duplicates)} images have near-duplicates on both sides of the predefined splits, which "
                    "biases the scores upward. `clipmini inspect` lists them."
                )
        has_test_split = "test" in split_names
        if leaked_indices := self._find_leaked_indices(split_names, known_splits):
            split_names = ["excluded" if index in leaked_indices else name for index, name in enumerate(split_names)]
            notes.append(
                f"Excluded {len(leaked_indices):,} held-out images that are training images or copies of them."
            )
        train, val = self._build_split("train", split_names), self._build_split("val", split_names)
        test = self._build_split("test", split_names) if has_test_split else val
        if test is val:
            notes.append("There is one held-out split: validate and test both score it.")
        return Splits(train, val, test, notes, self.source.is_synthetic)

    def select_split(self, name: str, provenance: SplitProvenance) -> tuple[Split, list[str]]:
        """Return `train`, `val`, `test`, `all`, or all `unseen` images, and the caveats for its metrics."""
        if name not in ("all", "unseen"):
            splits = self.make_splits(provenance)
            return splits[name], splits.notes
        samples, notes = self.samples, self.source.notes
        is_trained = provenance.find_trained_images(samples.hashes, samples.get_sketches)
        if not (trained_count := sum(is_trained)):
            return samples, notes
        if name == "all":
            return samples, [
                *notes,
                f"The model trained on {trained_count:,} of these images, which biases its scores.",
            ]
        trained_groups = set(compress(self.group_ids, is_trained))
        indices = [index for index, group_id in enumerate(self.group_ids) if group_id not in trained_groups]
        require(
            len(indices) > 1,
            f"The model has trained on {trained_count:,} of the {len(samples):,} images in {self.location}, which "
            "leaves too few to evaluate. To use them anyway, add --split all.",
        )
        duplicate_count = len(samples) - len(indices) - trained_count
        duplicates = f", and {duplicate_count:,} near-duplicates of those" if duplicate_count else ""
        note = f"Excluded {trained_count:,} images that the model trained on{duplicates}; --split all includes them."
        return samples.select(indices), [*notes, note]

    def unmerge_split(self, split: Split) -> Split:
        """Return `split` with one record per source row, which is how some stored runs sample it."""
        hashes = set(split.hashes)
        indices = [index for index, key in enumerate(self.unmerged_samples.hashes) if key in hashes]
        return self.unmerged_samples.select(indices, split.name)

    def _find_leaked_indices(self, split_names: list[str], known_splits: dict[str, str]) -> set[int]:
        """Return the evaluation images that the model has trained on, or that copy an image of the training split."""
        records = self.samples.records
        eval_indices = [index for index, name in enumerate(split_names) if name != "train"]
        leaked = {index for index in eval_indices if known_splits.get(records[index].content_hash) == "train"}
        new_indices = [i for i in eval_indices if records[i].split and records[i].content_hash not in known_splits]
        if not new_indices or self.source.is_synthetic or self.samples.uses_flickr8k_protocol:  # fixed benchmarks
            return leaked
        train_indices = [index for index, name in enumerate(split_names) if name == "train"]
        sketches = self.samples.get_sketches()
        for mirrored in (False, True):
            matches = find_copies(sketches[new_indices], sketches[train_indices], mirrored).tolist()
            for index, match in zip(new_indices, matches, strict=True):
                # A mirror image with other captions, such as 'left' for 'right', is a different sample.
                captions = set(records[index].captions)
                if match >= 0 and (not mirrored or captions.intersection(records[train_indices[match]].captions)):
                    leaked.add(index)
        return leaked

    def _contradicts_split_directories(self, known_splits: dict[str, str]) -> bool:
        """Return whether the model's run had this very data, and trained on images of an evaluation directory."""
        if not (self.source.has_split_directories and known_splits.keys() >= set(self.samples.hashes)):
            return False
        pairs = {(record.split, known_splits[record.content_hash]) for record in self.samples.records}
        has_val_split = any(known == "val" for _, known in pairs)
        return has_val_split and any(predefined != "train" and known == "train" for predefined, known in pairs)

    def _build_split(self, name: str, split_names: list[str]) -> Split:
        split = self.samples.select([index for index, other in enumerate(split_names) if other == name], name)
        require(
            len(set(split.hashes)) > 1,
            f"The {name} split of {self.location} needs two distinct images that the model has not trained on. "
            "To evaluate training images anyway, add --split all.",
        )
        return split
