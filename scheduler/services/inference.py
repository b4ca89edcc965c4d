"""InferenceService."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

from lorakeet.common.config import Limits
from lorakeet.common.errors import InvalidArgumentError, LorakeetError
from lorakeet.link.plan import Pooling
from lorakeet.loading.spec import ModelSpec
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.adapters.registry import Registry
from lorakeet.scheduler.adapters.residency.staging import Lease
from lorakeet.scheduler.decoding.guides import DecodingGuides
from lorakeet.scheduler.engine.streams import Stream
from lorakeet.scheduler.inputs.inputs import Inputs
from lorakeet.scheduler.policy.request import Progress
from lorakeet.scheduler.services.access import Access, Caller
from lorakeet.scheduler.services.call import Call
from lorakeet.scheduler.services.overview import Overview
from lorakeet.scheduler.services.requests import (
    build_embedding,
    build_request,
    check_embed_fields,
    check_fields,
    sampling_defaults,
)
from lorakeet.scheduler.services.responses import Responder, embed_response
from lorakeet.scheduler.services.status import Context, rpc
from lorakeet.scheduler.text.prompts import check_ids
from lorakeet.scheduler.text.tokenizer import Tokenizer

CANNOT_GENERATE = "this model is bidirectional or has no head, so it cannot generate; call Embed"


class ServedModel(NamedTuple):
    """The base model, or one version of an adapter."""

    lease: Lease | None
    tokenizer: Tokenizer
    vocab_size: int
    digests: Sequence[str]


class InferenceService:
    def __init__(
        self,
        spec: ModelSpec,
        limits: Limits,
        tokenizer: Tokenizer,
        inputs: Inputs,
        registry: Registry,
        overview: Overview,
        access: Access,
        advisors: DecodingGuides,
    ) -> None:
        self._spec, self._limits, self._inputs, self._registry = spec, limits, inputs, registry
        self._overview, self._engine, self._access, self._advisors = overview, overview.engine, access, advisors
        self._base = ServedModel(None, tokenizer, spec.vocab_size, ())
        self._defaults = sampling_defaults(spec.generation_config)

    @rpc
    async def Generate(self, message: pb.GenerateRequest, context: Context) -> None:
        with Call(message, context, self._access, self._overview) as call:
            if not self._spec.generates:
                raise InvalidArgumentError(CANNOT_GENERATE)
            check_fields(message, self._limits)
            max_context = self._engine.max_context
            async with (
                self._voice(call.caller, call.tenant, message.adapter, message.blend) as voice,
                self._inputs.open(message.prompt, voice.tokenizer, voice.vocab_size, max_context) as prompt,
            ):
                sizes = {"vocab_size": voice.vocab_size, "max_context": max_context}
                eos_ids = voice.tokenizer.eos_ids
                request = build_request(message, prompt, voice.lease, eos_ids=eos_ids, defaults=self._defaults, **sizes)
                advisor = await self._advisors.for_request(message, request, voice.tokenizer, voice.vocab_size)
                responder = Responder(message, request, voice.tokenizer.vocabulary, voice.digests)
                with call.running(request, stream := Stream(voice.lease, prompt.attachment, advisor)):
                    while not responder.finished:
                        for response in responder.messages(await stream.take()):
                            if responder.finished:  # A stop string ends it here, before the planner knows.
                                self._engine.cancel(request)
                            await context.write(response)

    @rpc
    async def Embed(self, message: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        with Call(message, context, self._access, self._overview) as call:
            check_embed_fields(message)
            async with self._voice(call.caller, call.tenant, message.adapter, message.blend) as voice:
                try:
                    async with asyncio.TaskGroup() as group:
                        tasks = [
                            group.create_task(self._embed(call, message, at, voice))
                            for at in range(len(message.inputs))
                        ]
                except* LorakeetError as failures:
                    raise failures.exceptions[0] from None
            return embed_response([task.result() for task in tasks], message.normalize)

    @rpc
    async def Tokenize(self, message: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        caller = self._access.identify(context)
        async with self._voice(caller, caller.tenant or message.adapter, message.adapter) as voice:
            ids = await self._inputs.token_ids(message.prompt, voice.tokenizer, voice.vocab_size)
            return pb.TokenizeResponse(token_ids=ids)

    @rpc
    async def Detokenize(self, message: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        caller, prompts = self._access.identify(context), self._inputs.prompts
        prompts.check_size(len(message.token_ids))
        async with self._voice(caller, caller.tenant or message.adapter, message.adapter) as voice:
            vocabulary = voice.tokenizer.vocabulary

            def decode() -> pb.DetokenizeResponse:
                ids = list(message.token_ids)
                check_ids("token_ids", ids, voice.vocab_size)
                return pb.DetokenizeResponse(text=vocabulary.decode(ids), tokens=map(vocabulary.token_bytes, ids))

            return await prompts.off_loop(len(message.token_ids), decode)

    @rpc
    async def GetServerInfo(self, message: pb.GetServerInfoRequest, context: Context) -> pb.GetServerInfoResponse:
        self._access.identify(context)
        return self._overview.describe()

    async def _embed(self, call: Call, message: pb.EmbedRequest, index: int, voice: ServedModel) -> Progress:
        pooling = Pooling(message.pooling or (Pooling.LAST if self._spec.causal else Pooling.MEAN))
        max_context = self._engine.max_context
        try:
            async with self._inputs.open(
                message.inputs[index], voice.tokenizer, voice.vocab_size, max_context
            ) as prompt:
                request = build_embedding(prompt, voice.lease, pooling, max_context)
                with call.running(request, stream := Stream(None, prompt.attachment)):
                    while not (last := (await stream.take())[-1]).end:
                        pass
                    return last
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"inputs[{index}]: {error}") from error

    @asynccontextmanager
    async def _voice(
        self, caller: Caller, tenant: str, adapter: str, blend: Sequence[pb.WeightedAdapter] = ()
    ) -> AsyncIterator[ServedModel]:
        if not adapter and not blend:
            yield self._base
            return
        for name in (names := [part.name for part in blend] or [adapter]):
            caller.check_use(name)
        lease = await self._registry.acquire(names, [part.weight for part in blend], tenant)
        try:
            yield ServedModel(lease, lease.profile.tokenizer, lease.profile.vocab_size, lease.profile.digests)
        finally:
            lease.release()
