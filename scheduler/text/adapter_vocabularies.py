"""Builds the vocabularies of adapters that bring a tokenizer.json or added tokens."""

import threading
from collections import OrderedDict
from contextlib import closing
from pathlib import Path

import tokenizers

from lorakeet.common.errors import AdapterError, UnsupportedAdapterError, quoted
from lorakeet.common.sandbox import JobLimits, Sandbox, SandboxError
from lorakeet.common.text_files import read_text_file
from lorakeet.lora.digest import text_digest
from lorakeet.scheduler.text.added_tokens import AddedTokens, add_tokens
from lorakeet.scheduler.text.vetting import Baseline, baseline_of, vet
from lorakeet.scheduler.text.vocabulary import Vocabulary

CACHED_VOCABULARIES = 8

# The limits of a tokenizer's trial, and what is added for each MiB of the model's own tokenizer.
TRIAL_SECONDS = 3
TRIAL_SECONDS_PER_MIB = 1
TRIAL_MEMORY = 512 << 20
TRIAL_MEMORY_PER_MIB = 64 << 20


class AdapterVocabularies:
    """Trainers save a copy of the tokenizer with each adapter, so equal ones are built once. It is thread-safe."""

    def __init__(self, base: Vocabulary, model_folder: Path) -> None:
        self._base = base
        self._model_file = model_folder / "tokenizer.json"
        self._cache: OrderedDict[str, Vocabulary] = OrderedDict()  # least recently used first
        self._lock = threading.Lock()
        self._baseline: Baseline | None = None  # until an adapter needs it

    def get(self, tokenizer_json: str | None, added_tokens: AddedTokens) -> Vocabulary:
        """Returns the adapter's vocabulary, which is the base's own object if the adapter changes nothing."""
        if tokenizer_json is None and self._base_has_all(added_tokens):
            return self._base
        key = text_digest({"file": tokenizer_json or "", "new": repr(added_tokens)})
        with self._lock:
            vocabulary = self._cache.get(key)
        if vocabulary is None:
            vocabulary = self._build(tokenizer_json, added_tokens)  # It can take seconds, so it holds no lock.
        with self._lock:
            self._cache.setdefault(key, vocabulary)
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
            base_forms.append(read_text_file(self._model_file))
        if tokenizer_json is None or tokenizer_json in base_forms:
            tokenizer_json = base_json
            if self._base_has_all(added_tokens):
                return self._base

        self._refuse_if_dangerous(tokenizer_json, added_tokens, base_forms)
        backend = tokenizers.Tokenizer.from_str(tokenizer_json)
        model_ids = add_tokens(backend, added_tokens)
        if not model_ids and backend.to_str() == base_json:
            return self._base
        return Vocabulary(backend, model_ids)

    def _refuse_if_dangerous(self, tokenizer_json: str, added_tokens: AddedTokens, base_forms: list[str]) -> None:
        base_mib = len(base_forms[0]) >> 20
        limits = JobLimits(
            seconds=TRIAL_SECONDS + TRIAL_SECONDS_PER_MIB * base_mib,
            memory=TRIAL_MEMORY + TRIAL_MEMORY_PER_MIB * base_mib,
        )
        if self._baseline is None:
            self._baseline = baseline_of(self._base.backend, base_forms)
        with closing(Sandbox()) as sandbox:
            try:
                new_regex = sandbox.run(
                    vet,
                    limits,
                    tokenizer_json=tokenizer_json,
                    added_tokens=list(added_tokens.items()),
                    baseline=self._baseline,
                )
            except SandboxError as error:
                raise AdapterError(f"its tokenizer is malformed or unsafe to run: {error}") from None
        if new_regex is not None:
            raise UnsupportedAdapterError(f"its tokenizer.json has a regex that the model's lacks: {quoted(new_regex)}")
