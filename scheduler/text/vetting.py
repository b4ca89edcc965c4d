"""Decides whether an adapter's tokenizer is safe to run in the scheduler, where nothing can stop it.

This runs in the sandbox, since even loading a tokenizer can panic or fill the memory. What the model's own tokenizer
does is the operator's choice, and is allowed.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypedDict

import tokenizers

from lorakeet.common.errors import first_line, quoted
from lorakeet.scheduler.text.added_tokens import add_tokens
from lorakeet.scheduler.text.growth import Step, worst_growth
from lorakeet.scheduler.text.known_regexes import KNOWN_REGEXES

MAX_GROWTH = 8
MAX_NEW_STEPS = 16
MAX_TOKEN_LENGTH = 512  # characters
MAX_AFFIX_LENGTH = 8  # characters that the model puts before or after each piece of a word
MAX_WORD_LENGTH = 256  # WordPiece's time for a word grows with its cube.
MAX_FRAMING_TOKENS = 64  # that the post-processor puts around a text

# A Sequence names its list of steps after its stage.
STEP_LISTS = {"normalizer": "normalizers", "pre_tokenizer": "pretokenizers", "decoder": "decoders"}
ENCODING = ("normalizer", "pre_tokenizer")
DECODING = ("decoder",)

MIXED_TEXT = " The café's 1,234.5 owls\t\r\n\n  <b>飛ぶ</b> \U0001f99c e\u0301 \ufb01 \0 "
RUNS = " \na1."  # Time that grows with the square of a run's length shows on a long one.
RUN_LENGTH = 1 << 14


class Baseline(TypedDict):
    """What the model's tokenizer has."""

    steps: dict[str, list[Step]]  # by stage
    regexes: list[str]  # also those of its file, which transformers may have replaced
    longest_token: int


def baseline_of(backend: tokenizers.Tokenizer, saved_forms: list[str]) -> Baseline:
    """Describes the model's tokenizer. The first of its saved forms is the backend's own."""
    forms = [_steps_by_stage(json.loads(form)) for form in saved_forms]
    regexes = set().union(*map(_regexes, forms))
    return Baseline(steps=forms[0], regexes=sorted(regexes), longest_token=max(map(len, backend.get_vocab())))


def vet(tokenizer_json: str, added_tokens: list[tuple[int, dict[str, Any]]], baseline: Baseline) -> str | None:
    """Returns a regex that is neither the model's nor known to be safe, if there is one. Raises for other dangers."""
    backend = _load(tokenizer_json)
    add_tokens(backend, dict(added_tokens))
    saved = json.loads(backend.to_str())  # The library accepts many spellings of a step, and writes one.
    steps = _steps_by_stage(saved)
    new_regexes = _regexes(steps) - set(baseline["regexes"]) - KNOWN_REGEXES
    if new_regexes:
        return min(new_regexes)

    _check_steps(ENCODING, steps, baseline)
    _check_steps(DECODING, steps, baseline)
    _check_model(saved["model"])
    _check_tokens(backend, baseline)
    if steps["decoder"] != baseline["steps"]["decoder"]:
        _try_decoding(backend)
    _try_encoding(backend)
    return None


def _load(tokenizer_json: str) -> tokenizers.Tokenizer:
    try:
        backend = tokenizers.Tokenizer.from_str(tokenizer_json)
    except BaseException as error:  # A panic in Rust is not an Exception.
        raise ValueError(f"its tokenizer.json cannot be loaded: {first_line(error)}") from None
    backend.no_truncation()  # as in a Vocabulary
    backend.no_padding()
    return backend


def _steps_by_stage(saved: dict[str, Any]) -> dict[str, list[Step]]:
    return {stage: list(_flatten(saved.get(stage), list_name)) for stage, list_name in STEP_LISTS.items()}


def _flatten(step: Step | None, list_name: str) -> Iterator[Step]:
    if step is None:
        return
    if list_name not in step:
        yield step
    for inner in step.get(list_name, ()):
        yield from _flatten(inner, list_name)


def _regexes(steps: dict[str, list[Step]]) -> set[str]:
    patterns = [step.get("pattern", {}) for stage in steps.values() for step in stage]
    return {pattern["Regex"] for pattern in patterns if "Regex" in pattern}


def _check_steps(stages: tuple[str, ...], steps: dict[str, list[Step]], baseline: Baseline) -> None:
    """Checks stages that run one after the other."""
    own = [step for stage in stages for step in steps[stage]]
    models = [step for stage in stages for step in baseline["steps"][stage]]
    names = " and ".join(stages)
    max_steps = len(models) + MAX_NEW_STEPS
    if len(own) > max_steps:
        raise ValueError(f"it has {len(own)} steps in its {names}, past the limit of {max_steps}")
    growth = worst_growth(own)
    max_growth = max(MAX_GROWTH, worst_growth(models))
    if growth > max_growth:
        raise ValueError(f"its {names} can make a text {growth:.0f} times as long, past the limit of {max_growth:.0f}")


def _check_model(model: dict[str, Any]) -> None:
    for field in ("continuing_subword_prefix", "end_of_word_suffix"):
        if len(model.get(field) or "") > MAX_AFFIX_LENGTH:
            raise ValueError(f"its {field} is past the limit of {MAX_AFFIX_LENGTH} characters")
    if model.get("max_input_chars_per_word", 0) > MAX_WORD_LENGTH:
        raise ValueError(f"its max_input_chars_per_word is past the limit of {MAX_WORD_LENGTH}")


def _check_tokens(backend: tokenizers.Tokenizer, baseline: Baseline) -> None:
    max_length = max(MAX_TOKEN_LENGTH, baseline["longest_token"])
    longest = max(backend.get_vocab(), key=len, default="")
    if len(longest) > max_length:
        raise ValueError(f"it has a token of {len(longest)} characters, past the limit of {max_length}")

    for token in backend.get_added_tokens_decoder().values():
        text = token.content
        if token.normalized and backend.normalizer:
            text = backend.normalizer.normalize_str(text)
        if not text:
            raise ValueError(f"its normalizer leaves nothing of the added token {quoted(token.content)}")
        # In a run of spaces, each match of such a token would scan the whole run.
        if text.isspace() and (token.lstrip or token.rstrip):
            raise ValueError(f"its added token {quoted(token.content)} is white space, and sets lstrip or rstrip")


def _try_encoding(backend: tokenizers.Tokenizer) -> None:
    """Leaves the backend without its post-processor."""
    texts = ["", "the a", *MIXED_TEXT, MIXED_TEXT, *(character * RUN_LENGTH for character in RUNS)]
    framed_counts = [_count_tokens(backend, text) for text in texts]
    backend.post_processor = tokenizers.processors.Sequence([])
    for text, framed_count in zip(texts, framed_counts, strict=True):
        if framed_count > _count_tokens(backend, text) + MAX_FRAMING_TOKENS:
            raise ValueError(f"its post_processor adds more tokens to a text than the limit of {MAX_FRAMING_TOKENS}")


def _count_tokens(backend: tokenizers.Tokenizer, text: str) -> int:
    """A panic or a limit ends the trial. An ordinary error is harmless, and goes to the request that causes it."""
    try:
        return max(len(backend.encode(text, add_special_tokens=special)) for special in (True, False))
    except Exception:
        return 0


def _try_decoding(backend: tokenizers.Tokenizer) -> None:
    """A Vocabulary decodes a token after a word, and that word alone."""
    with suppress(Exception):
        word = backend.encode("the a", add_special_tokens=False).ids[:1]
        backend.decode(word)
        for id_ in backend.get_vocab().values():
            backend.decode([*word, id_])
