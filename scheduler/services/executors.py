"""ExecutorService: the scheduler's end of an executor's stream."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable

import grpc

from lorakeet import wire
from lorakeet.errors import ResourceExhaustedError, StartupError
from lorakeet.plan import Plan
from lorakeet.protos import executor_pb2 as pb
from lorakeet.protos.inference_pb2 import ExecutorInfo
from lorakeet.scheduler.engine import Engine
from lorakeet.scheduler.services.status import Context, rpc

log = logging.getLogger(__name__)


class ExecutorService:
    def __init__(
        self,
        settings: pb.Settings,
        fingerprint: str,
        engine: Engine,
        on_attach: Callable[[], Awaitable[None]],
        on_loss: Callable[[str], Awaitable[None]],
    ) -> None:
        self._settings, self._fingerprint, self._engine = settings, fingerprint, engine
        self._on_attach, self._on_loss = on_attach, on_loss
        self._outbox: asyncio.Queue[Plan | None] | None = None

    def dismiss(self) -> None:
        """Ends the stream in good order, at which the executor exits."""
        if self._outbox:
            self._outbox.put_nowait(None)

    @rpc
    async def Attach(self, _: AsyncIterator[pb.AttachRequest], context: Context) -> None:
        await context.write(pb.AttachResponse(settings=self._settings))
        if (first := await context.read()) is grpc.aio.EOF:
            return
        if first.failure:
            await self._on_loss(first.failure)
            return
        report = first.capacity
        if report.fingerprint != self._fingerprint:
            raise StartupError(
                f"its model or dtype differs: it has {report.fingerprint}, the scheduler {self._fingerprint}"
            )
        if self._outbox:
            raise ResourceExhaustedError("the scheduler already has an executor, and drives only one")

        outbox = self._outbox = asyncio.Queue()
        info = ExecutorInfo(host=report.host, pid=report.pid, device=report.device, kernels=report.kernels)
        self._engine.attach(info, wire.decode_capacity(report), outbox.put_nowait)
        log.info("Executor %d is ready on %s, with the %s kernels.", info.pid, info.device, info.kernels)
        reading = asyncio.create_task(self._read_results(context))
        reading.add_done_callback(lambda _: outbox.put_nowait(None))
        try:
            await self._on_attach()
            while plan := await outbox.get():
                await context.write(pb.AttachResponse(plan=wire.encode_plan(plan)))
        finally:
            if not reading.cancel() and not reading.cancelled() and (error := reading.exception()):
                log.error("A result could not be applied.", exc_info=error)
            self._outbox = None
            self._engine.detach("the executor stopped")
            await self._on_loss(f"executor {info.pid} stopped")

    async def _read_results(self, context: Context) -> None:
        while (message := await context.read()) is not grpc.aio.EOF:
            self._engine.receive(wire.decode_result(message.result))
