"""ExecutorService: the scheduler's end of each executor's stream."""

import asyncio
import hashlib
import hmac
import logging
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import grpc

from lorakeet.common.config import PROTOCOL_VERSION
from lorakeet.common.errors import RefusedExecutorError, UnauthenticatedError, UnavailableError, quoted
from lorakeet.link import wire
from lorakeet.link.plan import Handle, Masks, Plan
from lorakeet.link.shared_memory import SharedMemory, byte_size
from lorakeet.loading.identity import differences
from lorakeet.protos import executor_pb2 as pb
from lorakeet.scheduler.engine.groups import Groups, Member
from lorakeet.scheduler.services.status import Context, DisconnectedError, rpc

log = logging.getLogger(__name__)

PIECE_BYTES = 2 << 20  # of a tensor, in one message


class Cut(NamedTuple):
    """The part of a tensor that goes in one message."""

    offset: int  # of the tensor's handle
    start: int
    size: int


class ExecutorService:
    def __init__(
        self,
        settings: pb.Settings,
        identity: Mapping[str, str],
        groups: Groups,
        memory: SharedMemory,
        on_failure: Callable[[str], None],
        secret: bytes | None,
    ) -> None:
        self._settings = settings
        self._identity = identity
        self._groups = groups
        self._memory = memory
        self._on_failure = on_failure
        self._secret_hash = _hash(secret.hex()) if secret else None

    @rpc
    async def GetSettings(self, _: pb.GetSettingsRequest, context: Context) -> pb.Settings:
        self._check_caller(context)
        return self._settings

    @rpc
    async def Attach(self, _: AsyncIterator[pb.AttachRequest], context: Context) -> None:
        self._check_caller(context)
        first = await context.read()
        if first is grpc.aio.EOF:
            return
        if first.failure:
            self._on_failure(first.failure)
            return
        self._check_join(first.join)
        member = self._groups.join(first.join)
        try:
            await self._run_link(member, context)
        finally:
            self._groups.leave(member)

    def _check_caller(self, context: Context) -> None:
        metadata = {name: str(value) for name, value in context.invocation_metadata() or ()}
        given_hash = _hash(metadata.get(wire.SECRET_KEY, ""))
        if self._secret_hash and not hmac.compare_digest(given_hash, self._secret_hash):
            raise UnauthenticatedError(
                "its shared secret is missing or wrong; give both the same --executor-secret-file"
            )
        version = metadata.get(wire.PROTOCOL_KEY)
        if version != str(PROTOCOL_VERSION):
            raise RefusedExecutorError(
                f"it speaks protocol {quoted(version)} and the scheduler {PROTOCOL_VERSION}; run one release of both"
            )

    def _check_join(self, join: pb.Join) -> None:
        if join.run != self._settings.run:
            raise UnavailableError("the scheduler has restarted since this executor read its settings")
        mismatches = differences(join.identity, self._identity)
        if mismatches:
            log.error("An executor on %r was refused: its %s.", join.host, quoted(mismatches[0]))
            raise RefusedExecutorError(f"its model differs: {'; '.join(mismatches)}")

    async def _run_link(self, member: Member, context: Context) -> None:
        """Reads and writes until either direction ends, or until the executor is dismissed."""
        tasks: list[asyncio.Task[object]] = [
            asyncio.create_task(self._read(member, context)),
            asyncio.create_task(self._write(member, context)),
            asyncio.create_task(member.dismissed.wait()),
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        for task in done:
            _log_failure(task)

    async def _read(self, member: Member, context: Context) -> None:
        while True:
            message = await context.read()
            if message is grpc.aio.EOF:
                return
            self._groups.receive(member, message)

    async def _write(self, member: Member, context: Context) -> None:
        """What a copy reads is sent only when nothing else waits, so that it holds up no step."""
        backlog: deque[Cut] = deque()
        while True:
            if backlog and member.outbox.empty():
                await context.write(pb.AttachResponse(copy_piece=self._read_piece(backlog.popleft())))
                continue
            message = await member.outbox.get()
            if isinstance(message, Plan):
                await self._write_plan(message, member, context)
                if not member.join.shares_memory:
                    for install in message.copies:
                        backlog.extend(_cut(install.handles[member.rank].tensors))
            elif isinstance(message, Masks):
                await context.write(pb.AttachResponse(masks=wire.encode_masks(message)))
            else:
                await context.write(message)

    async def _write_plan(self, plan: Plan, member: Member, context: Context) -> None:
        if not member.join.shares_memory:
            await self._write_tensors(plan, member.rank, context)
        await context.write(pb.AttachResponse(plan=wire.encode_plan(plan, member.rank)))

    async def _write_tensors(self, plan: Plan, rank: int, context: Context) -> None:
        """Sends the tensors that a step reads to an executor that cannot open the shared memory."""
        first_stage = rank < self._settings.tensor_parallel
        for cut in _cut(wire.handles_read(plan, rank, first_stage=first_stage)):
            await context.write(pb.AttachResponse(piece=self._read_piece(cut)))

    def _read_piece(self, cut: Cut) -> pb.Piece:
        return pb.Piece(offset=cut.offset, data=self._memory.read(cut.offset + cut.start, cut.size))


def _cut(handles: Iterable[Handle]) -> Iterator[Cut]:
    for handle in handles:
        size = byte_size(handle)
        for start in range(0, size, PIECE_BYTES):
            yield Cut(handle.offset, start, min(PIECE_BYTES, size - start))


def _hash(secret: str) -> bytes:
    """Hashes a secret, so that the time of a comparison does not depend on its length."""
    return hashlib.sha256(secret.encode()).digest()


def _log_failure(task: asyncio.Task[object]) -> None:
    if task.cancelled():
        return
    error = task.exception()
    if error and not isinstance(error, DisconnectedError):
        log.error("An executor's link failed.", exc_info=error)
