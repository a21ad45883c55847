"""The model card, which is the export's README."""

import re
from pathlib import Path

import jinja2
from PIL import Image

from clipmini.backbones.base_model import BaseModel
from clipmini.backbones.hub import fetch_model_card
from clipmini.factory import get_backbones
from clipmini.inference.encoder import Encoder
from clipmini.io.text import escape_text, read_text
from clipmini.model.tokenizer import EOS_TOKEN_ID


def write_model_card(model: Encoder, directory: Path, export_format: str) -> None:
    checkpoint, run = model.checkpoint, model.checkpoint.run
    backbones = {backbone.base_model.public_name: backbone for backbone in get_backbones(model.clip).values()}
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.filters["code"] = _format_code_span
    card = environment.get_template("card.md").render(
        export_format=export_format,
        version=run.version,
        recipe=run.name,
        step=checkpoint.step,
        parameter_count=model.count_parameters(),
        embed_dim=model.clip.embed_dim,
        scale=model.clip.scale.item(),
        bias=None if model.clip.bias is None else model.clip.bias.item(),
        train_count=len(checkpoint.provenance.train_hashes),
        val_count=len((checkpoint.provenance.eval_hashes or {}).get("val", ())),
        metrics=run.latest if run.latest and run.latest["step"] == checkpoint.step else run.best,
        licenses={name: _find_license(backbone.base_model) for name, backbone in backbones.items()},
        revisions={name: backbone.get_metadata()["revision"] for name, backbone in backbones.items()},
        classes=checkpoint.classes,
        caption_template=checkpoint.caption_template,
        architecture=checkpoint.architecture,
        preprocessing=model.preprocessing,
        filter=Image.Resampling(model.preprocessing.resample).name.lower(),
        tokenizer=model.tokenizer,
        eos_token_id=EOS_TOKEN_ID,
    )
    (directory / "README.md").write_text(card + "\n", encoding="utf-8")


def _find_license(base_model: BaseModel) -> str | None:
    card_path = fetch_model_card(base_model.snapshot)
    match = card_path and re.search(r"^license:\W*([\w.+-]+)", read_text(card_path), re.MULTILINE)
    return match[1] if match else None


def _format_code_span(text: str) -> str:
    """Quote user-supplied `text`, so that it cannot be interpreted as Markdown or HTML."""
    return "`" + " ".join(escape_text(text).replace("`", "'").split()) + "`"
