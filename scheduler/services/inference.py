"""InferenceService."""

import logging
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

from lorakeet import __version__
from lorakeet.errors import UnimplementedError, quoted
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.adapters.registry import Registry
from lorakeet.scheduler.adapters.staging import Lease
from lorakeet.scheduler.engine import Engine
from lorakeet.scheduler.services.requests import build_request, check_fields, sampling_defaults
from lorakeet.scheduler.services.responses import Responder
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
        self, spec: ModelSpec, tokenizer: Tokenizer, prompts: Prompts, registry: Registry, engine: Engine
    ) -> None:
        self._model, self._prompts, self._registry, self._engine = spec.name, prompts, registry, engine
        self._base = Voice(None, tokenizer, spec.vocab_size, ())
        self._defaults = sampling_defaults(spec.generation_config)

    @rpc
    async def Generate(self, message: pb.GenerateRequest, context: Context) -> None:
        check_fields(message)
        max_context = self._engine.planner.capacity.max_context
        async with self._voice(message.adapter, message.blend) as voice:
            prompt = await self._prompts.token_ids(message.prompt, voice.tokenizer, voice.vocab_size)
            limits = {"vocab_size": voice.vocab_size, "max_context": max_context}
            request = build_request(
                message, prompt, voice.lease, eos_ids=voice.tokenizer.eos_ids, defaults=self._defaults, **limits
            )
            responder = Responder(message, request, voice.tokenizer.vocabulary, voice.digests)
            stream = self._engine.submit(request, voice.lease)
            try:
                while not responder.finished:
                    for response in responder.messages(await stream.take()):
                        if responder.finished:  # A stop string ends it here, before the planner knows.
                            self._engine.cancel(request)
                        await context.write(response)
            finally:
                self._engine.cancel(request)
                log.info(
                    "Request %s (tenant %s, adapter %s) %s: %d prompt tokens, %d generated.",
                    quoted(message.request_id or secrets.token_hex(8)),
                    quoted(message.tenant or message.adapter),
                    quoted(message.adapter or "+".join(part.name for part in message.blend)),
                    "finished" if responder.finished else "was cut short",
                    request.prompt_length,
                    request.generated,
                )

    @rpc
    async def Embed(self, message: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        raise UnimplementedError("this server does not compute embeddings")

    @rpc
    async def Tokenize(self, message: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with self._voice(message.adapter) as voice:
            return pb.TokenizeResponse(
                token_ids=await self._prompts.token_ids(message.prompt, voice.tokenizer, voice.vocab_size)
            )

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
        info = pb.GetServerInfoResponse(version=__version__, model=self._model)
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
