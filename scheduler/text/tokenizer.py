"""The model's vocabulary, end-of-sequence ids and chat format, and an adapter's changes to them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from lorakeet.common.errors import AdapterError, StartupError, first_line, quoted
from lorakeet.loading.spec import ModelSpec, token_ids
from lorakeet.scheduler.chat.format import ChatFormat
from lorakeet.scheduler.chat.overrides import AUTO, Overrides
from lorakeet.scheduler.text.adapter_settings import AdapterSettings
from lorakeet.scheduler.text.adapter_vocabularies import AdapterVocabularies
from lorakeet.scheduler.text.loading import load_chat_template, load_tokenizer
from lorakeet.scheduler.text.vocabulary import Vocabulary, panics_as_errors

SAMPLING_FIELDS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


@dataclass(frozen=True)
class Tokenizer:
    """All that turns a prompt into ids and ids into a reply, for the base model or for one adapter."""

    vocabulary: Vocabulary
    eos_ids: frozenset[int]
    chat_format: ChatFormat


class AdapterTokenizer(NamedTuple):
    tokenizer: Tokenizer
    warnings: list[str]


class Tokenizers:
    """Loads the base model's tokenizer, and derives each adapter's from it."""

    def __init__(self, spec: ModelSpec, tool_call_format: str = AUTO, reasoning_format: str = AUTO) -> None:
        self.base = _load_base(spec, Overrides.named(tool_call_format, reasoning_format))
        self._spec = spec
        self._vocabularies = AdapterVocabularies(self.base.vocabulary, spec.folder)

    def for_adapter(self, texts: Mapping[str, str], vocab_size: int) -> AdapterTokenizer:
        """Applies an adapter's text files, given by name. `vocab_size` counts the rows that the adapter adds."""
        if texts:
            tokenizer, warnings = self._apply_files(texts)
        else:
            tokenizer = self.base
            warnings = []

        first_added_id = self._spec.architecture.vocab_size
        if vocab_size > first_added_id and not tokenizer.vocabulary.token_bytes(first_added_id):
            warnings.append(
                "its added ids decode to nothing, because no tokenizer.json or added_tokens.json names them"
            )
        warnings += self._warn_of_tokens_without_rows(tokenizer.vocabulary, vocab_size)
        return AdapterTokenizer(tokenizer, warnings)

    def _apply_files(self, texts: Mapping[str, str]) -> AdapterTokenizer:
        try:
            settings = AdapterSettings(texts)
            vocabulary = self._vocabularies.get(settings.tokenizer_json, settings.added_tokens())
            eos_ids = self.base.eos_ids | _own_eos_ids(settings, vocabulary)
            chat_format = self.base.chat_format.for_adapter(
                settings.chat_template(), settings.special_tokens(), settings.tool_template(), settings.chat_format
            )
        except AdapterError:
            raise
        except (TypeError, ValueError, KeyError, AttributeError, OverflowError) as error:
            raise AdapterError(f"its tokenizer files are malformed: {first_line(error)}") from error
        warnings = self._warn_of_sampling(settings.generation_config)
        return AdapterTokenizer(Tokenizer(vocabulary, eos_ids, chat_format), warnings)

    def _warn_of_tokens_without_rows(self, vocabulary: Vocabulary, vocab_size: int) -> list[str]:
        """PEFT does not notice that a multimodal model was resized, and so leaves its new rows unsaved."""
        own_ids = vocabulary.added_ids - self.base.vocabulary.added_ids
        without_rows = sorted(id_ for id_ in own_ids if id_ >= vocab_size)
        if not without_rows:
            return []
        return [
            f"its tokenizer adds the ids {quoted(without_rows)}, which have no embedding, so a prompt with one is "
            "refused; save it with save_embedding_layers=True"
        ]

    def _warn_of_sampling(self, generation_config: Mapping[str, Any]) -> list[str]:
        """An adapter's sampling settings are not applied, which matters where they differ from the model's."""
        ignored = []
        for name in SAMPLING_FIELDS:
            if name in generation_config and generation_config[name] != self._spec.generation_config.get(name):
                ignored.append(name)
        if not ignored:
            return []
        return [f"its generation_config.json sets {ignored}, which only requests can set"]


def _load_base(spec: ModelSpec, overrides: Overrides) -> Tokenizer:
    try:
        with panics_as_errors():
            loaded = load_tokenizer(spec)
        vocabulary = Vocabulary(loaded.backend)
        template = load_chat_template(loaded, spec)
    except Exception as error:  # transformers raises many kinds.
        raise StartupError(f"cannot load the tokenizer of {spec.name}: {first_line(error)}") from error
    if spec.architecture.vision:
        placeholder = spec.architecture.vision.tiling.tokens.placeholder
        if vocabulary.token_id(placeholder) is None:
            raise StartupError(f"cannot load the tokenizer of {spec.name}: it has no {placeholder} token")

    eos_ids = spec.eos_token_ids | _eos_token_ids(loaded.special_tokens, vocabulary)
    return Tokenizer(vocabulary, eos_ids, ChatFormat(template, loaded.special_tokens, loaded.tool_template, overrides))


def _own_eos_ids(settings: AdapterSettings, vocabulary: Vocabulary) -> frozenset[int]:
    """Returns the ids that end a reply according to an adapter's files."""
    eos_ids = token_ids(settings.generation_config.get("eos_token_id"))
    return eos_ids | _eos_token_ids(settings.special_tokens(), vocabulary)


def _eos_token_ids(special_tokens: Mapping[str, str], vocabulary: Vocabulary) -> frozenset[int]:
    if "eos_token" not in special_tokens:
        return frozenset()
    return token_ids(vocabulary.token_id(special_tokens["eos_token"]))
