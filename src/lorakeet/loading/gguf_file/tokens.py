"""A GGUF file's tokens, and the roles that llama.cpp gives them by the metadata or by their spelling."""

from pathlib import Path
from typing import Any

from gguf import TokenType

from lorakeet.loading.gguf_file.header import read_header, read_list

SENTENCEPIECE = "llama"  # GGUF's name for that kind of tokenizer
SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}

END_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
END_SPELLINGS = {
    "</s>",
    "<EOT>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "<turn|>",
    "<|call|>",
    "<|calls|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|eot|>",
    "<|flush|>",
    "<|ifm|im_end|>",
    "<|im_end|>",
    "<|return|>",
    "<|tool_response>",
    "<\uff5cend▁of▁sentence\uff5c>",
    "[EOS]",
    "[EOT]",
    "[e~[",
    "_<EOT>",
}
# A spelling ends nothing in a vocabulary that also has all of one of these sets.
NOT_AN_END_BESIDE = {
    "<|end|>": [{"<|return|>", "<|call|>"}, {"<|return|>", "<|calls|>"}, {"<|flush|>", "<|calls|>"}],
    "</s>": [{"<|tool_response>"}, {'<rfl:parameter name="'}],
}
PLAIN_TEXT_IF_NO_END = "</s>"
# The markers for filling in the middle, where the metadata does not give their ids.
MARKER_SPELLINGS = {
    "fim_pre": (
        *("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<\uff5cfim▁begin\uff5c>"),
        *("<PRE>", "▁<PRE>", "<|code_prefix|>", "<|prefix|>"),
    ),
    "fim_suf": (
        *("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<\uff5cfim▁hole\uff5c>"),
        *("<SUF>", "▁<SUF>", "<|code_suffix|>", "<|suffix|>"),
    ),
    "fim_mid": (
        *("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<\uff5cfim▁end\uff5c>"),
        *("<MID>", "▁<MID>", "<|code_middle|>", "<|middle|>"),
    ),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
OLDER_ROLE_NAMES = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}


class Tokens:
    """The tokens of one file, of which there are none if it holds no tokenizer."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._fields = read_header(path).fields
        spellings = read_list(path, "tokenizer.ggml.tokens", str)
        self.spellings: list[str] = [spelling or f"[EMPTY_{id_}]" for id_, spelling in enumerate(spellings)]
        self._ids = {spelling: id_ for id_, spelling in enumerate(self.spellings)}

    def id_of(self, role: str) -> int | None:
        """Returns the id that has a role, such as "bos"."""
        id_ = self._stated_id(role)
        if id_ is not None:
            return id_
        if self._fields.get("tokenizer.ggml.model") == SENTENCEPIECE and role in SENTENCEPIECE_IDS:
            return self._if_a_token(SENTENCEPIECE_IDS[role])
        return self._spelled_id(role)

    def end_ids(self) -> set[int]:
        """Returns the ids that end a reply."""
        by_role = {self.id_of(role) for role in END_ROLES}
        return self._spelled_end_ids() | {id_ for id_ in by_role if id_ is not None}

    def types(self) -> list[int]:
        """Returns each token's `TokenType`. Converters often miss that an end or a marker is a control token."""
        types = self._one_for_each("tokenizer.ggml.token_type", int, TokenType.NORMAL)
        for id_ in self._spelled_end_ids():
            types[id_] = TokenType.CONTROL
        for id_ in self.end_ids():
            if id_ < len(types) and types[id_] == TokenType.USER_DEFINED:
                types[id_] = TokenType.CONTROL
        if PLAIN_TEXT_IF_NO_END in self._ids and self._ids[PLAIN_TEXT_IF_NO_END] not in self.end_ids():
            types[self._ids[PLAIN_TEXT_IF_NO_END]] = TokenType.NORMAL
        for role in MARKER_SPELLINGS:
            marker_id = self._spelled_id(role)
            if marker_id is not None and self._stated_id(role) is None:
                types[marker_id] = TokenType.CONTROL
        return types

    def scores(self) -> list[float]:
        return self._one_for_each("tokenizer.ggml.scores", (int, float), 0.0)

    def _one_for_each(self, name: str, item_type: type | tuple[type, ...], default: Any) -> list[Any]:
        count = len(self.spellings)
        items = read_list(self._path, name, item_type) or [default] * count
        if len(items) < count:
            raise ValueError(f"its {name} has {len(items)} items for {count} tokens")
        return items[:count]

    def _stated_id(self, role: str) -> int | None:
        name = f"tokenizer.ggml.{role}_token_id"
        if name not in self._fields and role in OLDER_ROLE_NAMES:
            return self._stated_id(OLDER_ROLE_NAMES[role])
        id_ = self._fields.get(name)
        if id_ is None:
            return None
        if not isinstance(id_, int):
            raise ValueError(f"its {name} is not a token id")
        return self._if_a_token(id_)

    def _if_a_token(self, id_: int) -> int | None:
        """Converters write an id outside the vocabulary for a role that no token has."""
        if id_ < 0 or (self.spellings and id_ >= len(self.spellings)):
            return None
        return id_

    def _spelled_id(self, role: str) -> int | None:
        for spelling in MARKER_SPELLINGS.get(role, ()):
            if spelling in self._ids:
                return self._ids[spelling]
        return None

    def _spelled_end_ids(self) -> set[int]:
        ends = END_SPELLINGS & self._ids.keys()
        for spelling, signs in NOT_AN_END_BESIDE.items():
            if any(sign <= self._ids.keys() for sign in signs):
                ends.discard(spelling)
        return {self._ids[spelling] for spelling in ends}
