"""The scheduler's life: put its parts together, serve until told to stop, drain, and take them down."""

import asyncio
import gc
import logging
import signal
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack
from typing import Any

from lorakeet.common.config import SchedulerConfig
from lorakeet.common.credentials import read_secret
from lorakeet.common.errors import InvalidArgumentError, StartupError
from lorakeet.common.lifecycle import notify, tick_seconds
from lorakeet.common.sizes import available_host_memory, format_size
from lorakeet.link.shared_memory import SharedMemory
from lorakeet.loading.identity import identify
from lorakeet.loading.spec import ModelSpec
from lorakeet.models.sharding import plan_shards
from lorakeet.protos import executor_pb2, executor_pb2_grpc, inference_pb2_grpc
from lorakeet.scheduler.adapters.adapter_dirs import AdapterDirs
from lorakeet.scheduler.adapters.reader import AdapterReader
from lorakeet.scheduler.adapters.registry import Registry
from lorakeet.scheduler.adapters.residency.pins import Pins
from lorakeet.scheduler.adapters.residency.staging import Staging
from lorakeet.scheduler.adapters.store import Store
from lorakeet.scheduler.decoding.guides import DecodingGuides
from lorakeet.scheduler.engine.engine import Engine
from lorakeet.scheduler.engine.groups import Groups
from lorakeet.scheduler.engine.stats import Stats
from lorakeet.scheduler.inputs.attachments import Attachments
from lorakeet.scheduler.inputs.inputs import Inputs
from lorakeet.scheduler.services.access import Access
from lorakeet.scheduler.services.adapters import AdapterService
from lorakeet.scheduler.services.executors import ExecutorService
from lorakeet.scheduler.services.gate import Gate
from lorakeet.scheduler.services.inference import InferenceService
from lorakeet.scheduler.services.listening import PublicServer, check_addresses, executor_server
from lorakeet.scheduler.services.overview import Overview
from lorakeet.scheduler.supervisor import Supervisor
from lorakeet.scheduler.text.prompts import Prompts
from lorakeet.scheduler.text.tokenizer import Tokenizers

log = logging.getLogger(__name__)

HOST_SHARE = 0.15  # of free memory, by default, for staged adapters
WhileServing = Callable[[str], Awaitable[None]]


class Scheduler:
    def __init__(self, config: SchedulerConfig, supervisor: Supervisor | None) -> None:
        self._config, self._supervisor = config, supervisor
        check_addresses(config)
        self._access = Access(config.api_keys)
        # Before the event loop, so that Ctrl-C ends a download.
        self._spec = ModelSpec.from_pretrained(config.model, config.load_format)
        self._shards = plan_shards(self._spec, config.tensor_parallel, config.pipeline_parallel, config.pipeline_layers)
        self._stats, self._gate = Stats(), Gate(config)
        self._advisors = DecodingGuides(config, self._spec)
        self._changed = asyncio.Event()  # the replicas
        self._is_up = False
        self._failure = ""

    async def run(self, while_serving: WhileServing | None = None) -> None:
        """Serves until a signal, or until `while_serving`, which is given the address, returns."""
        signals, loop = asyncio.Queue[int](), asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, signals.put_nowait, number)
        if self._config.api_keys:
            loop.add_signal_handler(signal.SIGHUP, self._reload_keys)
        async with AsyncExitStack() as stack:
            await _race(self._serve(stack, while_serving), self._await_stop(signals, drains=while_serving is None))

    async def _serve(self, stack: AsyncExitStack, while_serving: WhileServing | None) -> None:
        config, spec, supervisor = self._config, self._spec, self._supervisor
        self._public = PublicServer(config)
        roots = AdapterDirs(config.adapter_dirs, config.allow_hub_adapters)
        store = Store(config.state_dir, config.adapter_disk)
        stack.callback(store.close)
        dtype, memory = spec.serving_dtype(config.dtype), SharedMemory()
        host_memory = config.adapter_host_memory or int(HOST_SHARE * available_host_memory())
        staging = Staging(memory, host_memory)
        self._engine = engine = Engine(staging, config, self._stats)
        engine.on_change = self._changed.set
        # The executors load the model while this process loads the tokenizer and the adapters.
        groups = await self._start_executor_service(stack, dtype, memory)
        tokenizers = await asyncio.to_thread(Tokenizers, spec)
        registry = Registry(
            AdapterReader(self._shards, dtype, tokenizers), store, roots, staging, Pins(staging, engine)
        )
        await registry.open(config.adapters)
        await self._start_public_services(stack, tokenizers, registry, staging, memory)
        log.info("Host memory for adapters: %s. State folder: %s.", format_size(host_memory), config.state_dir)
        if not supervisor:
            notify("READY=1")  # Executors' units may be ordered after this one.

        async def serve() -> None:
            await _race(self._await_replicas(config.replicas if supervisor else 1), self._await_failed_start())
            await registry.settle()
            gc.freeze()  # Otherwise each full collection walks all of torch and transformers, and stalls every stream.
            self._is_up = True
            await self._public.set_serving(engine.is_serving)
            groups.open()
            log.info("Serving %s on %s.", spec.name, self._public.address)
            notify("READY=1")
            chores = [self._track_health(), *([supervisor.keep_running()] if supervisor else [])]
            await _race(*chores, *([_awaiting(while_serving(self._public.address))] if while_serving else []))

        await _race(serve(), self._keep_time(groups))

    async def _start_executor_service(self, stack: AsyncExitStack, dtype: str, memory: SharedMemory) -> Groups:
        config, spec = self._config, self._spec
        sizes = ("max_context", "max_batch_tokens", "kv_memory", "adapter_memory", "image_memory", "tensor_parallel")
        settings = executor_pb2.Settings(
            run=memory.run,
            shared_memory=memory.path,
            model=spec.name,
            model_path=str(spec.source.path),
            load_format=spec.source.format,
            dtype=dtype,
            quantize=config.quantize is not None,
            fp8_cache=config.kv_dtype == "fp8",
            stage_layers=[len(shard.layers) for shard in self._shards[:: config.tensor_parallel]],
            draft_tokens=self._advisors.draft_tokens,
            draft_model=self._advisors.draft_model,
            **{name: getattr(config, name) for name in sizes},
        )
        groups = Groups(config, self._engine, self._stats)
        if supervisor := self._supervisor:
            groups.on_hang = lambda join: supervisor.kill(join.pid) if join.group.startswith("serve/") else None
        identity = await asyncio.to_thread(identify, spec, dtype)
        secret = read_secret(config.executor_secret_file) if config.executor_secret_file else None
        server = executor_server(config)
        service = ExecutorService(settings, identity, groups, memory, self._on_failure, secret)
        executor_pb2_grpc.add_ExecutorServiceServicer_to_server(service, server)  # type: ignore[arg-type]
        await server.start()
        stack.push_async_callback(server.stop, 0.5)
        stack.callback(groups.stop)
        return groups

    async def _start_public_services(
        self, stack: AsyncExitStack, tokenizers: Tokenizers, registry: Registry, staging: Staging, memory: SharedMemory
    ) -> None:
        config, spec, engine, access = self._config, self._spec, self._engine, self._access
        prompts, overview = Prompts(config.max_prompt), Overview(spec.name, engine, self._gate, self._stats)
        inputs = Inputs(spec, prompts, Attachments(memory), config.max_images)
        for part in (prompts, inputs, self._advisors):
            stack.callback(part.close)
        try:
            inference = InferenceService(
                spec, config, tokenizers.base, inputs, registry, overview, access, self._advisors
            )
        except InvalidArgumentError as error:
            raise StartupError(f"cannot load the model {spec.name}: {error}") from error
        adapters = AdapterService(registry, staging, engine, access, config.max_upload)
        inference_pb2_grpc.add_InferenceServiceServicer_to_server(inference, self._public.server)  # type: ignore[arg-type]
        inference_pb2_grpc.add_AdapterServiceServicer_to_server(adapters, self._public.server)  # type: ignore[arg-type]
        await self._public.start()
        stack.push_async_callback(self._stop_serving)
        if config.metrics_listen:
            from lorakeet.scheduler.services.metrics import Metrics

            stack.callback((metrics := Metrics(config.metrics_listen, overview)).close)
            log.info("Metrics are at http://%s/metrics.", metrics.address)

    async def _await_replicas(self, count: int) -> None:
        while len(self._engine.replicas) < count:
            await self._changed.wait()
            self._changed.clear()

    async def _await_failed_start(self) -> None:
        """Until the server is up, the end of an executor of its own is the server's end."""
        if self._supervisor is None:
            return await asyncio.Future()
        status = await self._supervisor.first_exit()
        raise StartupError(self._failure or f"an executor exited with status {status}")

    def _on_failure(self, cause: str) -> None:
        self._failure = self._failure or cause
        if self._is_up or not self._supervisor:
            log.error("An executor could not start: %r.", cause)

    async def _track_health(self) -> None:
        while await self._changed.wait():
            self._changed.clear()
            await self._public.set_serving(self._engine.is_serving and not self._gate.is_closed)

    async def _keep_time(self, groups: Groups) -> None:
        """It runs on the event loop, so systemd's watchdog sees the loop stall."""
        seconds = min(tick_seconds(), self._config.executor_timeout / 4)
        while True:
            notify("WATCHDOG=1")
            await asyncio.sleep(seconds)
            groups.tick(seconds)

    async def _await_stop(self, signals: asyncio.Queue[int], drains: bool) -> None:
        await signals.get()
        notify("STOPPING=1")
        if drains and self._is_up and self._gate.open:
            grace = self._config.grace_period
            log.info("Finishing %d requests, for up to %g s. Another signal stops at once.", self._gate.open, grace)
            self._changed.set()
            await _race(self._gate.drain(), asyncio.sleep(grace), signals.get())
        log.info("Stopping.")

    async def _stop_serving(self) -> None:
        await self._public.set_serving(False)
        self._engine.fail_all("the server is stopping; retry the request")
        await self._public.server.stop(0.5)

    def _reload_keys(self) -> None:
        try:
            self._access.reload()
            log.info("The API keys were read again.")
        except StartupError as error:
            log.error("The old API keys stay: %s", error)


async def _race(*work: Coroutine[Any, Any, object]) -> None:
    """Runs them until the first ends, and passes on its failure."""
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    done.pop().result()


async def _awaiting(work: Awaitable[None]) -> None:
    await work
