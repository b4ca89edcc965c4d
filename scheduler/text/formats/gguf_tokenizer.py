"""The tokenizer inside a GGUF file, with llama.cpp's ids."""

import logging
from pathlib import Path
from typing import Any

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, normalizers, pre_tokenizers

from lorakeet.common.errors import quoted
from lorakeet.loading.gguf_file import SENTENCEPIECE, Tokens, read_header, read_list
from lorakeet.scheduler.text.formats import building
from lorakeet.scheduler.text.formats.building import SPACE_MARK, LoadedTokenizer, Merge
from lorakeet.scheduler.text.formats.gguf_splitting import BY_LINES, LINE_ENDS, RULES, Rules
from lorakeet.scheduler.text.formats.settings import read_settings

log = logging.getLogger(__name__)

BYTE_LEVEL = "gpt2"  # GGUF's name for that kind of tokenizer
ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
CONTROL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
REMEDY = "put the model's tokenizer.json beside it"

# In a model with one of these in its name, a token takes the white space after it, but for the few below.
PHI_3_NAMES = ("phi-3", "phi3")
PHI_3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")


def load(file: Path) -> LoadedTokenizer:
    fields = read_header(file).fields
    tokens = Tokens(file)
    if not tokens.spellings:
        raise FileNotFoundError(f"{file.name} holds no tokenizer; put a tokenizer.json beside it")
    types = tokens.types()
    ids = building.number_tokens(_without_padding(tokens.spellings, types))
    added_tokens = _added_tokens(tokens.spellings, types, model_name=str(fields.get("general.name", "")))
    special_tokens = _special_tokens(tokens)

    kind = _kind(fields)
    if kind == SENTENCEPIECE:
        backend = _sentencepiece_backend(ids, tokens, types, special_tokens.get("unk_token"))
        _mark_spaces(backend, added_tokens, adds_space=_flag(fields, "add_space_prefix", default=True))
        adds_bos = _flag(fields, "add_bos_token", default=True)
    elif kind == BY_LINES:
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, _read_merges(file), byte_fallback=True))
        _mark_spaces(backend, added_tokens, adds_space=False)
        backend.pre_tokenizer = building.split_at(LINE_ENDS)
        adds_bos = True  # Early files wrongly say false, so llama.cpp does not ask.
    elif kind == BYTE_LEVEL:
        rules = _splitting_rules(fields)
        backend = building.byte_level_backend(ids, _read_merges(file), rules.patterns, rules.whole_words_first)
        adds_bos = _flag(fields, "add_bos_token", default=rules.adds_bos)
    else:
        raise ValueError(f"its tokenizer.ggml.model is {quoted(kind)}, which is not supported; {REMEDY}")
    backend.add_tokens(added_tokens)

    first = special_tokens.get("bos_token") if adds_bos else None
    last = special_tokens.get("eos_token") if _flag(fields, "add_eos_token", default=False) else None
    building.surround_texts(backend, first, last)
    template = _template(fields, "tokenizer.chat_template") or read_settings(file.parent).chat_template()
    return LoadedTokenizer(backend, special_tokens, template, _template(fields, "tokenizer.chat_template.tool_use"))


def _kind(fields: dict[str, Any]) -> Any:
    kind = fields.get("tokenizer.ggml.model")
    if kind == BYTE_LEVEL and fields.get("tokenizer.ggml.pre") == BY_LINES:
        return BY_LINES
    return kind


def _without_padding(spellings: list[str], types: list[int]) -> list[str]:
    """Converters make up a token for each spare embedding row, which stands for no text."""
    count = len(spellings)
    while count and types[count - 1] == TokenType.UNUSED:
        count -= 1
    return spellings[:count]


def _added_tokens(spellings: list[str], types: list[int], model_name: str) -> list[AddedToken]:
    """Returns the tokens that are found in a text by their exact spelling, before it is split."""
    is_phi_3 = any(name in model_name.lower() for name in PHI_3_NAMES)
    added_tokens = []
    for spelling, token_type in zip(spellings, types, strict=True):
        is_control = token_type in CONTROL_TYPES
        if is_control or token_type == TokenType.USER_DEFINED:
            takes_spaces = is_phi_3 and spelling not in PHI_3_UNSTRIPPED
            added_tokens.append(AddedToken(spelling, special=is_control, normalized=False, rstrip=takes_spaces))
    return added_tokens


def _special_tokens(tokens: Tokens) -> dict[str, str]:
    ids = {role: tokens.id_of(gguf_role) for role, gguf_role in ROLES.items()}
    return {role: tokens.spellings[id_] for role, id_ in ids.items() if id_ is not None}


def _sentencepiece_backend(
    ids: dict[str, int], tokens: Tokens, types: list[int], unknown: str | None
) -> tokenizers.Tokenizer:
    scores = tokens.scores()
    ordinary_scores = {spelling: scores[id_] for spelling, id_ in ids.items() if types[id_] == TokenType.NORMAL}
    merges = building.merges_by_score(ordinary_scores)
    return tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, unk_token=unknown, byte_fallback=True))


def _mark_spaces(backend: tokenizers.Tokenizer, added_tokens: list[AddedToken], adds_space: bool) -> None:
    """The space is added at the start, and again after each added token."""
    backend.normalizer = normalizers.Replace(" ", SPACE_MARK)
    if adds_space:
        backend.pre_tokenizer = pre_tokenizers.Sequence(building.space_adders("always"))
    backend.decoder = building.space_mark_decoder(adds_space, verbatim=[token.content for token in added_tokens])


def _splitting_rules(fields: dict[str, Any]) -> Rules:
    name = fields.get("tokenizer.ggml.pre")
    if not name:
        log.warning("The GGUF file names no pre-tokenizer, so it gets llama.cpp's default. To be sure, %s.", REMEDY)
        return RULES["default"]
    if not isinstance(name, str) or name not in RULES:
        raise ValueError(f"its pre-tokenizer, tokenizer.ggml.pre, is {quoted(name)}, which is not supported; {REMEDY}")
    return RULES[name]


def _read_merges(file: Path) -> list[Merge]:
    if "tokenizer.ggml.merges" not in read_header(file):
        raise ValueError(f"it has no tokenizer.ggml.merges; {REMEDY}")
    merges = []
    for merge in dict.fromkeys(read_list(file, "tokenizer.ggml.merges", str)):  # A repeated merge keeps its first rank.
        left, _, right = merge.partition(" ")
        merges.append((left, right))
    return merges


def _flag(fields: dict[str, Any], name: str, default: bool) -> bool:
    value = fields.get(f"tokenizer.ggml.{name}", default)
    if not isinstance(value, bool):
        raise ValueError(f"its tokenizer.ggml.{name} is not true or false")
    return value


def _template(fields: dict[str, Any], key: str) -> str | None:
    template = fields.get(key)
    if not isinstance(template, str | None):
        raise ValueError(f"its {key} is not text")
    return template
