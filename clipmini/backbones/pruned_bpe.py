"""A BPE tokenizer restricted to one text. Loading SigLIP 2's 256,000 tokens would take most of a second search.

BPE can only form tokens that are substrings of the text, so dropping all other tokens and their merges changes nothing.
"""

import base64
import json
from typing import Any

import numpy as np

from clipmini.errors import import_extra

MIN_VOCABULARY_SIZE = 100_000  # a smaller one loads quickly


def pack_tokenizer(backend_json: str) -> dict[str, Any]:
    """Return the tokenizer in a form that is fast to parse, or nothing if pruning does not apply to it."""
    config = json.loads(backend_json)
    model, normalizer = config["model"], config["normalizer"] or {}
    is_supported = (
        model["type"] == "BPE"
        and not (model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"))
        and all(token["content"] in model["vocab"] for token in config["added_tokens"])  # or their ids would shift
        and normalizer.get("pattern") == {"String": " "}  # nothing else may change the characters
        and (config["pre_tokenizer"] or {"type": "Split"})["type"] == "Split"
    )
    if not is_supported or len(model["vocab"]) < MIN_VOCABULARY_SIZE:
        return {}
    vocabulary, merges = model.pop("vocab"), model.pop("merges")
    merge_ids = np.array([[vocabulary[left], vocabulary[right], vocabulary[left + right]] for left, right in merges])
    return {
        "config": config,
        "tokens": list(vocabulary),
        "ids": list(vocabulary.values()),
        "merge_ids": base64.b64encode(merge_ids.astype(np.int32).tobytes()).decode(),
    }


class PrunedBpe:
    """Builds small tokenizers from the result of `pack_tokenizer`."""

    def __init__(self, packed: dict[str, Any]) -> None:
        self.config, self.vocabulary = packed["config"], dict(zip(packed["tokens"], packed["ids"], strict=True))
        self.merge_ids = np.frombuffer(base64.b64decode(packed["merge_ids"]), np.int32).reshape(-1, 3)
        added_tokens = [token["content"] for token in self.config["added_tokens"]]
        self.required_tokens = [*added_tokens, self.config["model"]["unk_token"], *map("<0x{:02X}>".format, range(256))]

    def build_tokenizer(self, text: str) -> Any:
        """Return a tokenizer that encodes `text` as the whole one does."""
        normalized = text.replace(" ", self.config["normalizer"]["content"])
        substrings = (normalized[start:stop] for stop in range(len(normalized) + 1) for start in range(stop))
        tokens = {
            self.vocabulary[token]: token for token in (*self.required_tokens, *substrings) if token in self.vocabulary
        }
        merge_ids = self.merge_ids[np.isin(self.merge_ids[:, 2], list(tokens))].tolist()
        model = self.config["model"] | {
            "vocab": {token: token_id for token_id, token in tokens.items()},
            "merges": [
                [tokens[left], tokens[right]] for left, right, _ in merge_ids if left in tokens and right in tokens
            ],
        }
        return import_extra("tokenizers", "pretrained").Tokenizer.from_str(json.dumps(self.config | {"model": model}))
