"""The tokenizer interface, and a word-level tokenizer for any script."""

import json
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import chain
from typing import TYPE_CHECKING, Protocol

import numpy as np
import regex
import torch
from torch import Tensor

from clipmini.errors import require

if TYPE_CHECKING:
    from pathlib import Path

PAD_TOKEN_ID, EOS_TOKEN_ID, FIRST_WORD_ID = 0, 2, 3  # stored checkpoints fix these ids, and leave 1 unused

# Scripts without spaces, and emoji, give one token per character.
_CHARACTER = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}\p{So}"
# Symbols are tokens, so that C, C++ and C# differ, as do A and A-. A vocabulary that lacks them drops them.
_SYMBOL = r"[#%&*@\p{Sm}\p{Sc}]|(?<=[\p{L}\p{N}])-(?![\p{L}\p{N}-])|(?<![\p{L}\p{N}-])-(?=[0-9])"
_TOKEN = regex.compile(
    rf"[[{_CHARACTER}]--\p{{P}}]\p{{M}}*|[[\p{{L}}\p{{N}}\p{{M}}]--[{_CHARACTER}]]+|{_SYMBOL}", regex.VERSION1
)
# Lowercases letters, and turns each possible symbol into # and every other separator into a space.
_ASCII_TABLE = regex.sub(rb"[^a-z0-9#]", b" ", regex.sub(rb"[%&*@+<=>|~$-]", b"#", bytes(range(256)).lower()))


class Tokenizer(Protocol):
    """The interface of `WordTokenizer` and of a pretrained model's tokenizer."""

    context_length: int

    @property
    def pad_token_id(self) -> int: ...

    def encode_batch(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return `input_ids` and `attention_mask`, both (N, context_length) and padded on the right."""

    def find_unknown_words(self, text: str) -> list[str]: ...

    def is_truncated(self, text: str) -> bool: ...

    def save_pretrained(self, directory: Path) -> None: ...


def split_words(text: str) -> list[str]:
    """Normalize and casefold `text`, and split it into words and symbols."""
    if text.isascii() and "#" not in (words := text.encode().translate(_ASCII_TABLE).decode()):
        return words.split()  # the same result as the pattern's, several times faster
    return _TOKEN.findall(unicodedata.normalize("NFKC", text).casefold())


@cache
def get_stemmer(language: str | None) -> Callable[[str], str]:
    if language is None:
        return str
    import snowballstemmer

    languages = snowballstemmer.algorithms()
    require(language in languages, f"--model.text.stemmer is {language}, but must be one of: {', '.join(languages)}.")
    return cache(lambda word: snowballstemmer.stemmer(language).stemWord(word))  # a stemmer is not thread-safe


class WordTokenizer:
    """Maps words to ids. An out-of-vocabulary word is dropped, since an untrained embedding would only add noise."""

    pad_token_id = PAD_TOKEN_ID

    def __init__(self, vocabulary: Sequence[str], context_length: int, stemmer: str | None = None) -> None:
        self.context_length, self.stemmer = context_length, stemmer
        self.word_to_id = {word: index for index, word in enumerate(vocabulary, FIRST_WORD_ID)}

    def __len__(self) -> int:
        return FIRST_WORD_ID + len(self.word_to_id)

    def encode_batch(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return `input_ids` and `attention_mask`. Each row has the words that fit, the end token, then padding."""
        input_ids = np.full((len(texts), self.context_length), PAD_TOKEN_ID, dtype=np.int32)
        for row, text in zip(input_ids, texts, strict=True):
            ids = [*self._encode_words(text)[: self.context_length - 1], EOS_TOKEN_ID]
            row[: len(ids)] = ids
        return torch.from_numpy(input_ids), torch.from_numpy(input_ids != PAD_TOKEN_ID)

    def _encode_words(self, text: str) -> list[int]:
        stems = map(get_stemmer(self.stemmer), split_words(text))
        return list(filter(None, map(self.word_to_id.get, stems)))

    def find_unknown_words(self, text: str) -> list[str]:
        stem = get_stemmer(self.stemmer)
        return [word for word in split_words(text) if stem(word) not in self.word_to_id]

    def is_truncated(self, text: str) -> bool:
        return len(self._encode_words(text)) >= self.context_length

    def save_pretrained(self, directory: Path) -> None:
        (directory / "vocabulary.json").write_bytes(json.dumps(self.word_to_id, ensure_ascii=False).encode())


def build_vocabulary(
    captions: Iterable[str], min_count: int, stemmer: str | None = None, existing_words: Sequence[str] = ()
) -> list[str]:
    """Return `existing_words`, which keep their ids, followed by the other words that occur `min_count` times."""
    counts: Counter[str] = Counter()
    for word, count in Counter(chain.from_iterable(map(split_words, captions))).items():
        counts[get_stemmer(stemmer)(word)] += count
    frequent_words = {word for word, count in counts.items() if count >= min_count}
    return [*existing_words, *sorted(frequent_words.difference(existing_words))]


def get_example_words(vocabulary: list[str]) -> list[str]:
    """Return words for synthetic texts: `vocabulary`, or common English words for a pretrained tokenizer."""
    return vocabulary or ["a", "dog", "runs", "on", "the", "beach", "beside", "two", "red", "boats"]
