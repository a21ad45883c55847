"""Building a CLIP from an `Architecture`. This is the only module that knows the tower classes and model families."""

from collections.abc import Callable
from dataclasses import dataclass, fields

from clipmini.backbones.auto import AutoImageBackbone, AutoTextBackbone
from clipmini.backbones.base import Backbone
from clipmini.backbones.base_model import BaseModel
from clipmini.backbones.clip import ClipImageBackbone, ClipTextBackbone
from clipmini.backbones.siglip import SiglipImageBackbone, SiglipTextBackbone
from clipmini.backbones.towers import (
    AdaptedImageTower,
    BackboneImageTower,
    BackboneTextTower,
    ImageFeatureTransformer,
    TextFeatureTransformer,
)
from clipmini.errors import require
from clipmini.model.clip import CLIP
from clipmini.model.config import Architecture
from clipmini.model.image_towers import ConvNet, VisionTransformer
from clipmini.model.losses import LossFunction
from clipmini.model.ops import patch_linear_layers
from clipmini.model.text_tower import TextTransformer, build_token_embedding
from clipmini.model.tokenizer import WordTokenizer
from clipmini.model.tower import ImageTower, TextTower

DEFAULT_TEMPERATURE = 0.07
DEFAULT_LOGIT_BIAS = -5.0  # the log-odds of a match in a batch of about 150. SigLIP starts at -10, for 32,000
FAMILIES = {  # by transformers' model_type
    "clip": (ClipImageBackbone, ClipTextBackbone),
    "siglip": (SiglipImageBackbone, SiglipTextBackbone),
}

ImageTowerFactory = Callable[[int, int], ImageTower]
TextTowerFactory = Callable[[WordTokenizer, int], TextTower]


@dataclass(frozen=True)
class CustomComponents:
    """User code. A checkpoint records which components were custom, but never an import path."""

    image_tower: ImageTowerFactory | None = None
    text_tower: TextTowerFactory | None = None
    loss: LossFunction | None = None

    def get_names(self) -> list[str]:
        return [field.name for field in fields(self) if getattr(self, field.name) is not None]

    def require_names(self, required_names: list[str]) -> None:
        missing = [name for name in required_names if name not in self.get_names()]
        arguments = ", ".join(f"{name}=..." for name in missing)
        require(
            not missing,
            f"This checkpoint was trained with a custom {' and '.join(missing)}. A checkpoint never names code, so "
            f"add --config with the YAML file that does, such as the run's config.yaml. In Python, use "
            f"clipmini.load(path, {arguments}) or ClipModule({arguments}).",
        )


def build_clip(
    architecture: Architecture, custom: CustomComponents = CustomComponents(), temperature: float | None = None
) -> CLIP:
    """Build an untrained model. `temperature` defaults to a base model's own, or to `DEFAULT_TEMPERATURE`."""
    custom.require_names([name for name in architecture.custom_components if name != "loss"])
    if architecture.pretrained:
        return _build_pretrained_clip(architecture.pretrained, architecture, temperature)
    image_tower, text_tower = _build_image_tower(architecture, custom), _build_text_tower(architecture, custom)
    require(
        isinstance(image_tower, ImageTower) and isinstance(text_tower, TextTower),
        "A custom tower must subclass ImageTower or TextTower from clipmini.model.tower.",
    )
    for factory, tower in ((custom.image_tower, image_tower), (custom.text_tower, text_tower)):
        if factory:
            patch_linear_layers(tower)
    return CLIP(
        image_tower,
        text_tower,
        architecture.embed_dim,
        temperature or DEFAULT_TEMPERATURE,
        batch_norm=(architecture.image.standardise, architecture.text.standardise),
        average_flip=architecture.image.average_mirror,
        logit_bias=DEFAULT_LOGIT_BIAS if architecture.loss == "sigmoid" else None,
    )


def _build_pretrained_clip(name: str, architecture: Architecture, temperature: float | None) -> CLIP:
    base_model = BaseModel(name, ("image", "text"), architecture.backbones.get("text"))
    model_type = base_model.snapshot.read_config().get("model_type", "")
    require(
        model_type in FAMILIES,
        f"--model.pretrained is {name}, a '{model_type}' model, but must be a CLIP, a SigLIP or a fixed-resolution "
        "SigLIP 2. A single-modality encoder goes in --model.image.pretrained or --model.text.pretrained.",
    )
    image_class, text_class = FAMILIES[model_type]
    image_backbone, text_backbone = image_class(base_model), text_class(base_model)
    temperature = temperature or 1 / base_model.weights["logit_scale"].float().exp().item()
    [embed_dim] = image_backbone.feature_shape
    if architecture.lora_rank:
        image_backbone.add_adapters(architecture.lora_rank, architecture.lora_depth)
        image_tower: ImageTower = AdaptedImageTower(image_backbone)
    else:
        image_tower = BackboneImageTower(image_backbone)
    logit_bias = float(base_model.weights.get("logit_bias", DEFAULT_LOGIT_BIAS))
    return CLIP(
        image_tower,
        BackboneTextTower(text_backbone),
        embed_dim,
        temperature,
        logit_bias=logit_bias if architecture.loss == "sigmoid" else None,
    )


def _build_image_tower(architecture: Architecture, custom: CustomComponents) -> ImageTower:
    config, image_size, embed_dim = architecture.image, architecture.image_size, architecture.embed_dim
    if custom.image_tower:
        return custom.image_tower(image_size, embed_dim)
    if config.pretrained:
        base_model = BaseModel(config.pretrained, ("image",), architecture.backbones.get("image"))
        return ImageFeatureTransformer(AutoImageBackbone(base_model, image_size), config, embed_dim)
    if config.kind == "cnn":
        return ConvNet(config.width, image_size, embed_dim)
    return VisionTransformer(config, image_size, embed_dim)


def _build_text_tower(architecture: Architecture, custom: CustomComponents) -> TextTower:
    config, embed_dim = architecture.text, architecture.embed_dim
    tokenizer = WordTokenizer(architecture.vocabulary, config.context_length, config.stemmer)
    if custom.text_tower:
        return custom.text_tower(tokenizer, embed_dim)
    if config.pretrained:
        base_model = BaseModel(config.pretrained, ("text",), architecture.backbones.get("text"))
        return TextFeatureTransformer(AutoTextBackbone(base_model, config.context_length), config, embed_dim)
    return TextTransformer(config, tokenizer, build_token_embedding(len(tokenizer), config.width), embed_dim)


def needs_vocabulary(architecture: Architecture) -> bool:
    has_pretrained_tokenizer = architecture.pretrained or architecture.text.pretrained
    return not has_pretrained_tokenizer or "text_tower" in architecture.custom_components


def get_backbones(clip: CLIP) -> dict[str, Backbone]:
    """Return the backbone of each modality that has one."""
    towers = {"image": clip.image_tower, "text": clip.text_tower}
    return {name: child for name, tower in towers.items() for child in tower.children() if isinstance(child, Backbone)}


def set_backbone_precision(clip: CLIP, allow_bfloat16: bool) -> None:
    for backbone in get_backbones(clip).values():
        backbone.allow_bfloat16 = allow_bfloat16
