"""Which images a model has trained on or held out. Checkpoints store this, and splitting respects it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from clipmini.data.records import Record
from clipmini.data.sketches import find_copies


@dataclass(frozen=True)
class SplitProvenance:
    """The content hashes of a model's images.

    Attributes:
        train_hashes: The images that it has trained on, in any run.
        eval_hashes: The `val` and `test` images of its last run. None if they were not recorded.
        sketches: The sketches of the training images. None if they were not recorded.
    """

    train_hashes: frozenset[str] = frozenset()
    eval_hashes: Mapping[str, frozenset[str]] | None = field(default_factory=dict)
    sketches: Tensor | None = None

    def get_split_names(self, records: Sequence[Record] = ()) -> dict[str, str]:
        """Map each recorded content hash to its split. A subclass may infer unrecorded splits from `records`."""
        split_names = {key: name for name, hashes in (self.eval_hashes or {}).items() for key in hashes}
        return split_names | dict.fromkeys(self.train_hashes, "train")

    def find_trained_images(self, hashes: Sequence[str], get_sketches: Callable[[list[int]], Tensor]) -> list[bool]:
        """Return whether the model has trained on each image, or on a copy of its pixels.

        Args:
            hashes: The content hash of each image.
            get_sketches: Returns the sketches of the given indices. It is called only for unrecorded hashes.
        """
        is_trained = [content_hash in self.train_hashes for content_hash in hashes]
        recorded_hashes = self.train_hashes.union(*(self.eval_hashes or {}).values())
        new_indices = [index for index, content_hash in enumerate(hashes) if content_hash not in recorded_hashes]
        if new_indices and self.sketches is not None:
            sketches = get_sketches(new_indices)
            for mirrored in (False, True):
                for position in (find_copies(sketches, self.sketches, mirrored) >= 0).nonzero().flatten().tolist():
                    is_trained[new_indices[position]] = True
        return is_trained
