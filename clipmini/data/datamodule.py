"""The LightningDataModule."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader

from clipmini.data.augmentation import Augmentation
from clipmini.data.batches import EvalBatches, ModelInputs, Step, TrainBatches
from clipmini.data.dataset import CaptionDataset, Splits
from clipmini.data.labels import extract_classes
from clipmini.data.loaders import build_eval_loader, build_overfit_loader, build_train_loader
from clipmini.data.loading import load_dataset
from clipmini.data.provenance import SplitProvenance
from clipmini.data.readers.options import ReadOptions
from clipmini.data.readers.source import SYNTHETIC_SOURCES, resolve_source
from clipmini.data.sample_order import SampleOrder
from clipmini.data.split import Split
from clipmini.errors import ClipminiError, require, require_range


class ClipData(LightningDataModule):
    """A dataset of captioned images.

    Args:
        source: `shapes`, `shapes_scenes`, a directory, a table, or the id of a Hugging Face dataset.
        image_size: Side, in pixels, of the square that images are resized to.
        batch_size: Images in the global contrastive batch, over all devices.
        captions_per_image: Captions sampled for each image in a step.
        flatten_captions: Treat every image-caption pair as a sample of its own.
        augment: Augmentation of training images.
        image_column: Name of the table's image column, if it is not detected.
        caption_column: Name of the table's caption column, if it is not detected.
        image_folder: Directory that the table's image paths are relative to, if not the table's own.
        caption_template: Turns a class label into a caption. Labeled data defaults to 'a photo of {}'.
        skip_bad: Log and skip invalid samples instead of failing.
        split_folders: Whether directories named train, val and test are splits. By default, if they have no siblings.
        hub_config: Configuration of a Hub dataset.
        hub_revision: Branch, tag or commit of a Hub dataset.
        max_captions: Maximum number of training captions per image. Evaluation uses all captions.
        num_workers: DataLoader worker processes. With 0, the accelerator or a thread augments the images.
        label_depth: Number of trailing directory names in a class label. By default, as many as tell classes apart.
        stratify: For labeled data, give each batch the classes in proportion, and use all labels as positives.
        text_batch_size: Distinct captions in a step: the batch's own, and other training captions as negatives.
    """

    def __init__(
        self,
        source: str = "shapes",
        image_size: int = 32,
        batch_size: int = 64,
        captions_per_image: int = 1,
        flatten_captions: bool = False,
        augment: Augmentation = Augmentation(),
        image_column: str | None = None,
        caption_column: str | None = None,
        image_folder: str | None = None,
        caption_template: str | None = None,
        skip_bad: bool = False,
        split_folders: bool | None = None,
        hub_config: str | None = None,
        hub_revision: str | None = None,
        max_captions: int | None = None,
        num_workers: int = 0,
        label_depth: int | None = None,
        stratify: bool = True,
        text_batch_size: int | None = None,
    ) -> None:
        super().__init__()
        require_range("data.batch_size", batch_size, 2)
        require_range("data.image_size", image_size, 8, 2048)
        require_range("data.captions_per_image", captions_per_image, 1)
        require_range("data.text_batch_size", text_batch_size, 2)
        require_range("data.max_captions", max_captions, 1)
        require_range("data.num_workers", num_workers, 0, 256)
        require_range("data.label_depth", label_depth, 1)
        require(
            captions_per_image == 1 or not flatten_captions,
            f"--data.captions_per_image is {captions_per_image}, but must be 1 with --data.flatten_captions.",
        )
        self.augment = Augmentation(**augment) if isinstance(augment, dict) else augment  # a checkpoint has a dict
        require(
            source not in SYNTHETIC_SOURCES
            or not (True in (self.augment.flip, self.augment.rotate) or self.augment.crop_fraction < 1),
            f"Flips, rotations and crops would make the {source} captions false. "
            "Add --data.augment.flip false --data.augment.min_crop 1, or use the shapes recipe.",
        )
        self.save_hyperparameters(logger=False)
        self.hparams.update(
            source=resolve_source(str(source)),
            image_folder=image_folder and resolve_source(str(image_folder)),
            augment=asdict(self.augment),
        )
        self.seed = torch.initial_seed()
        self.symmetries: list[str] = []  # the augmentations set to `auto` that validation has enabled
        self.test_split_name = "test"  # the split that `test` and `predict` read
        self.configure_splits(SplitProvenance())

    # `ClipModule` passes in what depends on the model.

    def configure_splits(self, provenance: SplitProvenance, orders: Mapping[str, SampleOrder] | None = None) -> None:
        """Split the data for a model with `provenance`. A resumed run also passes its stored sample `orders`."""
        self.provenance, self.orders = provenance, orders
        for name in ("splits", "_split_state"):
            vars(self).pop(name, None)
        self.configure_preprocessing(None)

    def configure_preprocessing(
        self,
        preprocess_split: Callable[[Split], ModelInputs] | None,
        trim_texts: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> None:
        """Set the function that turns a split into model inputs. With None, batches hold pixels and strings.

        `trim_texts` shortens a batch of preprocessed texts before it is copied to an accelerator.
        """
        self.preprocess_split, self.trim_texts = preprocess_split, trim_texts
        self._inputs: dict[str, ModelInputs] = {}

    # Each stage is computed on first use: dataset, splits, model inputs.

    @cached_property
    def dataset(self) -> CaptionDataset:
        return load_dataset(self.hparams["source"], ReadOptions.from_settings(self.hparams), self.hparams["image_size"])

    @property
    def caption_template(self) -> str | None:
        """The template that was applied. It is None unless the data is labeled."""
        return self.dataset.source.caption_template

    @property
    def is_stratified(self) -> bool:
        return self.hparams["stratify"] and bool(self.caption_template)

    @cached_property
    def splits(self) -> Splits:
        splits = self.dataset.make_splits(self.provenance)
        if (max_captions := self.hparams["max_captions"]) and not self.is_stratified:  # each label is a positive
            splits = replace(splits, train=splits.train.limit_captions(max_captions))
        if orders := self.orders:
            train, val = (self._restore_order(split, orders[split.name]) for split in (splits.train, splits.val))
            splits = replace(splits, train=train, val=val)
        return splits

    def _restore_order(self, split: Split, order: SampleOrder) -> Split:
        if (restored := order.restore(split) or order.restore(self.dataset.unmerge_split(split))) is None:
            raise ClipminiError(
                f"The {split.name} data in {self.hparams['source']} has changed since this run began. Point "
                "--data.source at the original, or start a new run from these weights with --init_from."
            )
        return restored

    def get_split(self, name: str) -> tuple[Split, list[str]]:
        """Return `train`, `val`, `test`, `all`, or all `unseen` images, and the caveats for its metrics."""
        if name in ("all", "unseen"):
            return self.dataset.select_split(name, self.provenance)
        return self.splits[name], self.splits.notes

    def get_inputs(self, name: str) -> ModelInputs:
        """Return the model inputs of the split `name`."""
        split, _ = self.get_split(name)
        if not self.preprocess_split:
            return ModelInputs(split.pixels, np.array(split.captions, dtype=object))
        if name not in self._inputs:
            self._inputs[name] = self.preprocess_split(split)
        return self._inputs[name]

    def get_state(self) -> dict[str, Any]:
        """Return what a checkpoint stores. Lightning's `state_dict` hook would key it by this class's name."""
        return {"seed": self.seed, "symmetries": self.symmetries, **self._split_state}

    @cached_property
    def _split_state(self) -> dict[str, Any]:
        return {
            "order": {name: asdict(SampleOrder.from_split(self.splits[name])) for name in ("train", "val")},
            "classes": extract_classes(self.splits.train.records, self.caption_template),
            "caption_template": self.caption_template,
        }

    # Batches

    @property
    def world_size(self) -> int:
        return self.trainer.world_size if self.trainer else 1

    @property
    def rank(self) -> int:
        return self.trainer.global_rank if self.trainer else 0

    @property
    def batch_size(self) -> int:
        return self.hparams["batch_size"]

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        self.hparams["batch_size"] = size

    @property
    def samples_per_epoch(self) -> int:
        return len(self.splits.train.captions if self.hparams["flatten_captions"] else self.splits.train)

    @property
    def effective_batch_size(self) -> int:
        """`batch_size`, or the size of the training split if that is smaller."""
        return min(self.batch_size, self.samples_per_epoch // self.world_size * self.world_size)

    @property
    def steps_per_epoch(self) -> int:
        return self.samples_per_epoch // self.effective_batch_size

    def get_next_step(self) -> Step:
        if not self.trainer:
            return Step(0, self.steps_per_epoch)
        return Step(self.trainer.global_step, max(1, int(self.trainer.estimated_stepping_batches)))

    def build_train_batches(self) -> TrainBatches:
        return TrainBatches(
            self.get_inputs("train"),
            self.splits.train.pairs,
            batch_size=self.effective_batch_size,
            captions_per_image=self.hparams["captions_per_image"],
            flatten_captions=self.hparams["flatten_captions"],
            augment=self.augment.resolve_automatic(bool(self.caption_template), self.symmetries),
            seed=self.seed,
            rank=self.rank,
            world_size=self.world_size,
            stratify=self.is_stratified,
            text_batch_size=self.hparams["text_batch_size"],
        )

    def setup(self, stage: str) -> None:
        if self.trainer:
            self.seed = self.trainer.strategy.broadcast(self.seed)

    def train_dataloader(self) -> DataLoader[Any]:
        device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        batches = self.build_train_batches()
        if limit := getattr(self.trainer, "overfit_batches", 0):
            return build_overfit_loader(replace(batches, augment=Augmentation()), self.get_next_step, limit)
        return build_train_loader(batches, self.get_next_step, self.hparams["num_workers"], device, self.trim_texts)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._build_eval_loader("val")

    def test_dataloader(self) -> DataLoader[Any]:
        return self._build_eval_loader(self.test_split_name)

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._build_eval_loader(self.test_split_name)

    def _build_eval_loader(self, name: str) -> DataLoader[Any]:
        batches = EvalBatches(self.get_inputs(name), self.get_split(name)[0].eval_pairs)
        return build_eval_loader(batches, self.rank, self.world_size)
