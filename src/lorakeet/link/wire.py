"""Plans and results to protobuf and back, and the gRPC options of the link that carries them.

The lists that every step has, such as chunks and tokens, travel as flat arrays of integers. Those are much quicker to
encode than a message for each item.
"""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, fields
from itertools import chain
from typing import Any

from lorakeet.link.chunks import PackedChunks, split_by_chunk
from lorakeet.link.plan import (
    AdapterHandles,
    Admission,
    Capacity,
    Copied,
    Encoding,
    Handle,
    Install,
    Masks,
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
# The keys of each call's metadata.
PROTOCOL_KEY = "lorakeet-protocol"
SECRET_KEY = "lorakeet-secret"

WRITE_WIDTH = 3  # A write to a table is a row, a column and a value.
COPY_WIDTH = 2  # A copy of a state is a source and a target.


def encode_plan(plan: Plan, rank: int) -> pb.Plan:
    """Encodes a plan for the executor of one rank, which is told only of its own shard of each adapter."""
    message = pb.Plan(epoch=plan.epoch, step=plan.step, masked_rows=plan.masked_rows, proposals=plan.proposals)
    message.page_writes.extend(chain.from_iterable(plan.page_writes))
    message.token_writes.extend(chain.from_iterable(plan.token_writes))
    message.chunks = PackedChunks.of(plan.chunks).data
    message.late_draws = PackedChunks.of(plan.late_draws).data
    if plan.restores or plan.snapshots:
        message.restores.extend(chain.from_iterable(plan.restores))
        message.snapshots.extend(chain.from_iterable(plan.snapshots))
    for install in plan.installs:
        message.installs.append(_encode_install(install, rank))
    for install in plan.copies:
        message.copies.append(_encode_install(install, rank))
    for admission in plan.admissions:
        message.admissions.append(_encode_admission(admission))
    for encoding in plan.encodings:
        message.encodings.append(_encode_encoding(encoding))
    for placement in plan.placements:
        message.placements.append(_encode_placement(placement))
    return message


def decode_plan(message: pb.Plan) -> Plan:
    return Plan(
        epoch=message.epoch,
        step=message.step,
        installs=[_decode_install(install) for install in message.installs],
        admissions=[_decode_admission(admission) for admission in message.admissions],
        page_writes=list(_in_groups(message.page_writes, WRITE_WIDTH)),
        chunks=PackedChunks(message.chunks),
        encodings=[_decode_encoding(encoding) for encoding in message.encodings],
        placements=[_decode_placement(placement) for placement in message.placements],
        token_writes=list(_in_groups(message.token_writes, WRITE_WIDTH)),
        masked_rows=list(message.masked_rows),
        proposals=dict(message.proposals),
        restores=list(_in_groups(message.restores, COPY_WIDTH)),
        snapshots=list(_in_groups(message.snapshots, COPY_WIDTH)),
        late_draws=PackedChunks(message.late_draws),
        copies=[_decode_install(install) for install in message.copies],
    )


def encode_masks(masks: Masks) -> pb.Masks:
    return pb.Masks(by_row=masks.by_row)


def decode_masks(message: pb.Masks) -> Masks:
    return Masks(dict(message.by_row))


def encode_copied(copied: Copied) -> pb.Copied:
    return pb.Copied(slot=copied.slot, failure=copied.failure)


def decode_copied(message: pb.Copied) -> Copied:
    return Copied(message.slot, message.failure)


def handles_read(plan: Plan, rank: int, first_stage: bool) -> set[Handle]:
    """Returns the tensors that one executor reads in a plan's step. They must be sent to it if it shares no memory."""
    handles: set[Handle] = set()
    for install in plan.installs:
        handles.update(install.handles[rank].tensors)
    if first_stage:
        handles.update(admission.embeddings for admission in plan.admissions if admission.embeddings)
        handles.update(encoding.pixels for encoding in plan.encodings)
    return handles


def encode_result(result: Result) -> pb.Result:
    message = pb.Result(
        epoch=result.epoch,
        step=result.step,
        token_counts=map(len, result.tokens),
        tokens=chain.from_iterable(result.tokens),
        vectors=result.vectors,
        idle_seconds=result.idle_seconds,
        busy_seconds=result.busy_seconds,
        late_compiles=result.late_compiles,
    )
    for chunk, tokens in result.proposals.items():
        message.proposals.add(chunk=chunk, tokens=tokens)
    for chunk, scores in result.scores.items():
        for score in scores:
            message.scores.add(
                chunk=chunk, logprob=score.logprob, top_ids=score.top_ids, top_logprobs=score.top_logprobs
            )
    return message


def decode_result(message: pb.Result) -> Result:
    scores: dict[int, list[Score]] = {}
    for score in message.scores:
        chunk_scores = scores.setdefault(score.chunk, [])
        chunk_scores.append(Score(score.logprob, score.top_ids, score.top_logprobs))
    return Result(
        epoch=message.epoch,
        step=message.step,
        tokens=split_by_chunk(message.tokens[:], message.token_counts[:]),
        scores=scores,
        vectors=dict(message.vectors),
        proposals={proposal.chunk: list(proposal.tokens) for proposal in message.proposals},
        idle_seconds=message.idle_seconds,
        busy_seconds=message.busy_seconds,
        late_compiles=message.late_compiles,
    )


def encode_capacity(capacity: Capacity, device: str, kernels: str) -> pb.Capacity:
    """Encodes an executor's capacity, with the names of its device and kernels for GetServerInfo."""
    return pb.Capacity(device=device, kernels=kernels, **asdict(capacity))


def decode_capacity(message: pb.Capacity) -> Capacity:
    values = {field.name: getattr(message, field.name) for field in fields(Capacity)}
    return Capacity(**values)


def _in_groups(values: Iterable[int], width: int) -> Iterator[Any]:
    """Cuts a flat array into tuples of `width` values, as itertools.batched does from Python 3.12 on."""
    # zip takes one value from each argument in turn, and here they are all the same iterator.
    iterators = [iter(values)] * width
    return zip(*iterators, strict=True)


def _encode_handle(handle: Handle) -> pb.Handle:
    return pb.Handle(offset=handle.offset, dtype=handle.dtype, shape=handle.shape)


def _decode_handle(message: pb.Handle) -> Handle:
    return Handle(offset=message.offset, dtype=message.dtype, shape=tuple(message.shape))


def _encode_install(install: Install, rank: int) -> pb.Install:
    adapter = install.handles[rank]
    return pb.Install(
        slot=install.slot,
        pages=install.pages,
        added_tokens=adapter.added_tokens,
        weights=_encode_handle(adapter.weights),
        directory=_encode_handle(adapter.directory),
        embedding_rows=_encode_handle(adapter.embedding_rows),
        head_rows=_encode_handle(adapter.head_rows),
    )


def _decode_install(message: pb.Install) -> Install:
    adapter = AdapterHandles(
        added_tokens=message.added_tokens,
        weights=_decode_handle(message.weights),
        directory=_decode_handle(message.directory),
        embedding_rows=_decode_handle(message.embedding_rows),
        head_rows=_decode_handle(message.head_rows),
    )
    return Install(message.slot, list(message.pages), [adapter])


def _encode_admission(admission: Admission) -> pb.Admission:
    embeddings = None
    if admission.embeddings:
        embeddings = _encode_handle(admission.embeddings)
    return pb.Admission(
        row=admission.row,
        tokens=admission.tokens,
        prompt_length=admission.prompt_length,
        sampling=_encode_sampling(admission.sampling),
        embeddings=embeddings,
        pooling=admission.pooling,
        state=admission.state,
    )


def _decode_admission(message: pb.Admission) -> Admission:
    embeddings = None
    if message.HasField("embeddings"):
        embeddings = _decode_handle(message.embeddings)
    return Admission(
        row=message.row,
        tokens=list(message.tokens),
        prompt_length=message.prompt_length,
        sampling=_decode_sampling(message.sampling),
        embeddings=embeddings,
        pooling=message.pooling,
        state=message.state,
    )


def _encode_sampling(sampling: Sampling) -> pb.Sampling:
    """Copies the fields by name, so that a new setting cannot be dropped in silence."""
    values = dict(vars(sampling))
    values["stop_token_ids"] = list(sampling.stop_token_ids)
    return pb.Sampling(**values)


def _decode_sampling(message: pb.Sampling) -> Sampling:
    values = {field.name: getattr(message, field.name) for field in fields(Sampling)}
    values["logit_bias"] = dict(message.logit_bias)
    values["stop_token_ids"] = frozenset(message.stop_token_ids)
    if not message.HasField("logprobs"):
        values["logprobs"] = None
    return Sampling(**values)


def _encode_encoding(encoding: Encoding) -> pb.Encoding:
    pixels = _encode_handle(encoding.pixels)
    return pb.Encoding(slot=encoding.slot, pixels=pixels, count=encoding.count, pages=encoding.pages)


def _decode_encoding(message: pb.Encoding) -> Encoding:
    pixels = _decode_handle(message.pixels)
    return Encoding(slot=message.slot, pixels=pixels, count=message.count, pages=list(message.pages))


def _encode_placement(placement: Placement) -> pb.Placement:
    return pb.Placement(
        row=placement.row,
        position=placement.position,
        count=placement.count,
        pages=placement.pages,
        offset=placement.offset,
    )


def _decode_placement(message: pb.Placement) -> Placement:
    return Placement(
        row=message.row,
        position=message.position,
        count=message.count,
        pages=list(message.pages),
        offset=message.offset,
    )
