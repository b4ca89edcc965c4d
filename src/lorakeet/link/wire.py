"""Plans and results to protobuf and back, and the gRPC options of the link that carries them."""

from dataclasses import fields
from itertools import chain, islice
from typing import Any

from lorakeet.link.plan import (
    AdapterHandles,
    Admission,
    Capacity,
    Chunk,
    Encoding,
    Handle,
    Install,
    Placement,
    Plan,
    Result,
    Sampling,
    Score,
)
from lorakeet.protos import executor_pb2 as pb

LINK_OPTIONS = (
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.so_reuseport", 0),
    ("grpc.http2.max_ping_strikes", 0),
)
PROTOCOL_KEY, SECRET_KEY = "lorakeet-protocol", "lorakeet-secret"
HANDLES = ("weights", "directory", "embedding_rows", "head_rows")


def encode_plan(plan: Plan, rank: int) -> pb.Plan:
    message = pb.Plan(epoch=plan.epoch, step=plan.step, masks=plan.masks, proposals=plan.proposals)
    message.page_writes.extend(chain.from_iterable(plan.page_writes))
    message.token_writes.extend(chain.from_iterable(plan.token_writes))
    message.chunks.extend(chain.from_iterable(plan.chunks))
    for install in plan.installs:
        image = install.images[rank]
        handles: dict[str, Any] = {name: vars(getattr(image, name)) for name in HANDLES}
        message.installs.add(slot=install.slot, pages=install.pages, added_tokens=image.added_tokens, **handles)
    for admission in plan.admissions:
        sampling = vars(admission.sampling) | {"stop_token_ids": list(admission.sampling.stop_token_ids)}
        embeddings = admission.embeddings and vars(admission.embeddings)
        message.admissions.add(**vars(admission) | {"sampling": sampling, "embeddings": embeddings})
    for encoding in plan.encodings:
        message.encodings.add(**vars(encoding) | {"pixels": vars(encoding.pixels)})
    for placement in plan.placements:
        message.placements.add(**vars(placement))
    return message


def handles_read(plan: Plan, rank: int, first_stage: bool) -> set[Handle]:
    handles = {getattr(install.images[rank], name) for install in plan.installs for name in HANDLES}
    inputs = [*(a.embeddings for a in plan.admissions if a.embeddings), *(e.pixels for e in plan.encodings)]
    return handles.union(inputs if first_stage else ())


def decode_plan(message: pb.Plan) -> Plan:
    pages, tokens, chunks = iter(message.page_writes), iter(message.token_writes), iter(message.chunks)
    return Plan(
        message.epoch,
        message.step,
        [_decode_install(install) for install in message.installs],
        [_decode_admission(admission) for admission in message.admissions],
        list(zip(pages, pages, pages, strict=True)),
        list(map(Chunk._make, zip(*[chunks] * len(Chunk._fields), strict=True))),
        [Encoding(e.slot, _decode_handle(e.pixels), e.count, list(e.pages)) for e in message.encodings],
        [Placement(p.row, p.position, p.count, list(p.pages), p.offset) for p in message.placements],
        list(zip(tokens, tokens, tokens, strict=True)),
        dict(message.masks),
        dict(message.proposals),
    )


def encode_result(result: Result) -> pb.Result:
    message = pb.Result(epoch=result.epoch, step=result.step, token_counts=map(len, result.tokens))
    message.idle_seconds, message.busy_seconds = result.idle_seconds, result.busy_seconds
    message.vectors.update(result.vectors)
    message.proposals.extend(pb.Proposal(chunk=chunk, tokens=tokens) for chunk, tokens in result.proposals.items())
    message.tokens.extend(chain.from_iterable(result.tokens))
    for chunk, scores in result.scores.items():
        for score in scores:
            message.scores.add(chunk=chunk, **score._asdict())
    return message


def decode_result(message: pb.Result) -> Result:
    flat = iter(message.tokens)
    tokens = [list(islice(flat, count)) for count in message.token_counts]
    scores: dict[int, list[Score]] = {}
    for score in message.scores:
        scores.setdefault(score.chunk, []).append(Score(score.logprob, score.top_ids, score.top_logprobs))
    proposals = {proposal.chunk: list(proposal.tokens) for proposal in message.proposals}
    seconds = message.idle_seconds, message.busy_seconds
    return Result(message.epoch, message.step, tokens, scores, dict(message.vectors), proposals, *seconds)


def decode_capacity(message: pb.Capacity) -> Capacity:
    return Capacity(**{field.name: getattr(message, field.name) for field in fields(Capacity)})


def _decode_handle(message: pb.Handle) -> Handle:
    return Handle(message.offset, message.dtype, tuple(message.shape))


def _decode_admission(message: pb.Admission) -> Admission:
    embeddings = _decode_handle(message.embeddings) if message.HasField("embeddings") else None
    sampling = _decode_sampling(message.sampling)
    return Admission(message.row, list(message.tokens), message.prompt_length, sampling, embeddings, message.pooling)


def _decode_install(message: pb.Install) -> Install:
    handles = (_decode_handle(getattr(message, name)) for name in HANDLES)
    return Install(message.slot, list(message.pages), [AdapterHandles(message.added_tokens, *handles)])


def _decode_sampling(message: pb.Sampling) -> Sampling:
    values = {field.name: getattr(message, field.name) for field in fields(Sampling)}
    values["logit_bias"], values["stop_token_ids"] = dict(message.logit_bias), frozenset(message.stop_token_ids)
    values["logprobs"] = message.logprobs if message.HasField("logprobs") else None
    return Sampling(**values)
