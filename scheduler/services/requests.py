"""Checks a GenerateRequest or an EmbedRequest, and turns it into the planner's request."""

import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lorakeet.common.config import Limits
from lorakeet.common.errors import InvalidArgumentError, quoted
from lorakeet.link.plan import Pooling, Sampling
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.adapters.residency.staging import Lease
from lorakeet.scheduler.inputs.inputs import Input, check_length
from lorakeet.scheduler.policy.request import Request
from lorakeet.scheduler.text.prompts import check_ids

MAX_LOGPROBS = 256
MAX_BLEND = 16
MAX_INPUTS = 2048
RANGES: dict[str, tuple[Callable[[float], bool], str]] = {
    "temperature": (lambda value: value >= 0, "0 or more"),
    "top_p": (lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "top_k": (lambda value: value >= 0, "0 or more"),
    "min_p": (lambda value: 0 <= value <= 1, "from 0 to 1"),
    "repetition_penalty": (lambda value: value > 0, "above 0"),
    "presence_penalty": (math.isfinite, "of either sign"),
    "frequency_penalty": (math.isfinite, "of either sign"),
}


def sampling_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {name: generation_config[name] for name in RANGES if generation_config.get(name) is not None}
    if defaults.get("top_k") == -1:  # Another way to write "all".
        del defaults["top_k"]
    _check_ranges(defaults, "generation_config.json's ")
    return {"temperature": 1.0} | defaults


def check_fields(message: pb.GenerateRequest, limits: Limits) -> None:
    """All that needs neither the adapter nor the tokens."""
    stopping = message.stopping
    _check_text(message.prompt)
    if message.prompt_logprobs and message.prompt.HasField("embeddings"):
        raise InvalidArgumentError("prompt_logprobs needs a prompt of tokens, and this one is given as embeddings")
    _check_ranges(_given(message.sampling), "sampling.")
    if any(math.isnan(bias) or bias == math.inf for bias in message.sampling.logit_bias.values()):
        raise InvalidArgumentError("sampling.logit_bias must not hold NaN or positive infinity")
    if message.logprobs > MAX_LOGPROBS:
        raise InvalidArgumentError(f"logprobs is {message.logprobs}, past the limit of {MAX_LOGPROBS} alternatives")
    most, longest = limits.max_stops, limits.max_stop_length
    if len(stopping.stop) > most or not all(0 < len(stop) <= longest for stop in stopping.stop):
        raise InvalidArgumentError(
            f"stopping.stop takes up to {most} stop strings (--max-stops), "
            f"each of 1 to {longest} characters (--max-stop-length)"
        )
    if stopping.HasField("max_tokens"):
        if stopping.max_tokens == 0 and not message.prompt_logprobs:
            raise InvalidArgumentError("stopping.max_tokens is 0, which asks for nothing unless prompt_logprobs is set")
        if stopping.min_tokens > stopping.max_tokens:
            raise InvalidArgumentError(
                f"stopping.min_tokens, {stopping.min_tokens}, is above max_tokens, {stopping.max_tokens}"
            )
    _check_blend(message)


def check_embed_fields(message: pb.EmbedRequest) -> None:
    if not 0 < len(message.inputs) <= MAX_INPUTS:
        raise InvalidArgumentError(f"inputs has {len(message.inputs)} prompts, and takes from 1 to {MAX_INPUTS}")
    if message.pooling not in pb.Pooling.values():
        raise InvalidArgumentError(f"pooling is {message.pooling}, which is not a kind of pooling")
    for prompt in message.inputs:
        _check_text(prompt)
    _check_blend(message)


def _check_text(prompt: pb.Prompt) -> None:
    if prompt.HasField("text") and not prompt.text and not prompt.images:
        raise InvalidArgumentError("the prompt is empty: it has no text")


def _check_blend(message: pb.GenerateRequest | pb.EmbedRequest) -> None:
    if message.blend and message.adapter:
        raise InvalidArgumentError("give adapter or blend, not both")
    if len(message.blend) > MAX_BLEND:
        raise InvalidArgumentError(f"blend has {len(message.blend)} adapters, past the limit of {MAX_BLEND}")
    for part in message.blend:
        if not part.name or not abs(part.weight) <= 1e6:
            raise InvalidArgumentError(
                f"blend needs a name and a finite weight within 1e6: {quoted(part.name)}, {part.weight}"
            )


def build_request(
    message: pb.GenerateRequest,
    prompt: Input,
    lease: Lease | None,
    *,
    vocab_size: int,
    eos_ids: frozenset[int],
    max_context: int,
    defaults: Mapping[str, Any],
) -> Request:
    stopping, given = message.stopping, message.sampling
    wanted = stopping.max_tokens if stopping.HasField("max_tokens") else max_context
    check_length(len(prompt.tokens), max_context, output=min(1, wanted))
    check_ids("stopping.stop_token_ids", stopping.stop_token_ids, vocab_size)
    check_ids("sampling.logit_bias", list(given.logit_bias), vocab_size)
    stop_ids = set(stopping.stop_token_ids)
    if not stopping.ignore_eos:
        stop_ids |= {token for token in eos_ids if 0 <= token < vocab_size}
    if stopping.min_tokens and len(stop_ids) == vocab_size:
        raise InvalidArgumentError("stopping.min_tokens cannot be reached, because every token is a stop token")
    sampling = Sampling(
        **{**defaults, **_given(given)},
        seed=given.seed if given.HasField("seed") else secrets.randbits(64),
        logit_bias=dict(given.logit_bias),
        min_tokens=stopping.min_tokens,
        stop_token_ids=frozenset(stop_ids),
        logprobs=message.logprobs if message.HasField("logprobs") else None,
    )
    request = _request(prompt, min(wanted, max_context - len(prompt.tokens)), sampling, lease)
    request.score_prompt = message.prompt_logprobs
    return request


def build_embedding(prompt: Input, lease: Lease | None, pooling: Pooling, max_context: int) -> Request:
    check_length(len(prompt.tokens), max_context)
    request = _request(prompt, 0, Sampling(), lease)
    request.pooling = pooling
    return request


def _request(prompt: Input, max_tokens: int, sampling: Sampling, lease: Lease | None) -> Request:
    request = Request(prompt.tokens, max_tokens, sampling, tiles=prompt.tiles, embeddings=prompt.embeddings)
    request.salt = prompt.salt
    if lease and lease.profile.invocation_tokens and prompt.embeddings:
        raise InvalidArgumentError("an aLoRA adapter looks for its invocation in tokens, and this prompt is embeddings")
    if lease and (start := _activation(prompt.tokens, lease.profile.invocation_tokens)) is not None:
        request.adapter, request.adapter_from = lease.adapter, start
    return request


def _activation(prompt: list[int], invocation: Sequence[int]) -> int | None:
    """Where the adapter starts: at 0, or for aLoRA at its last invocation, if there is one."""
    if not invocation:
        return 0
    wanted = list(invocation)
    starts = reversed(range(len(prompt) - len(wanted) + 1))
    return next((at for at in starts if prompt[at] == wanted[0] and prompt[at : at + len(wanted)] == wanted), None)


def _given(sampling: pb.Sampling) -> dict[str, Any]:
    return {field.name: value for field, value in sampling.ListFields() if field.name in RANGES}


def _check_ranges(values: Mapping[str, Any], prefix: str) -> None:
    for name, value in values.items():
        allowed, description = RANGES[name]
        if not (isinstance(value, int | float) and math.isfinite(value) and allowed(value)):
            raise InvalidArgumentError(f"{prefix}{name} is {value!r}, but must be a finite number, {description}")
