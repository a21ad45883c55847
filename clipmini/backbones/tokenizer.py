"""A pretrained model's tokenizer, behind the `Tokenizer` interface."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from clipmini.backbones.base_model import BaseModel
from clipmini.backbones.pruned_bpe import PrunedBpe, pack_tokenizer
from clipmini.errors import import_extra
from clipmini.io import cache
from clipmini.model.tokenizer import split_words

MAX_PRUNED_TEXTS, MAX_PRUNED_LENGTH = 16, 500  # beyond these, loading the whole tokenizer is faster


class TokenizerSpec(NamedTuple):
    """The cacheable result of loading a tokenizer through transformers, which takes seconds."""

    pad_token_id: int
    eos_token_id: int | None
    unk_token_id: int | None
    special_token_ids: list[int]
    has_backend: bool  # false for a pure-Python tokenizer, such as the first SigLIP's


class PretrainedTokenizer:
    """Loaded on first use.

    Args:
        lowercase: Lowercase each text, as in the training of CLIP and SigLIP.
        drop_unknown: Remove unknown tokens, as `WordTokenizer` does.
    """

    def __init__(self, base_model: BaseModel, context_length: int, lowercase: bool, drop_unknown: bool) -> None:
        self.base_model, self.context_length = base_model, context_length
        self.lowercase, self.drop_unknown = lowercase, drop_unknown
        self._pruned_encodings: dict[str, list[int]] = {}

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @cached_property
    def spec(self) -> TokenizerSpec:
        return TokenizerSpec(*self._get_cached(str(TokenizerSpec._fields), self._build_spec))

    def _get_cached(self, name: str, compute: Callable[[], Any]) -> Any:
        return cache.get_or_compute("tokenizers", cache.hash_values(name, self.base_model.snapshot.sha256), compute)

    @cached_property
    def _transformers_tokenizer(self) -> Any:
        return self.base_model.load_tokenizer()

    def _build_spec(self) -> TokenizerSpec:
        tokenizer = self._transformers_tokenizer
        eos_token_id = tokenizer.eos_token_id
        unk_token_id = None if tokenizer.unk_token_id == eos_token_id else tokenizer.unk_token_id
        has_backend = bool(getattr(tokenizer, "backend_tokenizer", None))
        return TokenizerSpec(
            tokenizer.pad_token_id or 0, eos_token_id, unk_token_id, tokenizer.all_special_ids, has_backend
        )

    def _get_backend_json(self) -> str:
        def serialize_backend() -> str:
            backend = self._transformers_tokenizer.backend_tokenizer
            backend.no_padding()
            backend.no_truncation()
            return backend.to_str()

        return self._get_cached("backend", serialize_backend)

    @cached_property
    def _backend(self) -> Any:
        if not self.spec.has_backend:
            return self._transformers_tokenizer
        return import_extra("tokenizers", "pretrained").Tokenizer.from_str(self._get_backend_json())

    @cached_property
    def _pruned_bpe(self) -> PrunedBpe | None:
        packed = self.spec.has_backend and self._get_cached("packed", lambda: pack_tokenizer(self._get_backend_json()))
        return PrunedBpe(packed) if packed else None

    @property
    def pad_token_id(self) -> int:
        return self.spec.pad_token_id

    def encode_batch(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        input_ids = torch.full((len(texts), self.context_length), self.pad_token_id)
        sequences = [self._truncate_ids(self._encode_known(text)) for text in texts]
        for row, ids in zip(input_ids, sequences, strict=True):
            row[: len(ids)] = torch.tensor(ids)
        return input_ids, torch.arange(self.context_length) < torch.tensor(list(map(len, sequences)))[:, None]

    def _encode_text(self, text: str) -> list[int]:
        text, encodings = text.lower() if self.lowercase else text, self._pruned_encodings
        if text in encodings:
            return encodings[text]
        if len(encodings) < MAX_PRUNED_TEXTS and len(text) <= MAX_PRUNED_LENGTH and self._pruned_bpe:
            return encodings.setdefault(text, self._pruned_bpe.build_tokenizer(text).encode(text).ids)
        encoding = self._backend.encode(text)
        return encoding.ids if self.spec.has_backend else encoding

    def _encode_known(self, text: str) -> list[int]:
        return [token for token in self._encode_text(text) if not self.drop_unknown or token != self.spec.unk_token_id]

    def _truncate_ids(self, ids: list[int]) -> list[int]:
        """Return from 1 to `context_length` ids, preserving a final special token."""
        if len(ids) <= self.context_length:
            return ids or [self.pad_token_id]
        last_id = ids[-1] if ids[-1] in self.spec.special_token_ids else ids[self.context_length - 1]
        return [*ids[: self.context_length - 1], last_id]

    def find_unknown_words(self, text: str) -> list[str]:
        def is_unknown(word: str) -> bool:
            ids = self._encode_text(word)
            return self.spec.unk_token_id in ids and not self._backend.decode(ids, skip_special_tokens=True).strip()

        return list(filter(is_unknown, split_words(text))) if self.spec.unk_token_id in self._encode_text(text) else []

    def is_truncated(self, text: str) -> bool:
        return len(self._encode_known(text)) > self.context_length

    def save_pretrained(self, directory: Path) -> None:
        """Write a tokenizer that `AutoTokenizer` loads, and that lowercases its input if this one does."""
        tokenizer = self.base_model.load_tokenizer()
        if self.lowercase and tokenizer.encode("A Red") != tokenizer.encode("a red"):
            tokenizer = _add_lowercasing(tokenizer)
        tokenizer.init_kwargs.pop("vocab_file", None)  # a local path
        tokenizer.save_pretrained(directory)


def _add_lowercasing(tokenizer: Any) -> Any:
    """Return a lowercasing tokenizer of the generic class, since model-specific ones reset their normalizer on load."""
    from tokenizers import normalizers
    from transformers import PreTrainedTokenizerFast

    if not (backend := getattr(tokenizer, "backend_tokenizer", None)):
        tokenizer.do_lower_case = tokenizer.init_kwargs["do_lower_case"] = True
        return tokenizer
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
    settings = {name: getattr(tokenizer, name) for name in ("model_input_names", "model_max_length", "padding_side")}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **settings, **tokenizer.special_tokens_map)
