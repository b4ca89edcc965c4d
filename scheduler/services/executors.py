"""ExecutorService: the scheduler's end of each executor's stream."""

import asyncio
import hashlib
import hmac
import logging
from collections.abc import AsyncIterator, Callable, Mapping

import grpc

from lorakeet.common.config import PROTOCOL_VERSION
from lorakeet.common.errors import RefusedExecutorError, UnauthenticatedError, UnavailableError, quoted
from lorakeet.link import wire
from lorakeet.link.plan import Plan
from lorakeet.link.shared_memory import SharedMemory, byte_size
from lorakeet.loading.identity import differences
from lorakeet.protos import executor_pb2 as pb
from lorakeet.scheduler.engine.groups import Groups, Member
from lorakeet.scheduler.services.status import Context, rpc

log = logging.getLogger(__name__)

PIECE_BYTES = 2 << 20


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
        self._settings, self._identity, self._groups, self._memory = settings, identity, groups, memory
        self._on_failure = on_failure
        self._secret = hashlib.sha256(secret.hex().encode()).digest() if secret else None

    @rpc
    async def GetSettings(self, _: pb.GetSettingsRequest, context: Context) -> pb.Settings:
        self._check_caller(context)
        return self._settings

    @rpc
    async def Attach(self, _: AsyncIterator[pb.AttachRequest], context: Context) -> None:
        self._check_caller(context)
        if (first := await context.read()) is grpc.aio.EOF:
            return
        if first.failure:
            self._on_failure(first.failure)
            return
        if first.join.run != self._settings.run:
            raise UnavailableError("the scheduler has restarted since this executor read its settings")
        if unlike := differences(first.join.identity, self._identity):
            log.error("An executor on %r was refused: its %s.", first.join.host, quoted(unlike[0]))
            raise RefusedExecutorError(f"its model differs: {'; '.join(unlike)}")

        member = self._groups.join(first.join)
        work = self._read(member, context), self._write(member, context), member.dismissed.wait()
        tasks = list(map(asyncio.ensure_future, work))
        try:
            done, _pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                if not task.cancelled() and (error := task.exception()) and not isinstance(error, grpc.aio.BaseError):
                    log.error("An executor's link failed.", exc_info=error)
        finally:
            for task in tasks:
                task.cancel()
            self._groups.leave(member)

    def _check_caller(self, context: Context) -> None:
        metadata = {name: str(value) for name, value in context.invocation_metadata() or ()}
        given = hashlib.sha256(metadata.get(wire.SECRET_KEY, "").encode()).digest()
        if self._secret and not hmac.compare_digest(given, self._secret):
            raise UnauthenticatedError(
                "its shared secret is missing or wrong; give both the same --executor-secret-file"
            )
        if (version := metadata.get(wire.PROTOCOL_KEY)) != str(PROTOCOL_VERSION):
            raise RefusedExecutorError(
                f"it speaks protocol {quoted(version)} and the scheduler {PROTOCOL_VERSION}; run one release of both"
            )

    async def _read(self, member: Member, context: Context) -> None:
        while (message := await context.read()) is not grpc.aio.EOF:
            self._groups.receive(member, message)

    async def _write(self, member: Member, context: Context) -> None:
        while True:
            if isinstance(message := await member.outbox.get(), Plan):
                if not member.join.shares_memory:
                    await self._write_tensors(message, member.rank, context)
                message = pb.AttachResponse(plan=wire.encode_plan(message, member.rank))
            await context.write(message)

    async def _write_tensors(self, plan: Plan, rank: int, context: Context) -> None:
        for handle in wire.handles_read(plan, rank, first_stage=rank < self._settings.tensor_parallel):
            for at in range(0, size := byte_size(handle), PIECE_BYTES):
                data = self._memory.read(handle.offset + at, min(PIECE_BYTES, size - at))
                await context.write(pb.AttachResponse(piece=pb.Piece(offset=handle.offset, data=data)))
