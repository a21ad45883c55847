import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from clipmini import devices
from clipmini.factory import build_clip
from clipmini.model import ops
from clipmini.model.config import Architecture, ImageTowerConfig, TextTowerConfig
from clipmini.model.image_towers import VisionTransformer
from clipmini.model.text_tower import drop_words
from clipmini.model.tokenizer import EOS_TOKEN_ID, PAD_TOKEN_ID, WordTokenizer, build_vocabulary, split_words

WORDS = list("abcdefgh")
TEXTS = ["a", "b c d e f g h a b c d", "c d", "h g f e d c", "", "e e e"]
TEXT_TOWERS = [{"pooling": "end"}, {"pooling": "mean"}, {"pooling": "cls", "causal": False}]


def encode_texts(tokenizer, texts):
    return tokenizer.encode_batch(texts)[0].tolist()


def make_clip(**text):
    torch.manual_seed(0)
    clip = build_clip(Architecture(ImageTowerConfig(width=16), TextTowerConfig(width=16, **text), 8, 16, WORDS)).eval()
    for parameter in clip.parameters():  # so that zero-initialized blocks are not the identity
        parameter.data += 0.1 * torch.randn_like(parameter)
    return clip


def run_reference_transformer(transformer, x, attention_mask):
    """Compute all tokens of all blocks, including the padding, with torch's own layers."""
    if transformer.cls_token is not None:
        x, attention_mask = (
            torch.cat([transformer.cls_token.expand(len(x), -1, -1), x], 1),
            F.pad(attention_mask, (1, 0), value=True),
        )
    future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1) if transformer.causal else None
    for block in transformer.blocks:
        layer = nn.TransformerEncoderLayer(16, block.heads, 64, 0.0, "gelu", batch_first=True, norm_first=True)
        layers = {"norm1": block.attention_norm, "norm2": block.mlp_norm, "linear1": block.mlp_in}
        layers |= {"linear2": block.mlp_out, "self_attn.out_proj": block.attention_out}
        weights = {f"{name}.{kind}": value for name, part in layers.items() for kind, value in part.named_parameters()}
        for kind in ("weight", "bias"):
            weights[f"self_attn.in_proj_{kind}"] = torch.cat([getattr(p, kind) for p in (block.query, block.key_value)])
        x = torch.func.functional_call(layer, weights, (x, future, ~attention_mask))
    x = transformer.norm(x)
    pooled = {
        "cls": x[:, 0],
        "end": x[torch.arange(len(x)), attention_mask.sum(1) - 1],
        "mean": torch.stack([row[keep].mean(0) for row, keep in zip(x, attention_mask, strict=True)]),
    }
    return transformer.projection(pooled[transformer.pooling])


def assert_same_outputs_and_gradients(actual, expected, parameters, output_error=None, gradient_error=1e-4):
    torch.testing.assert_close(actual, expected, atol=output_error, rtol=output_error)
    direction, parameters = torch.randn_like(actual), list(parameters)
    gradients = [torch.autograd.grad(output, parameters, direction, retain_graph=True) for output in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=gradient_error, rtol=gradient_error)


@pytest.mark.parametrize("config", TEXT_TOWERS)
def test_text_transformer_matches_reference(config):
    clip = make_clip(**config)
    tower, tokens = clip.text_tower, clip.text_tower.prepare(TEXTS)
    expected = run_reference_transformer(
        tower.transformer, tower.token_embedding(tokens) + tower.position_embedding, tokens != PAD_TOKEN_ID
    )
    assert_same_outputs_and_gradients(tower(tokens), expected, tower.parameters())
    assert_same_outputs_and_gradients(tower.embed(tokens), expected, tower.parameters())


def test_image_transformer_matches_reference():
    transformer, x = make_clip().image_tower.transformer, torch.randn(3, 4, 16)
    expected = run_reference_transformer(transformer, x, torch.ones(3, 4, dtype=torch.bool))
    assert_same_outputs_and_gradients(transformer(x), expected, transformer.parameters())


def test_convolution_linear_matches_reference(monkeypatch):
    monkeypatch.setattr(devices, "IS_AMD_AVX512", True)
    layer, x = ops.Linear(8, 6), torch.randn(3, 5, 8, requires_grad=True)
    assert_same_outputs_and_gradients(layer(x), F.linear(x, layer.weight, layer.bias), [x, *layer.parameters()])


@pytest.mark.parametrize("mask", [None, torch.ones(5, 5, dtype=torch.bool).tril()])
def test_eager_attention_matches_sdpa(mask):
    parts = [torch.randn(2, 3, 5, 4, requires_grad=True) for _ in "qkv"]
    expected = F.scaled_dot_product_attention(*parts, mask)
    assert_same_outputs_and_gradients(ops.compute_eager_attention(*parts, mask), expected, parts)


@pytest.mark.parametrize("mask", [None, torch.ones(5, 5, dtype=torch.bool).tril()])
def test_bfloat16_attention_is_close_to_sdpa(mask):
    parts = [torch.randn(2, 3, 5, 4, dtype=torch.bfloat16, requires_grad=True) for _ in "qkv"]
    expected = F.scaled_dot_product_attention(*(part.float() for part in parts), mask).bfloat16()
    actual = ops.compute_attention(*parts, mask)
    assert_same_outputs_and_gradients(actual, expected, parts, output_error=0.03, gradient_error=0.3)


@pytest.mark.parametrize(("residual", "channels"), [(True, [4, 4, 8, 8, 16]), (False, [4, 8, 16])])
def test_residual_stem_adds_one_convolution_per_stage(residual, channels):
    stem = VisionTransformer(ImageTowerConfig(patch_size=4, stem=[4, 8], width=16, residual_stem=residual), 32, 8).stem
    assert [layer.out_channels for layer in stem.modules() if isinstance(layer, nn.Conv2d)] == channels
    assert stem(torch.randn(2, 3, 32, 32)).shape == (2, 16, 2, 2)


def test_logits_are_scaled_cosines():
    clip, pixels = make_clip(), torch.randint(256, (3, 16, 16, 3), dtype=torch.uint8)
    tokens = clip.text_tower.prepare(TEXTS)
    images, texts = clip.image_tower(pixels.permute(0, 3, 1, 2) / 127.5 - 1), clip.text_tower(tokens)
    torch.testing.assert_close(clip(pixels, tokens), clip.scale * F.cosine_similarity(images[:, None], texts, dim=2))


def test_unknown_words_are_dropped_before_truncation():
    tokenizer = WordTokenizer(WORDS, 4)
    assert encode_texts(tokenizer, ["the photo of a zebra b c"]) == encode_texts(tokenizer, ["a b c"])
    assert [tokenizer.is_truncated(text) for text in ("x x x a b c", "a b c d")] == [False, True]


@pytest.mark.parametrize("config", TEXT_TOWERS)
def test_padding_does_not_affect_embeddings(config):
    clip = make_clip(**config)
    together = clip.encode_texts(clip.text_tower.prepare(TEXTS * 3))
    alone = torch.cat([clip.encode_texts(clip.text_tower.prepare([text])) for text in TEXTS * 3])
    torch.testing.assert_close(together, alone)
    torch.testing.assert_close(together.norm(dim=1), torch.ones(len(together)))


def test_logit_scale_is_clamped_and_keeps_its_gradient():
    clip = build_clip(Architecture(ImageTowerConfig(), TextTowerConfig(), 8, 16, WORDS))
    assert clip.logit_scale.item() == pytest.approx(math.log(1 / 0.07))
    clip.logit_scale.data.fill_(9)
    clip.clamp_logit_scale()
    clip.compute_logits(torch.eye(2), torch.eye(2)).sum().backward()
    assert clip.scale.item() == pytest.approx(100)
    assert clip.logit_scale.grad.item() == pytest.approx(200)


def test_word_dropout_preserves_order_and_eos():
    tokens = WordTokenizer(WORDS, 12).encode_batch(["a b c d e f g h"] * 200)[0]
    dropped = drop_words(tokens, tokens != PAD_TOKEN_ID, 0.5)
    attention_mask = dropped != PAD_TOKEN_ID
    assert 4.5 < attention_mask.sum(1).float().mean() < 5.5
    for *words, end in (row[keep].tolist() for row, keep in zip(dropped, attention_mask, strict=True)):
        assert (words, end) == (sorted(words), EOS_TOKEN_ID)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("A red circle, top-left!", ["a", "red", "circle", "top", "left"]),
        ("Café STRASSE Straße", ["café", "strasse", "strasse"]),
        ("雪の中の犬。2匹", ["雪", "の", "中", "の", "犬", "2", "匹"]),
        ("एक कुत्ता", ["एक", "कुत्ता"]),
        ("สุนัข", ["สุ", "นั", "ข"]),
        ("dog🐕", ["dog", "🐕"]),
    ],
)
def test_split_words_handles_any_script(text, words):
    assert split_words(text) == words


@settings(derandomize=True, database=None)
@given(st.lists(st.text(), min_size=1, max_size=5), st.integers(2, 10))
def test_encoding_is_words_then_eos_then_padding(texts, context):
    for text, row in zip(texts, encode_texts(WordTokenizer(build_vocabulary(texts, 1), context), texts), strict=True):
        assert row.index(EOS_TOKEN_ID) == min(len(split_words(text)), context - 1)
        assert (len(row), row.count(EOS_TOKEN_ID)) == (context, 1)
        assert (
            row.count(PAD_TOKEN_ID)
            == row[row.index(EOS_TOKEN_ID) :].count(PAD_TOKEN_ID)
            == context - row.index(EOS_TOKEN_ID) - 1
        )


@settings(derandomize=True, database=None)
@given(st.text(st.characters(codec="ascii")))
def test_ascii_fast_path_matches_regex(text):
    assert [*split_words(text), "é"] == split_words(f"{text} é")


def test_stemmer_merges_inflections():
    tokenizer = WordTokenizer(build_vocabulary(["dogs run", "dog runs fast"], 2, "english"), 4, "english")
    assert (
        encode_texts(tokenizer, ["dogs running"])
        == encode_texts(tokenizer, ["dog runs"])
        == [[3, 4, EOS_TOKEN_ID, PAD_TOKEN_ID]]
    )
    assert tokenizer.find_unknown_words("fast dogs swimming") == ["fast", "swimming"]


def test_flip_averaging_is_flip_invariant():
    pixels = torch.randint(256, (2, 16, 16, 3), dtype=torch.uint8)
    for average in (False, True):
        image = ImageTowerConfig(stem=[8], average_mirror=average)
        clip = build_clip(Architecture(image, TextTowerConfig(), 8, 16, WORDS)).eval()
        assert torch.equal(clip.encode_images(pixels), clip.encode_images(pixels.flip(2))) == average


def test_vocabulary_without_symbols_ignores_them():
    tokenizer = WordTokenizer(["c", "5"], 8)
    assert encode_texts(tokenizer, ["C++ & C#, -5% c-"]) == encode_texts(tokenizer, ["c c 5 c"])
