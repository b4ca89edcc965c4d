"""The model's tokenizer, chat template and end-of-sequence ids, and an adapter's changes to them."""

import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import tokenizers

from lorakeet.common.errors import AdapterError, StartupError, UnsupportedAdapterError, first_line, quoted
from lorakeet.loading.spec import ModelSpec, token_ids
from lorakeet.lora.digest import text_digest
from lorakeet.lora.files import parse_json
from lorakeet.models.tiling import PLACEHOLDER
from lorakeet.scheduler.text.loading import chat_template, load_tokenizer
from lorakeet.scheduler.text.vocabulary import Vocabulary

SPECIAL_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
SAMPLING_FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
MAX_TEMPLATE = 256 << 10  # characters
CACHED_VOCABULARIES = 8


@dataclass(frozen=True)
class Tokenizer:
    vocabulary: Vocabulary
    eos_ids: frozenset[int]
    template: str | None
    special_tokens: dict[str, str]  # which a template may use
    template_is_trusted: bool = field(default=True, compare=False)


class Tokenizers:
    def __init__(self, spec: ModelSpec) -> None:
        try:
            loaded = load_tokenizer(spec)
            vocabulary, template = Vocabulary(loaded.backend_tokenizer), chat_template(loaded, spec)
        except Exception as error:  # transformers raises many kinds.
            raise StartupError(f"cannot load the tokenizer of {spec.name}: {first_line(error)}") from error
        if spec.vision and vocabulary.token_id(PLACEHOLDER) is None:
            raise StartupError(f"cannot load the tokenizer of {spec.name}: it has no {PLACEHOLDER} token")
        special = {name: token for name, token in loaded.special_tokens_map.items() if isinstance(token, str)}
        self.base = Tokenizer(vocabulary, spec.eos_token_ids | token_ids(loaded.eos_token_id), template, special)
        self._spec = spec
        self._vocabularies: OrderedDict[str, Vocabulary] = OrderedDict()
        self._lock = threading.Lock()

    def for_adapter(self, texts: Mapping[str, str], vocab_size: int) -> tuple[Tokenizer, list[str]]:
        """Applies an adapter's text files, by name. Also returns warnings."""
        try:
            tokenizer, warnings = self._apply(texts) if texts else (self.base, [])
        except AdapterError:
            raise
        except (TypeError, ValueError, KeyError, AttributeError, OverflowError) as error:
            raise AdapterError(f"its tokenizer files are malformed: {first_line(error)}") from error
        if vocab_size > self._spec.vocab_size and not tokenizer.vocabulary.token_bytes(self._spec.vocab_size):
            warnings.append(
                "its added ids decode to nothing, because no tokenizer.json or added_tokens.json names them"
            )
        return tokenizer, warnings

    def _apply(self, texts: Mapping[str, str]) -> tuple[Tokenizer, list[str]]:
        config, special_map, added, generation = (
            parse_json(name, texts.get(name, "{}"))
            for name in (
                "tokenizer_config.json",
                "special_tokens_map.json",
                "added_tokens.json",
                "generation_config.json",
            )
        )
        named = special_map | {name: token for name, token in config.items() if token}
        special = {name: _content(named[name]) for name in SPECIAL_NAMES if named.get(name)}
        others = named.get("additional_special_tokens") or named.get("extra_special_tokens") or ()
        marked = {*special.values(), *map(_content, others)}
        new_tokens = {id_: {"content": token, "special": token in marked} for token, id_ in added.items()}
        new_tokens |= {int(id_): token for id_, token in config.get("added_tokens_decoder", {}).items()}
        vocabulary = self._vocabulary(texts.get("tokenizer.json"), new_tokens)

        eos_ids = self.base.eos_ids | token_ids(generation.get("eos_token_id"))
        eos_ids |= token_ids(vocabulary.token_id(special["eos_token"]) if "eos_token" in special else None)
        tokenizer = replace(self.base, vocabulary=vocabulary, eos_ids=eos_ids)
        tokenizer = replace(tokenizer, special_tokens=self.base.special_tokens | special)
        template = texts.get("chat_template.jinja") or _default_template(config.get("chat_template"))
        if template and template != self.base.template:
            if len(template) > MAX_TEMPLATE:
                raise AdapterError(
                    f"its chat template has {len(template)} characters, past the limit of {MAX_TEMPLATE}"
                )
            tokenizer = replace(tokenizer, template=template, template_is_trusted=False)
        defaults = self._spec.generation_config
        unused = [name for name in SAMPLING_FIELDS if generation.get(name, defaults.get(name)) != defaults.get(name)]
        return tokenizer, [f"its generation_config.json sets {unused}, which only requests can set"] if unused else []

    def _vocabulary(self, file: str | None, new_tokens: dict[int, dict[str, Any]]) -> Vocabulary:
        """Trainers save a copy of the tokenizer with each adapter, so equal ones are built once."""
        base = self.base.vocabulary
        if file is None and all(base.token_id(token["content"]) == id_ for id_, token in new_tokens.items()):
            return base
        key = text_digest({"file": file or "", "new": repr(new_tokens)})
        with self._lock:
            if key not in self._vocabularies:
                self._vocabularies[key] = self._build(file, new_tokens)
            self._vocabularies.move_to_end(key)
            if len(self._vocabularies) > CACHED_VOCABULARIES:
                self._vocabularies.popitem(last=False)
            return self._vocabularies[key]

    def _build(self, file: str | None, new_tokens: dict[int, dict[str, Any]]) -> Vocabulary:
        own_file, base_file = self._spec.folder / "tokenizer.json", self.base.vocabulary.backend.to_str()
        base_files = [base_file, *([own_file.read_text("utf-8")] if own_file.exists() else [])]
        if file is None or file in base_files:
            file = base_file
        fields = parse_json("tokenizer.json", file)
        known = {regex for text in base_files for regex in _regexes(parse_json("the model's tokenizer.json", text))}
        if foreign := set(_regexes(fields)) - known:
            # They would run in this process, on every prompt, with no way to stop them.
            raise UnsupportedAdapterError(
                f"its tokenizer.json has a regex that the model's lacks: {quoted(min(foreign))}"
            )
        try:
            backend = tokenizers.Tokenizer.from_str(file)
        except BaseException as error:  # A panic in Rust arrives as no Exception.
            raise AdapterError(f"its tokenizer.json cannot be loaded: {first_line(error)}") from None
        model_ids = {}
        for id_, token in sorted(new_tokens.items()):
            if backend.token_to_id(token["content"]) is None:
                flags = ("special", "lstrip", "rstrip", "single_word", "normalized")
                backend.add_tokens(
                    [tokenizers.AddedToken(token["content"], **{f: token[f] for f in flags if f in token})]
                )
            if (given := backend.token_to_id(token["content"])) is not None and given != id_:
                model_ids[given] = id_
        if not model_ids and backend.to_str() == base_file:
            return self.base.vocabulary
        return Vocabulary(backend, model_ids)


def _content(token: Any) -> str:
    content = token["content"] if isinstance(token, dict) else token
    if not isinstance(content, str):
        raise TypeError(f"the special token {quoted(token)} is not text")
    return content


def _default_template(template: Any) -> str | None:
    """A config has one template, or a list of named ones."""
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}["default"]
    if not isinstance(template, str | None):
        raise TypeError("chat_template is not text")
    return template


def _regexes(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        if isinstance(regex := node.get("Regex"), str):
            yield regex
        node = [value for key, value in node.items() if key != "model"]
    for child in node if isinstance(node, list) else ():
        yield from _regexes(child)
