"""The LightningModule: the training step, evaluation, and the checkpoint hooks."""

import warnings
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal, Self

import torch
from lightning.pytorch import Callback, LightningModule
from torch import Tensor

from clipmini import devices
from clipmini.checkpoint.checkpoint import (
    Checkpoint,
    store_data_state,
    store_model_metadata,
    store_optimizer_names,
    verify_checksums,
)
from clipmini.checkpoint.settings import require_known_names
from clipmini.data.batches import EvalBatch, TrainBatch
from clipmini.data.datamodule import ClipData
from clipmini.data.provenance import SplitProvenance
from clipmini.data.readers.source import resolve_source
from clipmini.errors import require, require_range
from clipmini.evaluation.classification import Classification
from clipmini.evaluation.retrieval import Retrieval
from clipmini.factory import CustomComponents, ImageTowerFactory, TextTowerFactory, set_backbone_precision
from clipmini.model.clip import CLIP, TowerRunner
from clipmini.model.config import Architecture, ImageTowerConfig, TextTowerConfig
from clipmini.model.losses import (
    LOSSES,
    build_mixup_targets,
    build_positive_mask,
    compute_cross_entropy,
    compute_infonce_loss,
    compute_top1_accuracy,
)
from clipmini.training import checks, custom_dataloader, custom_optimizer, loop_state, model_setup
from clipmini.training.callbacks.cca import FitCCAProjection
from clipmini.training.callbacks.probe import FitProbe
from clipmini.training.device_check import get_step_settings, verify_device_numerics
from clipmini.training.metrics import RetrievalMetric, classify_embeddings, compute_swap_accuracy, prefix_metrics
from clipmini.training.micro_batching import GlobalBatchRunner
from clipmini.training.optimizer import MuonAdamW, OptimizerConfig, build_parameter_groups
from clipmini.training.self_supervision import compute_self_supervised_loss

LORA_MICRO_BATCH_SIZE = 20  # keeps a ViT-B/16 under 6 GB in float32
CLASS_DISTILLATION_SCALE = 100  # class names teach nothing about other texts, so those should not change at all


class ClipModule(LightningModule):
    """A CLIP and its training procedure.

    Args:
        image: The image tower.
        text: The text tower.
        embed_dim: Size of the shared embedding space.
        temperature: Initial softmax temperature. Defaults to 0.07, or to the base model's.
        learn_temperature: Train the temperature, down to a minimum of 0.01.
        lr: Peak learning rate.
        optimizer: The optimizer's other settings.
        micro_batch_size: Images per forward pass, to limit memory; 20 by default with LoRA. The loss is unchanged.
        compile: Use torch.compile, which needs a C++ or CUDA compiler.
        pretrained: Hub id or directory of a pretrained CLIP or SigLIP, which provides both towers.
        pull: Weight of the distillation loss that keeps generic captions close to the base model's embeddings.
        refit: Fit a post-hoc CCA projection after the last step. It is kept if it improves validation recall.
        lora_rank: Rank of the LoRA adapters on the image tower of `pretrained`. With 0, that tower is frozen.
        lora_depth: Number of last blocks that get adapters. Defaults to all.
        probe_steps: Steps that fit the text head of `pretrained` to cached image embeddings, before the run's first.
        class_temperature: Replaces `temperature` for labeled data.
        self_supervision: Weight of a contrastive loss between each image and a small crop of it.
        image_tower: A custom tower, constructed as `image_tower(image_size, embed_dim)`.
        text_tower: A custom tower, constructed as `text_tower(tokenizer, embed_dim)`.
        loss: `infonce`, `sigmoid`, or a custom loss, called as `loss(logits, targets)`.
        image_size: For a custom DataLoader, the side that images are resized to. Defaults to the first image's.
    """

    # The vocabulary comes from the training captions, so the model is built in `setup` or from a checkpoint.
    clip: CLIP
    architecture: Architecture
    retrieval: Retrieval  # of the last evaluation
    classification: Classification | None  # likewise, for labeled data
    scores: dict[str, float]  # their metrics

    def __init__(
        self,
        image: ImageTowerConfig = ImageTowerConfig(),
        text: TextTowerConfig = TextTowerConfig(),
        embed_dim: int = 64,
        temperature: float | None = None,
        learn_temperature: bool = True,
        lr: float = 1e-3,
        optimizer: OptimizerConfig = OptimizerConfig(),
        micro_batch_size: int | None = None,
        compile: bool = False,
        pretrained: str | None = None,
        pull: float = 0.0,
        refit: bool = False,
        lora_rank: int = 0,
        lora_depth: int | None = None,
        probe_steps: int = 0,
        class_temperature: float | None = None,
        self_supervision: float = 0.0,
        *,
        image_tower: ImageTowerFactory | None = None,
        text_tower: TextTowerFactory | None = None,
        loss: Literal["infonce", "sigmoid"] | Callable[..., Any] | None = "infonce",
        image_size: int | None = None,
    ) -> None:
        super().__init__()
        self.image_config, self.text_config = (
            _parse_config(ImageTowerConfig, image),
            _parse_config(TextTowerConfig, text),
        )
        self.optimizer_config = _parse_config(OptimizerConfig, optimizer)
        self.image_config.validate("model.image")
        self.text_config.validate("model.text")
        require_range("model.embed_dim", embed_dim, 3 if refit else 1)
        require_range("model.lr", lr, 0)
        require_range("model.temperature", temperature, 0.01)
        require_range("model.class_temperature", class_temperature, 0.01)
        require_range("model.micro_batch_size", micro_batch_size, 2)
        require_range("model.lora_rank", lora_rank, 0, 1024)
        require(pretrained or not lora_rank, f"--model.lora_rank is {lora_rank}, which needs --model.pretrained.")
        require(lora_rank or lora_depth is None, f"--model.lora_depth is {lora_depth}, which needs --model.lora_rank.")
        require_range("model.probe_steps", probe_steps, 0)
        require(pretrained or not probe_steps, f"--model.probe_steps is {probe_steps}, which needs --model.pretrained.")
        require_range("model.self_supervision", self_supervision, 0)
        has_tower_settings = (self.image_config, self.text_config) != (ImageTowerConfig(), TextTowerConfig())
        require(
            not (pretrained and (has_tower_settings or image_tower or text_tower)),
            "--model.pretrained provides both towers, so the model.image and model.text settings do not apply. "
            "Use it with --config finetune.",
        )
        require(
            not (self_supervision and (pretrained or self.image_config.pretrained)),
            f"--model.self_supervision is {self_supervision}, but must be 0 with a pretrained image tower.",
        )
        loss_name, custom_loss = (loss, None) if isinstance(loss, str) else ("infonce", loss)
        require(loss_name in LOSSES, f"--model.loss is {loss}, but must be {', '.join(LOSSES)} or a function.")
        self.save_hyperparameters(ignore=["image_tower", "text_tower", "loss", "image_size"], logger=False)
        self.hparams.update(
            loss=None if custom_loss else loss_name,  # a checkpoint never names code
            image=asdict(self.image_config),
            text=asdict(self.text_config),
            optimizer=asdict(self.optimizer_config),
            pretrained=pretrained and resolve_source(str(pretrained)),
        )

        self.custom_components = CustomComponents(image_tower, text_tower, custom_loss)
        self.loss = custom_loss or LOSSES[loss_name]
        self.stored_optimizer_names: list[str] | None = None
        self.image_size = image_size
        self.initial_checkpoint: model_setup.InitialCheckpoint | None = None
        self.provenance = SplitProvenance()
        self.trained_classes: list[str] = []
        self.loss_monitor = checks.FiniteLossMonitor()

    # Training

    def forward(self, images: Tensor, texts: Tensor) -> Tensor:
        """Return (images, texts) logits."""
        return self.clip(images, texts)

    def compute_loss(self, batch: TrainBatch, runner: TowerRunner | None = None) -> tuple[Tensor, Tensor]:
        """Return the loss and the accuracy. B images with K captions each give K problems of B images and B texts."""
        default_micro_batch_size = LORA_MICRO_BATCH_SIZE if self.architecture.lora_rank else None
        micro_batch_size = self.hparams["micro_batch_size"] or default_micro_batch_size
        runner = runner or GlobalBatchRunner(self, len(batch.images), micro_batch_size)
        image_embeddings = self.clip.encode_images(batch.images, runner)  # (B, D)
        if batch.positive_mask is None:
            text_embeddings = self.clip.encode_texts(batch.texts, runner)  # (B * K, D)
            text_embeddings = text_embeddings.unflatten(0, (len(image_embeddings), -1)).transpose(0, 1)  # (K, B, D)
            positive_mask = build_positive_mask(batch.image_ids, batch.caption_ids, batch.label_ids)  # (K, B, B)
        else:  # one problem of B images and M texts
            text_embeddings, positive_mask = self.clip.encode_texts(batch.texts)[None], batch.positive_mask
        logits = self.clip.compute_logits(image_embeddings, text_embeddings)
        positive_mask = devices.move_to_device(positive_mask, logits.device)
        targets = build_mixup_targets(positive_mask, batch.mixup_lambda)
        if batch.is_classification and self.loss is compute_infonce_loss:
            # The text-to-image half would force all images of a class to be equally similar to its name.
            loss = compute_cross_entropy(logits, targets, dim=-1)
        else:
            loss = self.loss(logits, targets)
        if self_supervision_weight := self.hparams["self_supervision"]:
            crop_loss = compute_self_supervised_loss(self.clip, batch.images, batch.image_ids, image_embeddings, runner)
            loss = loss + self_supervision_weight * crop_loss
        if distillation_weight := self.hparams["pull"]:
            distillation_weight *= CLASS_DISTILLATION_SCALE if batch.is_classification else 1
            distillation_loss = self.clip.text_tower.compute_distillation_loss(add_noise=batch.is_classification)
            loss = loss + distillation_weight * distillation_loss
        return loss, compute_top1_accuracy(logits.detach(), positive_mask)

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self.clip.cca = None  # it is valid only for the weights that it was fitted to

    def training_step(self, batch: TrainBatch, batch_idx: int) -> Tensor | None:
        if len(batch.image_ids) < 2:  # a custom DataLoader's last batch may have no negatives
            return None
        loss, accuracy = self.compute_loss(batch)
        step = self.global_step + 1
        self.loss_monitor.add_loss(step, loss, synchronize=loop_state.is_logging_step(self.trainer, step))
        # Lightning would copy a Python number to the device, which blocks.
        self.log_dict({"train/loss": loss, "train/acc": accuracy, "step": torch.tensor(float(step))})
        return loss

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        if loop_state.is_logging_step(self.trainer, self.global_step):  # logging is a large part of a small step
            self.log_dict({"train/lr": self.last_lr, "train/temperature": 1 / self.clip.logit_scale.exp()})

    def configure_callbacks(self) -> list[Callback]:
        callback_classes = {"refit": FitCCAProjection, "probe_steps": FitProbe}
        return [callback_class() for name, callback_class in callback_classes.items() if self.hparams[name]]

    def configure_optimizers(self) -> Any:
        return MuonAdamW(build_parameter_groups(self, self.clip, self.optimizer_config), self.hparams["lr"])

    def get_lr(self) -> float:
        """Return the learning rate as a function of the step, so that there is no scheduler state to restore."""
        if scheduler_configs := self.trainer.lr_scheduler_configs:  # installed by the Tuner's sweep
            return float(scheduler_configs[0].scheduler.get_last_lr()[0])
        total_steps = int(self.trainer.estimated_stepping_batches)
        return self.hparams["lr"] * self.optimizer_config.get_lr_factor(self.global_step, total_steps)

    def optimizer_step(self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None) -> None:
        if self.data:  # seeding by the step makes dropout resume exactly, with no RNG state to store
            devices.seed_generators(hash((self.data.seed, self.global_step, self.global_rank)), self.device)
        if custom_optimizer.has_default_schedule(self.trainer):
            self.last_lr = self.get_lr()
            optimizer.set_lr(self.last_lr)
        else:
            self.last_lr = float(optimizer.param_groups[0]["lr"])
        optimizer.step(closure=optimizer_closure)
        if self.clip.logit_scale.requires_grad and not self.architecture.pretrained:  # SigLIP 2 exceeds the maximum
            self.clip.clamp_logit_scale()

    # Evaluation. Recall is computed over a whole split, so the steps only collect embeddings.

    def predict_step(self, batch: EvalBatch, batch_idx: int) -> tuple[Tensor, Tensor]:
        with torch.autocast(self.device.type, enabled=False):  # float32, to agree with `clipmini.load`
            image_embeddings = self.clip.encode_images(batch.images)
            text_embeddings = self.clip.encode_texts(batch.texts)
        self.metric.update(image_embeddings, text_embeddings, batch.ground_truth)
        return image_embeddings, text_embeddings[: len(batch.ground_truth.text_indices.unique())]  # without padding

    def validation_step(self, batch: EvalBatch, batch_idx: int) -> None:
        self.predict_step(batch, batch_idx)

    test_step = validation_step

    def on_validation_epoch_start(self) -> None:
        self.loss_monitor.require_finite()
        self.metric = RetrievalMetric()

    on_test_epoch_start = on_predict_epoch_start = on_validation_epoch_start

    def on_validation_epoch_end(self) -> None:
        self._log_metrics("val")

    def on_test_epoch_end(self) -> None:
        self._log_metrics("test")

    def on_predict_epoch_end(self) -> None:
        self.retrieval = self.metric.compute()

    def _log_metrics(self, prefix: str) -> None:
        self.retrieval, is_fitting = self.metric.compute(), self.trainer.state.fn == "fit"
        if not is_fitting:
            self.retrieval.require_negatives()
        self.scores = self.retrieval.compute_metrics(self.clip.scale, self.clip.bias, self.loss)
        self.classification = None
        if self.data:
            split, _ = self.data.get_split("val" if prefix == "val" else self.data.test_split_name)
            if classes := self.data.dataset.get_classes(() if is_fitting else self.trained_classes):
                self.classification = classify_embeddings(self.clip, self.retrieval.images, split, classes)
                self.scores |= self.classification.compute_metrics()
            if get_swaps := self.data.dataset.source.get_swapped_captions:
                self.scores["swap_acc"] = compute_swap_accuracy(self.clip, self.retrieval, split.captions, get_swaps)
        metrics = prefix_metrics(prefix, self.scores) | ({"step": float(self.global_step)} if is_fitting else {})
        self.log_dict(metrics, sync_dist=self.trainer.world_size > 1, reduce_fx="max")  # equal in every process

    # Data

    @property
    def data(self) -> ClipData | None:
        """The data module of the Trainer's current call, or None for a custom DataLoader."""
        data = self._trainer and loop_state.get_data_source(self.trainer).instance
        return data if isinstance(data, ClipData) else None

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        """Convert a custom DataLoader's pairs, and move a training batch. In evaluation, towers move their inputs."""
        if not isinstance(batch, TrainBatch | EvalBatch):
            batch = custom_dataloader.convert_batch(self, self.clip, batch)
        if isinstance(batch, EvalBatch) or not devices.is_asynchronous(device) or not batch.images.is_cpu:
            return batch
        return devices.move_in_one_copy(batch._replace(texts=self.clip.text_tower.trim_padding(batch.texts)), device)

    def on_fit_start(self) -> None:
        custom_optimizer.require_stored_names(self.trainer, self.stored_optimizer_names)
        self.stored_optimizer_names = None

    def on_train_start(self) -> None:
        custom_optimizer.make_plateau_resumable(self.trainer)
        if self.data:
            self.provenance = self.data.splits.extend_provenance(self.provenance)
            self.trained_classes = self.data.get_state()["classes"]
            loop_state.restart_dataloader(self.trainer)

    def on_train_end(self) -> None:
        self.loss_monitor.require_finite()

    # Building, saving and loading

    def initialize_from(self, checkpoint: Checkpoint, is_new_run: bool = True) -> None:
        """Start from the weights of `checkpoint`. A new run extends its vocabulary with the training captions."""
        self.initial_checkpoint = model_setup.InitialCheckpoint(checkpoint, is_new_run)
        self.provenance, self.trained_classes = checkpoint.provenance, checkpoint.classes

    def setup(self, stage: str) -> None:
        """Split the data, build the model from the training split, and hand its preprocessing to the data."""
        warnings.filterwarnings("ignore", "You have overridden `transfer_batch_to_device`")
        data, initial = self.data, self.initial_checkpoint
        if data:
            data.configure_splits(self.provenance)
        if not hasattr(self, "clip"):
            train_data = data or custom_dataloader.CustomData(self.trainer, self.image_size)
            self._build_model(model_setup.resolve_architecture(self._get_requested_architecture(), train_data, initial))
            if initial:
                model_setup.load_initial_weights(self.clip, initial)
        if data:
            model_setup.configure_preprocessing(data, self.clip)
        if stage == "fit":
            checks.validate_training(self.trainer, self.clip, self.architecture, data)
            if data and (not initial or initial.is_new_run):
                checks.validate_labels(self.clip, data)
            self.loss_monitor = checks.FiniteLossMonitor()
            step_settings = get_step_settings(self.trainer, data)
            device = self.trainer.strategy.root_device
            verify_device_numerics(device, self.clip, self.architecture, self.optimizer_config, step_settings)

    def _get_requested_architecture(self) -> Architecture:
        """Return the architecture that the settings define, without the image size and the vocabulary."""
        return Architecture(
            self.image_config,
            self.text_config,
            self.hparams["embed_dim"],
            image_size=0,
            custom_components=self.custom_components.get_names(),
            pretrained=self.hparams["pretrained"],
            lora_rank=self.hparams["lora_rank"],
            lora_depth=self.hparams["lora_depth"],
            loss=self.hparams["loss"] or "infonce",
        )

    def _build_model(self, architecture: Architecture) -> None:
        settings = dict(self.hparams)
        if settings["class_temperature"] and self.data and self.data.caption_template:
            settings["temperature"] = settings["class_temperature"]
        self.architecture, self.clip = model_setup.build_trainable_clip(architecture, self.custom_components, settings)
        if architecture.pretrained:
            set_backbone_precision(self.clip, self._trainer is not None and self.trainer.precision != "32-true")
        self._ddp_params_and_buffers_to_ignore = [name for name, tensor in self.named_parameters() if tensor.is_meta]

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        if isinstance(checkpoint_path, str | Path) and Path(checkpoint_path).is_file():
            verify_checksums(Path(checkpoint_path))
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.loss_monitor.require_finite()
        store_model_metadata(checkpoint, self.architecture, self.provenance)
        store_optimizer_names(checkpoint, custom_optimizer.get_class_names(self.trainer))
        if self.data:
            store_data_state(checkpoint, self.data.get_state())
            loop_state.normalize_loop_state(checkpoint, self.trainer)
            custom_optimizer.store_pending_plateau_update(checkpoint, self.trainer)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Rebuild the model with the checkpoint's vocabulary, and split the data as its run did."""
        if self._trainer and Path(self.trainer.ckpt_path or "").is_file():  # a stock Trainer verifies nothing
            verify_checksums(Path(str(self.trainer.ckpt_path)))
        stored = Checkpoint(checkpoint)
        require_known_names(stored.model_settings, self.hparams, "model setting")
        is_resuming = self._trainer is not None and self.trainer.state.fn == "fit"
        if is_resuming:
            self.custom_components.require_names(stored.architecture.custom_components)
            self.hparams["lr"] = stored.model_settings["lr"]  # the Tuner may have chosen it
            self.stored_optimizer_names = stored.optimizer_names
        self.provenance, self.trained_classes = stored.provenance, stored.classes
        architecture = model_setup.merge_architecture(self._get_requested_architecture(), stored)
        if architecture != getattr(self, "architecture", None):
            self._build_model(architecture)
        if self.data:
            self.data.seed = stored.data_state.get("seed", self.data.seed)
            self.data.symmetries = stored.data_state.get("symmetries", [])
            self.data.configure_splits(self.provenance, stored.sample_orders if is_resuming else None)
            model_setup.configure_preprocessing(self.data, self.clip)


def _parse_config[Config](config_class: type[Config], settings: Any) -> Config:
    """Accept the dictionary that a checkpoint stores, and make a backbone's path absolute."""
    config: Any = config_class(**settings) if isinstance(settings, dict) else settings
    if getattr(config, "pretrained", None):
        return replace(config, pretrained=resolve_source(str(config.pretrained)))
    return config
