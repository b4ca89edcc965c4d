"""Builds the planner's request from a GenerateRequest, or from one input of an EmbedRequest."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from lorakeet.common.errors import InvalidArgumentError
from lorakeet.link.plan import Pooling, Sampling
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.adapters.residency.interface import Lease
from lorakeet.scheduler.inputs.inputs import Input
from lorakeet.scheduler.inputs.lengths import check_length
from lorakeet.scheduler.policy.request import Request
from lorakeet.scheduler.services.resuming import fast_forward
from lorakeet.scheduler.services.validation import sampling_overrides
from lorakeet.scheduler.text.vocabulary import check_ids


def build_generate_request(
    message: pb.GenerateRequest,
    prompt: Input,
    lease: Lease | None,
    *,
    vocab_size: int,
    eos_ids: frozenset[int],
    max_context: int,
    defaults: Mapping[str, Any],
) -> Request:
    max_tokens = _max_tokens(message.stopping, prompt_length=len(prompt.tokens), max_context=max_context)
    check_ids("stopping.stop_token_ids", message.stopping.stop_token_ids, vocab_size)
    check_ids("sampling.logit_bias", list(message.sampling.logit_bias), vocab_size)
    stop_token_ids = _stop_token_ids(message.stopping, eos_ids, vocab_size)
    sampling = _sampling(message, stop_token_ids, defaults)
    request = _build_request(prompt, lease, max_tokens, sampling)
    request.score_prompt = message.prompt_logprobs
    if message.HasField("resume"):
        fast_forward(request, message.resume, vocab_size)
    return request


def build_embed_request(prompt: Input, lease: Lease | None, pooling: Pooling, max_context: int) -> Request:
    check_length(len(prompt.tokens), max_context)
    request = _build_request(prompt, lease, max_tokens=0, sampling=Sampling())
    request.pooling = pooling
    return request


def _max_tokens(stopping: pb.Stopping, prompt_length: int, max_context: int) -> int:
    """Cuts the output to the room that the prompt leaves. If any output is wanted, at least one token must fit."""
    wanted = stopping.max_tokens if stopping.HasField("max_tokens") else max_context
    check_length(prompt_length, max_context, output=min(1, wanted))
    return min(wanted, max_context - prompt_length)


def _stop_token_ids(stopping: pb.Stopping, eos_ids: frozenset[int], vocab_size: int) -> frozenset[int]:
    stop_token_ids = set(stopping.stop_token_ids)
    if not stopping.ignore_eos:
        stop_token_ids.update(token for token in eos_ids if 0 <= token < vocab_size)
    if stopping.min_tokens and len(stop_token_ids) == vocab_size:
        raise InvalidArgumentError("stopping.min_tokens cannot be reached, because every token is a stop token")
    return frozenset(stop_token_ids)


def _sampling(message: pb.GenerateRequest, stop_token_ids: frozenset[int], defaults: Mapping[str, Any]) -> Sampling:
    given = message.sampling
    settings = {**defaults, **sampling_overrides(given)}
    if message.HasField("processed_logprobs"):
        settings["processed_logprobs"] = message.processed_logprobs
    logprobs = message.logprobs if message.HasField("logprobs") else None
    return Sampling(
        seed=_seed(message),
        logit_bias=dict(given.logit_bias),
        min_tokens=message.stopping.min_tokens,
        stop_token_ids=stop_token_ids,
        logprobs=logprobs,
        **settings,
    )


def _seed(message: pb.GenerateRequest) -> int:
    if message.HasField("resume"):
        return message.resume.header.seed
    if message.sampling.HasField("seed"):
        return message.sampling.seed
    return secrets.randbits(64)


def _build_request(prompt: Input, lease: Lease | None, max_tokens: int, sampling: Sampling) -> Request:
    request = Request(
        prompt=prompt.tokens,
        max_tokens=max_tokens,
        sampling=sampling,
        tiles=prompt.tiles,
        embeddings=prompt.embeddings,
        salt=prompt.salt,
    )
    if lease:
        start = _adapter_start(prompt, lease.profile.invocation_tokens)
        if start is not None:
            request.adapter = lease.adapter
            request.adapter_from = start
    return request


def _adapter_start(prompt: Input, invocation_tokens: Sequence[int]) -> int | None:
    """Returns the position at which an adapter takes effect, or None if it never does.

    An aLoRA adapter starts at the last occurrence of its invocation tokens. Any other starts at 0.
    """
    if not invocation_tokens:
        return 0
    if prompt.embeddings:
        raise InvalidArgumentError("an aLoRA adapter looks for its invocation in tokens, and this prompt is embeddings")
    tokens = prompt.tokens
    invocation = list(invocation_tokens)
    last_start = len(tokens) - len(invocation)
    for start in reversed(range(last_start + 1)):
        # Comparing one token first saves making a slice at most positions.
        if tokens[start] == invocation[0] and tokens[start : start + len(invocation)] == invocation:
            return start
    return None
