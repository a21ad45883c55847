"""Tiny random CLIP and SigLIP models, saved in the Hub's layout."""

import json
import math
import string

import torch

from clipmini.data.readers.shapes import COLORS, POSITIONS, SHAPES

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
VISION = {**SMALL, "image_size": 32, "patch_size": 8, "initializer_range": 0.2}


def write_pretrained_models(root):
    torch.manual_seed(0)
    return {
        "clip": write_clip(root / "clip"),
        "siglip": write_siglip(root / "siglip"),
        "siglip2": write_siglip2(root / "siglip2"),
    }


def write_clip(directory):
    import transformers

    letters = [*string.ascii_lowercase, "-"]
    pieces = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=[])
    text = {**SMALL, "vocab_size": len(pieces), "max_position_embeddings": 30}
    text |= {"bos_token_id": len(pieces) - 2, "eos_token_id": len(pieces) - 1}
    config = transformers.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=24)
    processor = {"image_processor_type": "CLIPImageProcessor", "size": 32, "crop_size": 32, "resample": 3}
    processor |= {"image_mean": [0.48, 0.46, 0.41], "image_std": [0.27, 0.26, 0.28], "do_center_crop": True}
    return save_model(directory, transformers.CLIPModel(config), tokenizer, processor)


def write_siglip(directory):
    import sentencepiece
    import transformers

    directory.mkdir()
    words = iter([*COLORS, *SHAPES, *POSITIONS, " ".join(string.ascii_lowercase)])
    with (directory / "spiece.model").open("wb") as file:
        ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=words, model_writer=file, vocab_size=90, model_type="bpe", minloglevel=2, **ids
        )
    return save_siglip(directory, transformers.SiglipTokenizer(str(directory / "spiece.model")), logit_scale=3)


def write_siglip2(directory):
    """Like the real SigLIP 2, it has a case-sensitive tokenizer and a scale above 100."""
    import transformers

    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "\u2581", "-", *string.ascii_letters]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = transformers.GemmaTokenizer(
        vocab=vocab, merges=[], add_eos_token=True, model_input_names=["input_ids"], padding_side="right"
    )
    return save_siglip(directory, tokenizer, logit_scale=math.log(112.67))


def save_siglip(directory, tokenizer, logit_scale):
    import transformers

    text = {**SMALL, "vocab_size": 100, "max_position_embeddings": 24, "bos_token_id": None, "eos_token_id": 1}
    model = transformers.SiglipModel(transformers.SiglipConfig(text_config=text, vision_config=VISION))
    model.logit_scale.data.fill_(logit_scale)
    processor = {"image_processor_type": "SiglipImageProcessor", "size": {"height": 32, "width": 32}, "resample": 2}
    return save_model(directory, model, tokenizer, processor | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3})


def save_model(directory, model, tokenizer, processor):
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    (directory / "README.md").write_text("---\nlicense: apache-2.0\n---\n")
    return directory


@torch.no_grad()
def embed_with_transformers(directory, images, texts):
    """Return image and text embeddings, computed as the model cards specify."""
    import transformers

    model, processor = (
        transformers.AutoModel.from_pretrained(directory),
        transformers.AutoProcessor.from_pretrained(directory),
    )
    length = model.config.text_config.max_position_embeddings
    tokens = processor.tokenizer(
        [text.lower() for text in texts], padding="max_length", max_length=length, truncation=True
    )
    pixels = processor.image_processor(images, return_tensors="pt")["pixel_values"]
    output = model(input_ids=torch.tensor(tokens["input_ids"]), pixel_values=pixels)
    return output.image_embeds, output.text_embeds
