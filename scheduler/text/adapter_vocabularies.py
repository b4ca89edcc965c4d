"""Builds the vocabularies of adapters that bring a tokenizer.json or added tokens."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tokenizers

from lorakeet.common.errors import AdapterError, UnsupportedAdapterError, first_line, quoted
from lorakeet.lora.digest import text_digest
from lorakeet.lora.files import parse_json
from lorakeet.scheduler.text.adapter_settings import AddedTokens
from lorakeet.scheduler.text.vocabulary import Vocabulary

CACHED_VOCABULARIES = 8
ADDED_TOKEN_FLAGS = ("special", "lstrip", "rstrip", "single_word", "normalized")


class AdapterVocabularies:
    """Trainers save a copy of the tokenizer with each adapter, so equal ones are built once. It is thread-safe."""

    def __init__(self, base: Vocabulary, model_folder: Path) -> None:
        self._base = base
        self._model_file = model_folder / "tokenizer.json"
        self._cache: OrderedDict[str, Vocabulary] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()

    def get(self, tokenizer_json: str | None, added_tokens: AddedTokens) -> Vocabulary:
        """Returns the adapter's vocabulary, which is the base's own object if the adapter changes nothing."""
        if tokenizer_json is None and self._base_has_all(added_tokens):
            return self._base
        key = text_digest({"file": tokenizer_json or "", "new": repr(added_tokens)})
        with self._lock:
            if key not in self._cache:
                self._cache[key] = self._build(tokenizer_json, added_tokens)
            self._cache.move_to_end(key)
            if len(self._cache) > CACHED_VOCABULARIES:
                self._cache.popitem(last=False)
            return self._cache[key]

    def _base_has_all(self, added_tokens: AddedTokens) -> bool:
        return all(self._base.token_id(token["content"]) == id_ for id_, token in added_tokens.items())

    def _build(self, tokenizer_json: str | None, added_tokens: AddedTokens) -> Vocabulary:
        # transformers changes a tokenizer as it loads it, so an adapter's copy may be of the file or of the result.
        base_json = self._base.backend.to_str()
        base_forms = [base_json]
        if self._model_file.exists():
            base_forms.append(self._model_file.read_text("utf-8"))
        if tokenizer_json is None or tokenizer_json in base_forms:
            tokenizer_json = base_json

        _refuse_new_regexes(tokenizer_json, base_forms)
        backend = _load_backend(tokenizer_json)
        model_ids = _add_tokens(backend, added_tokens)
        if not model_ids and backend.to_str() == base_json:
            return self._base
        return Vocabulary(backend, model_ids)


def _refuse_new_regexes(tokenizer_json: str, base_forms: list[str]) -> None:
    """A tokenizer's regexes run in this process, on every prompt, with no way to stop them."""
    regexes = set(_regexes(parse_json("tokenizer.json", tokenizer_json)))
    for base_form in base_forms:
        regexes -= set(_regexes(parse_json("the model's tokenizer.json", base_form)))
    if regexes:
        raise UnsupportedAdapterError(f"its tokenizer.json has a regex that the model's lacks: {quoted(min(regexes))}")


def _regexes(node: Any) -> Iterator[str]:
    """Yields every regex in a part of a parsed tokenizer.json."""
    if isinstance(node, list):
        for child in node:
            yield from _regexes(child)
    elif isinstance(node, dict):
        if isinstance(node.get("Regex"), str):
            yield node["Regex"]
        for key, child in node.items():
            if key != "model":  # It is large, and holds only tokens and merges.
                yield from _regexes(child)


def _load_backend(tokenizer_json: str) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(tokenizer_json)
    except BaseException as error:  # A panic in Rust is not an Exception.
        raise AdapterError(f"its tokenizer.json cannot be loaded: {first_line(error)}") from None


def _add_tokens(backend: tokenizers.Tokenizer, added_tokens: AddedTokens) -> dict[int, int]:
    """Adds the tokens that the backend lacks. Returns the model's id for each backend's id that differs from it."""
    model_ids = {}
    for model_id, token in sorted(added_tokens.items()):
        text = token["content"]
        if backend.token_to_id(text) is None:
            flags = {flag: token[flag] for flag in ADDED_TOKEN_FLAGS if flag in token}
            backend.add_tokens([tokenizers.AddedToken(text, **flags)])
        backend_id = backend.token_to_id(text)
        if backend_id is not None and backend_id != model_id:
            model_ids[backend_id] = model_id
    return model_ids
