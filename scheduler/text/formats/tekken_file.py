"""Mistral's tekken.json, with the ids of mistral-common's `Tekkenizer`."""

import base64
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from lorakeet.loading.config import read_json
from lorakeet.scheduler.text.formats import building
from lorakeet.scheduler.text.formats.building import LoadedTokenizer
from lorakeet.scheduler.text.formats.settings import read_settings
from lorakeet.scheduler.text.vocabulary import BYTE_OF_CHARACTER

ROLES = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}

# Files of these versions may leave out their control tokens, which are then the following.
EARLY_VERSIONS = ("v1", "v2", "v3", "v7")
EARLY_CONTROL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]"),
    *("[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]"),
    *("[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]"),
    *("[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)


def load(file: Path) -> LoadedTokenizer:
    tekken = read_json(file, required=True)
    try:
        control_tokens = _control_tokens(tekken)
        words = _words(tekken)
        pattern = tekken["config"]["pattern"]
    except KeyError as error:
        raise ValueError(f"{file.name} lacks {error}") from error

    ids = building.number_tokens(control_tokens + words)
    merges = building.merges_by_score({word: -rank for rank, word in enumerate(words)})
    backend = building.byte_level_backend(ids, merges, [pattern], whole_words_first=True)
    backend.add_tokens([AddedToken(token, special=True, normalized=False) for token in control_tokens])
    building.surround_texts(backend, ROLES["bos_token"], None)

    special_tokens = {role: token for role, token in ROLES.items() if token in control_tokens}
    return LoadedTokenizer(backend, special_tokens, _chat_template(file.parent))


def _control_tokens(tekken: dict[str, Any]) -> list[str]:
    """Returns the tokens that have the first ids. Those that the file does not name are numbered."""
    config = tekken["config"]
    if tekken.get("special_tokens") is not None:
        named = {token["rank"]: token["token_str"] for token in tekken["special_tokens"]}
    elif config["version"] in EARLY_VERSIONS:
        named = dict(enumerate(EARLY_CONTROL_TOKENS))
    else:
        raise ValueError(f"a tekken.json of version {config['version']} must list its special_tokens")

    ids = range(config["default_num_special_tokens"])
    if not all(id_ in ids for id_ in named):
        raise ValueError(f"its special tokens do not fit its default_num_special_tokens of {len(ids)}")
    return [named.get(id_, f"<SPECIAL_{id_}>") for id_ in ids]


def _words(tekken: dict[str, Any]) -> list[str]:
    """Returns the ordinary tokens in the byte-level alphabet. A file lists more than its model has."""
    config = tekken["config"]
    count = config["default_vocab_size"] - config["default_num_special_tokens"]
    entries = tekken["vocab"][:count]
    if len(entries) != count or any(entry["rank"] != rank for rank, entry in enumerate(entries)):
        raise ValueError(f"its vocab does not start with the first {count} ranks in order")
    alphabet = {byte: character for character, byte in BYTE_OF_CHARACTER.items()}
    return [base64.b64decode(entry["token_bytes"]).decode("latin-1").translate(alphabet) for entry in entries]


def _chat_template(folder: Path) -> str | None:
    return read_settings(folder).chat_template() or read_json(folder / "chat_template.json").get("chat_template")
