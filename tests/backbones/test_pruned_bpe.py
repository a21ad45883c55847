import pytest
from hypothesis import given
from hypothesis import strategies as st

from clipmini.backbones import pruned_bpe

tokenizers = pytest.importorskip("tokenizers")
WORDS = ["a", "dog", "dogs", "running", "run", "in", "the", "snow", "snowing", "犬", "<b>", "é", "🐕", " ", " ", "\n"]


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    special_tokens = ["<unk>", "<b>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=330, special_tokens=special_tokens, show_progress=False)
    tokenizer.train_from_iterator(["a dog running in the snow", "dogs run", "snowing 犬"], trainer)
    return tokenizer


@given(words=st.lists(st.sampled_from(WORDS), max_size=12))
def test_pruned_tokenizer_gives_the_same_ids(tokenizer, words):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pruned_bpe, "MIN_VOCABULARY_SIZE", 0)
        pruned = pruned_bpe.PrunedBpe(pruned_bpe.pack_tokenizer(tokenizer.to_str())).build_tokenizer(
            text := "".join(words)
        )
    assert pruned.encode(text).ids == tokenizer.encode(text).ids
    assert pruned.get_vocab_size() < tokenizer.get_vocab_size()


def test_other_normalizers_are_not_pruned(tokenizer, monkeypatch):
    monkeypatch.setattr(pruned_bpe, "MIN_VOCABULARY_SIZE", 0)
    other = tokenizers.Tokenizer.from_str(tokenizer.to_str())
    other.normalizer = tokenizers.normalizers.NFKC()
    assert pruned_bpe.pack_tokenizer(other.to_str()) == {}
