"""Generating the validation and test splits that a source does not predefine."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

from clipmini.data.records import Record, has_distinct_captions
from clipmini.errors import require
from clipmini.io.cache import hash_values

EVAL_FRACTION = 0.1
MIN_EVAL_IMAGES, MAX_EVAL_IMAGES, MIN_TRAIN_IMAGES = 2, 1000, 2


def hash_to_unit_interval(content_hash: str) -> float:
    """Map `content_hash` deterministically to [0, 1) for split assignment."""
    return int(hash_values("split", content_hash)[:12], 16) / 16**12


def assign_splits(
    records: Sequence[Record], group_ids: Sequence[int], known_splits: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    """Return the split of each record, and the names of the splits that were generated.

    Each group of near-duplicates has one hash value. The lowest tenth of [0, 1) is validation and the highest is test,
    so adding images does not move existing ones. A content hash in `known_splits` keeps its split. Labeled data is
    stratified instead: each class gives its own lowest and highest tenth.
    """
    predefined = [record.split or "train" for record in records]
    if "val" in predefined:
        return predefined, []
    generated = ["val"] if "test" in predefined else ["val", "test"]
    # A group with a predefined test image stays out of validation, or model selection would see the test split.
    groups = {
        group_id: group
        for group_id, group in _group_records(records, group_ids).items()
        if all(record.split != "test" for record in group)
    }
    min_group_count = MIN_EVAL_IMAGES * len(generated) + MIN_TRAIN_IMAGES
    require(
        len(groups) >= min_group_count,
        f"{len(groups)} distinct images are too few to train on and hold out; at least {min_group_count} are needed.",
    )
    known_splits = {key: name for key, name in known_splits.items() if name in ("train", *generated)}
    group_splits = _assign_groups(groups, generated, known_splits)
    split_names = [
        known_splits.get(record.content_hash) or group_splits.get(group_id, "train") if name == "train" else name
        for record, group_id, name in zip(records, group_ids, predefined, strict=True)
    ]
    return split_names, generated


def _assign_groups(
    groups: dict[int, list[Record]], generated: list[str], known_splits: Mapping[str, str]
) -> dict[int, str]:
    """Map group ids to split names. A group that is absent from the result is for training."""
    splits, hash_values_by_group = {}, {}
    for group_id, records in groups.items():
        # The largest file is most likely the original, so adding a copy does not move the group.
        original = max(records, key=lambda record: (record.byte_count, record.content_hash))
        hash_values_by_group[group_id] = hash_to_unit_interval(original.content_hash)
        if known_names := {name for record in records if (name := known_splits.get(record.content_hash))}:
            splits[group_id] = "train" if "train" in known_names else min(known_names)

    if any(records[0].labels for records in groups.values()):
        stratified = splits | _stratify_groups(groups, generated, splits, hash_values_by_group)
        if all(
            has_distinct_captions(groups[key][0] for key in stratified if stratified[key] == name) for name in generated
        ):
            return stratified  # otherwise the classes are too small, and the unstratified rule applies

    has_negatives = has_distinct_captions(records[0] for records in groups.values())
    for name in generated:
        distances = {
            group_id: value if name == "val" else 1 - value
            for group_id, value in hash_values_by_group.items()
            if group_id not in splits
        }
        selected = [groups[group_id][0] for group_id, split in splits.items() if split == name]
        available_count = len(groups) - sum(split != "train" for split in splits.values()) - MIN_TRAIN_IMAGES
        available_count -= MIN_EVAL_IMAGES if name != generated[-1] else 0
        for group_id in sorted(distances, key=distances.__getitem__)[: max(0, available_count)]:
            # A small dataset takes groups beyond `EVAL_FRACTION`, and a large one stops before it.
            is_full = len(selected) >= (MAX_EVAL_IMAGES if distances[group_id] < EVAL_FRACTION else MIN_EVAL_IMAGES)
            if is_full and (has_distinct_captions(selected) or not has_negatives):
                break
            if not is_full or has_distinct_captions([selected[0], groups[group_id][0]]):  # a split needs negatives
                splits[group_id] = name
                selected.append(groups[group_id][0])
    return splits


def _stratify_groups(
    groups: dict[int, list[Record]], generated: list[str], known_splits: dict[int, str], hash_values: dict[int, float]
) -> dict[int, str]:
    """Assign a tenth of each class, and at least one group, to each `generated` split, but keep one for training.

    A group with several labels counts for its rarest class. The test split is filled first.
    """
    labels_by_group = {
        group_id: {label.casefold() for label in records[0].captions} for group_id, records in groups.items()
    }
    label_counts = Counter(label for labels in labels_by_group.values() for label in labels)
    strata = defaultdict(list)
    for group_id in sorted(groups, key=hash_values.__getitem__):
        strata[min(labels_by_group[group_id], key=lambda label: (label_counts[label], label))].append(group_id)

    fraction, splits = min(EVAL_FRACTION, MAX_EVAL_IMAGES / len(groups)), {}
    for group_ids in strata.values():
        counts = Counter(known_splits.get(group_id) for group_id in group_ids)
        unassigned = [group_id for group_id in group_ids if group_id not in known_splits]
        for name in reversed(generated):
            for _ in range(max(1, round(fraction * len(group_ids))) - counts[name]):
                if len(unassigned) > (0 if counts["train"] else 1):
                    splits[unassigned.pop(0 if name == "val" else -1)] = name
    return splits


def find_leaks(records: Sequence[Record], group_ids: Sequence[Hashable]) -> list[list[Record]]:
    """Return the groups that the source puts both in the training split and in an evaluation split."""
    groups = _group_records(records, group_ids).values()
    return [group for group in groups if len({(record.split or "train") == "train" for record in group}) > 1]


def _group_records[Id: Hashable](records: Sequence[Record], group_ids: Sequence[Id]) -> dict[Id, list[Record]]:
    groups = defaultdict(list)
    for record, group_id in zip(records, group_ids, strict=True):
        groups[group_id].append(record)
    return groups
