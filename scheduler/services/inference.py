"""InferenceService: the RPCs that generate, embed, classify and tokenize."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple

from lorakeet.common.config import Limits
from lorakeet.common.errors import InvalidArgumentError, LorakeetError
from lorakeet.link.plan import Pooling
from lorakeet.loading.spec import ModelSpec
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.adapters.references import Reference
from lorakeet.scheduler.adapters.registry import Registry
from lorakeet.scheduler.adapters.residency.interface import Lease
from lorakeet.scheduler.decoding.guides import DecodingGuides
from lorakeet.scheduler.engine.adapter_stats import Answerer
from lorakeet.scheduler.engine.streams import Stream
from lorakeet.scheduler.inputs.inputs import Input, Inputs
from lorakeet.scheduler.policy.request import Request, StepOutput
from lorakeet.scheduler.services.access import Access, Caller
from lorakeet.scheduler.services.call import Call, InferenceRequest, adapters_of, clear_base_name, named_in, tenant_of
from lorakeet.scheduler.services.classifying import check_generates, classifier_of, classify_response, without_padding
from lorakeet.scheduler.services.overview import Overview
from lorakeet.scheduler.services.pooling import PoolingRule
from lorakeet.scheduler.services.requests import build_embed_request, build_generate_request
from lorakeet.scheduler.services.responses import Responder, embed_response
from lorakeet.scheduler.services.resuming import as_first_answered
from lorakeet.scheduler.services.status import Context, rpc
from lorakeet.scheduler.services.validation import (
    check_blend,
    check_embed_fields,
    check_generate_fields,
    check_inputs,
    count_sampling_entries,
    sampling_defaults,
)
from lorakeet.scheduler.text.tokenizer import Tokenizer
from lorakeet.scheduler.text.vocabulary import check_ids
from lorakeet.scheduler.workers.pace import Pace

CANNOT_GENERATE = "this model is bidirectional or has no head, so it cannot generate; call Embed"
INPUTS_PER_TURN = 16  # of a call, that are started for one tenant in one turn of the event loop

BuildRequest = Callable[[Input, int], Request]  # from one of a call's inputs, and the context's length


class ServedModel(NamedTuple):
    """What answers a call: the base model, or the base model with one version of an adapter or of a blend."""

    lease: Lease | None
    tokenizer: Tokenizer
    vocab_size: int
    digests: Sequence[str] = ()  # of its adapters
    answerers: Sequence[Answerer] = ()
    read_seconds: float = 0  # that the call waited for them to be in host memory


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
        guides: DecodingGuides,
    ) -> None:
        self._spec = spec
        self._limits = limits
        self._inputs = inputs
        self._registry = registry
        self._overview = overview
        self._engine = overview.engine
        self._access = access
        self._guides = guides
        self._pooling = PoolingRule(spec)
        self._base_model = ServedModel(lease=None, tokenizer=tokenizer, vocab_size=spec.architecture.vocab_size)
        self._sampling_defaults = sampling_defaults(spec.generation_config)
        self._sampling_defaults["processed_logprobs"] = overview.processed_logprobs
        self._input_pace = Pace(INPUTS_PER_TURN)

    @rpc
    async def Generate(self, message: pb.GenerateRequest, context: Context) -> None:
        with Call(message, context, self._access, self._overview, self._registry) as call:
            if not self._spec.architecture.generates:
                raise InvalidArgumentError(CANNOT_GENERATE)
            off_loop = partial(self._inputs.prompts.off_loop, count_sampling_entries(message))
            await off_loop(partial(check_generate_fields, message, self._limits))
            max_context = self._engine.max_context
            async with (
                self._open_model(call.caller, call.tenant, message, call.user) as model,
                self._inputs.open(message.prompt, model.tokenizer, model.vocab_size, max_context) as prompt,
            ):
                call.note_model(model.answerers, model.read_seconds)
                check_generates(model.lease, message.adapter)
                build_request = partial(
                    build_generate_request,
                    message,
                    prompt,
                    model.lease,
                    vocab_size=model.vocab_size,
                    eos_ids=model.tokenizer.eos_ids,
                    max_context=max_context,
                    defaults=self._sampling_defaults,
                )
                request = await off_loop(build_request)
                reply = await self._inputs.reply_form(prompt, model.tokenizer, model.vocab_size)
                guide = await self._guides.for_request(message, request, reply, model.tokenizer, model.vocab_size)
                responder = Responder(
                    message, request, model.tokenizer.vocabulary, model.digests, model.tokenizer.eos_ids, reply
                )
                if request.generated:
                    await off_loop(partial(responder.catch_up, message.resume.token_ids))
                header = _generate_header(call, model, message, request)
                stream = Stream(model.lease, prompt.attachment, guide, responder.lookout)
                with call.running(request, stream):
                    # In a task of its own, a message wakes one coroutine and not all of those that led here.
                    await asyncio.create_task(self._write_responses(call, request, stream, responder, header, context))

    @rpc
    async def Embed(self, message: pb.EmbedRequest, context: Context) -> pb.EmbedResponse:
        with Call(message, context, self._access, self._overview, self._registry) as call:
            check_embed_fields(message)
            async with self._open_model(call.caller, call.tenant, message, call.user) as model:
                call.note_model(model.answerers, model.read_seconds)
                pooling = self._pooling.choose(message.pooling, model.lease.profile.pooling if model.lease else None)

                def build_request(prompt: Input, max_context: int) -> Request:
                    return build_embed_request(prompt, model.lease, pooling, max_context)

                outputs = await self._pool_all(call, message.inputs, model, build_request)
            response = embed_response(outputs, message.normalize)
            response.header.CopyFrom(_header(call, model))
            response.timing.CopyFrom(call.timing())
            return response

    @rpc
    async def Classify(self, message: pb.ClassifyRequest, context: Context) -> pb.ClassifyResponse:
        with Call(message, context, self._access, self._overview, self._registry) as call:
            check_inputs(message.inputs)
            async with self._open_model(call.caller, call.tenant, message, call.user) as model:
                call.note_model(model.answerers, model.read_seconds)
                classifier = classifier_of(model.lease, message.adapter)

                def build_request(prompt: Input, max_context: int) -> Request:
                    unpadded = without_padding(prompt, classifier)
                    return build_embed_request(unpadded, model.lease, Pooling.LAST, max_context)

                outputs = await self._pool_all(call, message.inputs, model, build_request)
            work = len(outputs) * len(classifier.labels)
            response = await self._inputs.prompts.off_loop(work, partial(classify_response, outputs, classifier))
            response.header.CopyFrom(_header(call, model))
            response.timing.CopyFrom(call.timing())
            return response

    @rpc
    async def Tokenize(self, message: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with self._open_model_for_text(message, context) as model:
            token_ids = await self._inputs.token_ids(message.prompt, model.tokenizer, model.vocab_size)
            respond = partial(_tokenize_response, token_ids, message.return_pieces, model)
            return await self._inputs.prompts.off_loop(len(token_ids), respond)

    @rpc
    async def Detokenize(self, message: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        async with self._open_model_for_text(message, context) as model:
            return await self._inputs.prompts.off_loop(len(message.token_ids), partial(_detokenize, message, model))

    @rpc
    async def GetServerInfo(self, message: pb.GetServerInfoRequest, context: Context) -> pb.GetServerInfoResponse:
        self._access.identify(context)
        return self._overview.describe()

    @rpc
    async def GetAdapterStats(self, message: pb.GetAdapterStatsRequest, context: Context) -> pb.GetAdapterStatsResponse:
        caller = self._access.identify(context)
        return self._overview.describe_adapters(caller.may_use)

    @rpc
    async def Pause(self, message: pb.PauseRequest, context: Context) -> pb.PauseResponse:
        self._access.identify(context).check_operation()
        await self._engine.pause()
        return pb.PauseResponse()

    @rpc
    async def Resume(self, message: pb.ResumeRequest, context: Context) -> pb.ResumeResponse:
        self._access.identify(context).check_operation()
        self._engine.resume()
        return pb.ResumeResponse()

    async def _write_responses(
        self,
        call: Call,
        request: Request,
        stream: Stream,
        responder: Responder,
        header: pb.ReplyHeader,
        context: Context,
    ) -> None:
        is_first = True
        while not responder.finished:
            outputs = await stream.take()
            for response in responder.messages(outputs):
                if responder.finished:  # A stop string ends the request here, before the planner knows.
                    self._engine.cancel(request)
                    response.adapter_versions.extend(header.adapter_versions)
                    response.timing.CopyFrom(call.timing())
                if is_first:
                    response.header.CopyFrom(header)
                    is_first = False
                data = response.SerializeToString()
                # The streams of a turn all build their messages before any writes, so each job's code stays in cache.
                await asyncio.sleep(0)
                await context.write(data)

    async def _pool_all(
        self, call: Call, inputs: Sequence[pb.Prompt], model: ServedModel, build_request: BuildRequest
    ) -> list[StepOutput]:
        """Runs each input as a request of its own. The first to fail cancels the others."""
        tasks = []
        try:
            async with asyncio.TaskGroup() as group:
                for index, given in enumerate(inputs):
                    await self._input_pace.spend(1)
                    tasks.append(group.create_task(self._pool(call, given, index, model, build_request)))
        except* LorakeetError as failures:
            raise failures.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _pool(
        self, call: Call, given: pb.Prompt, index: int, model: ServedModel, build_request: BuildRequest
    ) -> StepOutput:
        """Runs one input, and returns its last output, which has its vector."""
        max_context = self._engine.max_context
        try:
            async with self._inputs.open(given, model.tokenizer, model.vocab_size, max_context) as prompt:
                request = build_request(prompt, max_context)
                stream = Stream(lease=None, attachment=prompt.attachment)  # The call's other inputs share the lease.
                with call.running(request, stream):
                    return await _last_output(stream)
        except InvalidArgumentError as error:
            raise type(error)(f"inputs[{index}]: {error}") from error

    @asynccontextmanager
    async def _open_model_for_text(
        self, message: pb.TokenizeRequest | pb.DetokenizeRequest, context: Context
    ) -> AsyncIterator[ServedModel]:
        """Passes the gate and opens a model for Tokenize or Detokenize."""
        caller = self._access.identify(context)
        clear_base_name(message, caller, self._registry)
        check_blend(message)
        tenant = tenant_of(caller, message)
        with self._overview.gate.admit(tenant):
            async with self._open_model(caller, tenant, message, user=None) as model:
                yield model

    @asynccontextmanager
    async def _open_model(
        self, caller: Caller, tenant: str, message: InferenceRequest, user: str | None
    ) -> AsyncIterator[ServedModel]:
        """Checks that the caller may use an adapter or a blend, and leases it for as long as the context lasts."""
        started = time.monotonic()
        references, weights = await self._find_adapters(caller, message)
        if not references:
            yield self._base_model
            return
        presence = self._overview.stats.presence
        names = [] if weights else [references[0].name]
        with presence.asking_for(names):
            lease, versions = await self._registry.acquire(references, weights, tenant, user)
            read_seconds = time.monotonic() - started
            answerers = [Answerer(version.name, version.number) for version in versions]
            try:
                profile = lease.profile
                presence.note_answer(names, lease.adapter.digest)
                yield ServedModel(
                    lease, profile.tokenizer, profile.vocab_size, profile.digests, answerers, read_seconds
                )
            finally:
                lease.release()

    async def _find_adapters(self, caller: Caller, message: InferenceRequest) -> tuple[list[Reference], list[float]]:
        names, _ = named_in(message, caller, self._registry)
        await self._registry.look_up(names, caller.may_use)
        references, weights = adapters_of(message, caller, self._registry)
        if isinstance(message, pb.GenerateRequest) and message.HasField("resume"):
            references = as_first_answered(references, message.resume.header)
            # The first server may have had a version that this one has not yet heard of.
            versions = [f"{reference.name}@{reference.selector}" for reference in references]
            await self._registry.look_up(versions, caller.may_use, afresh=True)
        return references, weights


def _header(call: Call, model: ServedModel) -> pb.ReplyHeader:
    versions = [answerer.version for answerer in model.answerers]
    return pb.ReplyHeader(request_id=call.request_id, adapter_digests=model.digests, adapter_versions=versions)


def _generate_header(call: Call, model: ServedModel, message: pb.GenerateRequest, request: Request) -> pb.ReplyHeader:
    header = _header(call, model)
    header.seed = request.sampling.seed
    if message.HasField("resume"):  # One digest may have several numbers.
        header.adapter_versions[:] = message.resume.header.adapter_versions
    return header


async def _last_output(stream: Stream) -> StepOutput:
    while True:
        outputs = await stream.take()
        if outputs[-1].end:
            return outputs[-1]


# These two walk their tokens in generators. Given a whole list, protobuf would hold the interpreter's lock throughout.


def _tokenize_response(token_ids: Sequence[int], with_pieces: bool, model: ServedModel) -> pb.TokenizeResponse:
    response = pb.TokenizeResponse(token_ids=(token for token in token_ids))
    if with_pieces:
        response.pieces.extend(model.tokenizer.vocabulary.piece(token) for token in token_ids)
    return response


def _detokenize(message: pb.DetokenizeRequest, model: ServedModel) -> pb.DetokenizeResponse:
    token_ids = list(message.token_ids)
    check_ids("token_ids", token_ids, model.vocab_size)
    vocabulary = model.tokenizer.vocabulary
    tokens = (vocabulary.token_bytes(token) for token in token_ids)
    return pb.DetokenizeResponse(text=vocabulary.decode(token_ids), tokens=tokens)
