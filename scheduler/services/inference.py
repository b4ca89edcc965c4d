"""InferenceService."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

from lorakeet import __version__
from lorakeet.errors import InvalidArgumentError, LorakeetError, quoted
from lorakeet.plan import Pooling
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.adapters.registry import Registry
from lorakeet.scheduler.adapters.staging import Lease
from lorakeet.scheduler.engine import Engine
from lorakeet.scheduler.inputs import Inputs
from lorakeet.scheduler.policy.request import Request
from lorakeet.scheduler.services.requests import (
    build_embedding,
    build_request,
    check_embed_fields,
    check_fields,
    sampling_defaults,
)
from lorakeet.scheduler.services.responses import Responder, write_vectors
from lorakeet.scheduler.services.status import Context, rpc
from lorakeet.scheduler.text.prompts import Prompts, check_ids, check_size
from lorakeet.scheduler.text.tokenizer import Tokenizer
from lorakeet.spec import ModelSpec

log = logging.getLogger(__name__)


class Voice(NamedTuple):
    """The base model, or one version of an adapter."""

    lease: Lease | None
    tokenizer: Tokenizer
    vocab_size: int
    digests: Sequence[str]


class InferenceService:
    def __init__(
        self,
        spec: ModelSpec,
        tokenizer: Tokenizer,
        prompts: Prompts,
        inputs: Inputs,
        registry: Registry,
        engine: Engine,
    ) -> None:
        self._spec, self._prompts, self._inputs, self._registry, self._engine = spec, prompts, inputs, registry, engine
        self._base = Voice(None, tokenizer, spec.vocab_size, ())
        self._defaults = sampling_defaults(spec.generation_config)

    @rpc
    async def Generate(self, message: pb.GenerateRequest, context: Context) -> None:
        if not self._spec.generates:
            raise InvalidArgumentError("this model is bidirectional or has no head, so it cannot generate; call Embed")
        check_fields(message)
        max_context = self._engine.planner.capacity.max_context
        async with (
            self._voice(message.adapter, message.blend) as voice,
            self._inputs.open(message.prompt, voice.tokenizer, voice.vocab_size, max_context) as prompt,
        ):
            limits = {"vocab_size": voice.vocab_size, "max_context": max_context}
            request = build_request(
                message, prompt, voice.lease, eos_ids=voice.tokenizer.eos_ids, defaults=self._defaults, **limits
            )
            responder = Responder(message, request, voice.tokenizer.vocabulary, voice.digests)
            stream = self._engine.submit(request, voice.lease, prompt.attachment)
            try:
                while not responder.finished:
                    for response in responder.messages(await stream.take()):
                        if responder.finished:  # A stop string ends it here, before the planner knows.
                            self._engine.cancel(request)
                        await context.write(response)
            finally:
                self._engine.cancel(request)
                _log_request(message, request, responder.finished)

    @rpc
    async def Embed(self, message: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        check_embed_fields(message)
        pooling = Pooling(message.pooling or (Pooling.LAST if self._spec.causal else Pooling.MEAN))
        max_context, response = self._engine.planner.capacity.max_context, pb.EmbedResponse()

        async def embed(index: int, voice: Voice) -> bytes:
            try:
                async with self._inputs.open(
                    message.inputs[index], voice.tokenizer, voice.vocab_size, max_context
                ) as prompt:
                    request = build_embedding(prompt, voice.lease, pooling, max_context)
                    vector = await self._engine.vector_of(request, prompt.attachment)
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"inputs[{index}]: {error}") from error
            response.usage.prompt_tokens += request.prompt_length
            response.usage.cached_prompt_tokens += request.cached_tokens or 0
            return vector

        async with self._voice(message.adapter, message.blend) as voice:
            try:
                async with asyncio.TaskGroup() as group:
                    tasks = [group.create_task(embed(index, voice)) for index in range(len(message.inputs))]
            except* LorakeetError as failures:
                raise failures.exceptions[0] from None
        write_vectors(response, [task.result() for task in tasks], message.normalize)
        return response

    @rpc
    async def Tokenize(self, message: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with self._voice(message.adapter) as voice:
            ids = await self._inputs.token_ids(message.prompt, voice.tokenizer, voice.vocab_size)
            return pb.TokenizeResponse(token_ids=ids)

    @rpc
    async def Detokenize(self, message: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        check_size(len(message.token_ids))
        async with self._voice(message.adapter) as voice:
            vocabulary = voice.tokenizer.vocabulary

            def decode() -> pb.DetokenizeResponse:
                ids = list(message.token_ids)
                check_ids("token_ids", ids, voice.vocab_size)
                return pb.DetokenizeResponse(text=vocabulary.decode(ids), tokens=map(vocabulary.token_bytes, ids))

            return await self._prompts.off_loop(len(message.token_ids), decode)

    @rpc
    async def GetServerInfo(self, message: pb.GetServerInfoRequest, context: Context) -> pb.GetServerInfoResponse:
        info = pb.GetServerInfoResponse(version=__version__, model=self._spec.name)
        if executor := self._engine.executor:
            info.executors.append(executor.info)
            info.max_context_tokens = executor.planner.capacity.max_context
            info.running_requests = len(executor.planner.running)
            info.waiting_requests = len(executor.planner.waiting) + self._registry.acquiring
        return info

    @asynccontextmanager
    async def _voice(self, adapter: str, blend: Sequence[pb.WeightedAdapter] = ()) -> AsyncIterator[Voice]:
        if not adapter and not blend:
            yield self._base
            return
        lease = await self._registry.acquire(
            [part.name for part in blend] or [adapter], [part.weight for part in blend]
        )
        try:
            yield Voice(lease, lease.profile.tokenizer, lease.profile.vocab_size, lease.profile.digests)
        finally:
            lease.release()


def _log_request(message: pb.GenerateRequest, request: Request, finished: bool) -> None:
    log.info(
        "Request %s (tenant %s, adapter %s) %s: %d prompt tokens, %d generated%s.",
        quoted(message.request_id or secrets.token_hex(8)),
        quoted(message.tenant or message.adapter),
        quoted(message.adapter or "+".join(part.name for part in message.blend)),
        "finished" if finished else "was cut short",
        request.prompt_length,
        request.generated,
        f", {request.encoded_tiles} of {len(request.tiles)} tiles encoded" if request.tiles else "",
    )
