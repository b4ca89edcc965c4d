"""The steps that several formats share in building a tokenizer of the `tokenizers` library."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import tokenizers
from tokenizers import Regex, decoders, pre_tokenizers, processors

from lorakeet.common.errors import quoted

SPACE_MARK = "▁"  # SentencePiece's spelling of a space

Merge = tuple[str, str]


@dataclass(frozen=True)
class LoadedTokenizer:
    backend: tokenizers.Tokenizer
    special_tokens: Mapping[str, str]  # by role, such as bos_token
    chat_template: str | None
    tool_template: str | None = None


def number_tokens(spellings: Sequence[str]) -> dict[str, int]:
    ids: dict[str, int] = {}
    for id_, spelling in enumerate(spellings):
        if spelling in ids:
            raise ValueError(f"its tokens {ids[spelling]} and {id_} are both {quoted(spelling)}")
        ids[spelling] = id_
    return ids


def merges_by_score(scores: Mapping[str, float]) -> list[Merge]:
    """SentencePiece and tiktoken list no merges: they join the neighbours that make the token with the best score.

    Of equal scores they take the leftmost, which a list cannot say. That matters in a run of one character, where the
    leftmost pair is the one whose left part has grown longest.
    """
    ranked = []
    for position, (token, score) in enumerate(scores.items()):
        # All runs of spaces have one score, so they compete as if they were one token.
        order = position if token.strip(SPACE_MARK) else len(scores)
        for cut in range(1, len(token)):
            left = token[:cut]
            if left in scores and token[cut:] in scores:
                ranked.append((-score, order, -cut, left, token[cut:]))
    ranked.sort()
    return [(left, right) for _, _, _, left, right in ranked]


def byte_level_backend(
    ids: dict[str, int], merges: list[Merge], patterns: Iterable[str], whole_words_first: bool
) -> tokenizers.Tokenizer:
    """Each pattern further splits the words that those before it left."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, ignore_merges=whole_words_first))
    to_alphabet = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*map(split_at, patterns), to_alphabet])
    backend.decoder = decoders.ByteLevel()
    return backend


def space_adders(where: str, where_missing: str = "never") -> list[pre_tokenizers.PreTokenizer]:
    """Returns steps that add a space mark before a text whose own spaces are marked, even if it starts with one.

    Each argument is "first" for the text's start, "always" for after each added token too, or "never".
    Metaspace adds nothing before its own character, so one adds a plain space and the next marks it.
    """
    return [
        pre_tokenizers.Metaspace(" ", prepend_scheme=where, split=False),
        pre_tokenizers.Metaspace(SPACE_MARK, prepend_scheme=where_missing, split=False),
    ]


def space_mark_decoder(drops_first_space: bool, verbatim: Iterable[str] = ()) -> decoders.Decoder:
    """Decodes SentencePiece's tokens. In those of `verbatim`, the space mark stands for itself."""
    marks: str | Regex = SPACE_MARK
    keeping_marks = [token for token in verbatim if SPACE_MARK in token]
    if keeping_marks:
        start_of_another_token = rf"\A(?!{any_of(keeping_marks)}\z)"
        after_a_mark = r"\G(?!\A)"
        marks = Regex(rf"(?:{start_of_another_token}|{after_a_mark})[^{SPACE_MARK}]*\K{SPACE_MARK}")
    steps = [decoders.Replace(marks, " "), decoders.ByteFallback(), decoders.Fuse()]
    if drops_first_space:
        steps.append(decoders.Strip(" ", left=1))
    return decoders.Sequence(steps)


def split_at(pattern: str) -> pre_tokenizers.PreTokenizer:
    return pre_tokenizers.Split(Regex(pattern), "isolated")


def any_of(texts: Iterable[str]) -> str:
    """Returns a pattern that matches the longest of the texts that it can."""
    longest_first = sorted(texts, key=len, reverse=True)
    return f"(?:{'|'.join(map(re.escape, longest_first))})"


def surround_texts(backend: tokenizers.Tokenizer, first: str | None, last: str | None) -> None:
    """Has the backend put one token before each text and one after it, where they are given."""
    template = ["$A"]
    if first is not None:
        template.insert(0, "first")
    if last is not None:
        template.append("last")
    # A template has a syntax of its own, so it names the tokens and does not spell them.
    named_tokens = []
    for name, token in (("first", first), ("last", last)):
        if token is None:
            continue
        id_ = backend.token_to_id(token)
        if id_ is None:
            raise ValueError(f"it has no token {quoted(token)} to add to each text")
        named_tokens.append({"id": name, "ids": [id_], "tokens": [token]})
    backend.post_processor = processors.TemplateProcessing(single=template, special_tokens=named_tokens)
