"""The scheduler's life: put its parts together, serve until told to stop, and take them down."""

import asyncio
import gc
import logging
import signal
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

from lorakeet.config import PROTOCOL_VERSION, SchedulerConfig
from lorakeet.errors import InvalidArgumentError, StartupError
from lorakeet.protos import executor_pb2, executor_pb2_grpc, inference_pb2_grpc
from lorakeet.scheduler.adapters.pins import Pins
from lorakeet.scheduler.adapters.reader import AdapterReader
from lorakeet.scheduler.adapters.registry import Registry
from lorakeet.scheduler.adapters.roots import Roots
from lorakeet.scheduler.adapters.staging import Staging
from lorakeet.scheduler.adapters.store import Store
from lorakeet.scheduler.attachments import Attachments
from lorakeet.scheduler.engine import Engine
from lorakeet.scheduler.inputs import Inputs
from lorakeet.scheduler.listening import PublicServer, check_address, private_server
from lorakeet.scheduler.services.adapters import AdapterService
from lorakeet.scheduler.services.executors import ExecutorService
from lorakeet.scheduler.services.inference import InferenceService
from lorakeet.scheduler.text.prompts import Prompts
from lorakeet.scheduler.text.tokenizer import Tokenizers
from lorakeet.shared_memory import SharedMemory
from lorakeet.sizes import available_host_memory, format_size
from lorakeet.spec import ModelSpec

log = logging.getLogger(__name__)

HOST_SHARE = 0.15  # of free memory, by default, for staged adapters


class Scheduler:
    """`executor_exit` waits for an executor that this command started, whose loss is then the server's end."""

    def __init__(
        self, config: SchedulerConfig, executor_address: str, executor_exit: Callable[[], Awaitable[int]] | None
    ) -> None:
        self._config, self._executor_address, self._executor_exit = config, executor_address, executor_exit
        check_address(config.listen)
        # Before the event loop, so that Ctrl-C ends a download.
        self._spec = ModelSpec.from_pretrained(config.model, config.load_format)
        self._attached = asyncio.Event()
        self._settled = False
        self._failure = ""

    async def run(self, while_serving: Callable[[str], Awaitable[None]] | None = None) -> None:
        """Serves until a signal, or until `while_serving`, which is given the address, returns."""
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with AsyncExitStack() as stack:
            tasks = [asyncio.create_task(self._serve(stack, while_serving)), asyncio.create_task(self._watch(stop))]
            tasks.append(asyncio.create_task(self._watch_executor()))
            done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in pending:
                task.cancel()
            await asyncio.wait(tasks)
            self._settled = False
            done.pop().result()

    async def _serve(self, stack: AsyncExitStack, while_serving: Callable[[str], Awaitable[None]] | None) -> None:
        config, spec = self._config, self._spec
        self._public = PublicServer(config.listen)
        roots = Roots(config.adapter_dirs, config.allow_hub_adapters)
        store = Store(config.state_dir, config.adapter_disk)
        stack.callback(store.close)
        dtype, memory = spec.serving_dtype(config.dtype), SharedMemory()
        host_memory = config.adapter_host_memory or int(HOST_SHARE * available_host_memory())
        staging = Staging(memory, host_memory)
        self._engine = engine = Engine(staging, config.plans_in_flight)
        # The executor loads the model while this process loads the tokenizer and the adapters.
        await self._start_executor_service(stack, spec, dtype, memory)
        tokenizers = await asyncio.to_thread(Tokenizers, spec)
        registry = Registry(AdapterReader(spec, dtype, tokenizers), store, roots, staging, Pins(staging, engine))
        await registry.open(config.adapters)

        prompts = Prompts()
        stack.callback(prompts.close)
        inputs = Inputs(spec, prompts, Attachments(memory))
        stack.callback(inputs.close)
        try:
            inference = InferenceService(spec, tokenizers.base, prompts, inputs, registry, engine)
        except InvalidArgumentError as error:
            raise StartupError(f"cannot load the model {spec.name}: {error}") from error
        adapters = AdapterService(registry, staging, engine, config.max_upload)
        inference_pb2_grpc.add_InferenceServiceServicer_to_server(inference, self._public.server)  # type: ignore[arg-type]
        inference_pb2_grpc.add_AdapterServiceServicer_to_server(adapters, self._public.server)  # type: ignore[arg-type]
        await self._public.start()
        stack.push_async_callback(self._stop_serving)

        await self._attached.wait()
        await registry.settle()
        gc.freeze()  # Otherwise each full collection walks all of torch and transformers, and stalls every stream.
        self._settled = True
        await self._public.set_serving(engine.executor is not None)
        log.info("Host memory for adapters: %s. State folder: %s.", format_size(host_memory), config.state_dir)
        log.info("Serving %s on %s.", spec.name, self._public.address)
        await (while_serving(self._public.address) if while_serving else asyncio.Event().wait())

    async def _start_executor_service(
        self, stack: AsyncExitStack, spec: ModelSpec, dtype: str, memory: SharedMemory
    ) -> None:
        config = self._config
        settings = executor_pb2.Settings(
            protocol_version=PROTOCOL_VERSION,
            model=str(spec.source.path),
            load_format=spec.source.format,
            quantize=config.quantize is not None,
            fp8_cache=config.kv_dtype == "fp8",
            image_memory=config.image_memory or 0,
            dtype=dtype,
            max_context=config.max_context or 0,
            max_batch_tokens=config.max_batch_tokens or 0,
            kv_memory=config.kv_memory or 0,
            adapter_memory=config.adapter_memory or 0,
            shared_memory=memory.path,
        )
        service = ExecutorService(settings, spec.fingerprint(dtype), self._engine, self._on_attach, self._on_loss)
        server = private_server(self._executor_address)
        executor_pb2_grpc.add_ExecutorServiceServicer_to_server(service, server)  # type: ignore[arg-type]
        await server.start()
        stack.push_async_callback(server.stop, 0.5)
        stack.callback(service.dismiss)

    async def _on_attach(self) -> None:
        self._attached.set()
        if self._settled:
            await self._public.set_serving(True)

    async def _on_loss(self, cause: str) -> None:
        self._failure = cause
        if self._executor_exit is None and (self._settled or not self._attached.is_set()):
            log.error("No executor: %s. Waiting for another.", cause)
        await self._public.set_serving(False)

    async def _stop_serving(self) -> None:
        await self._public.set_serving(False)
        self._engine.detach("the server is stopping")
        await self._public.server.stop(0.5)

    async def _watch(self, stop: asyncio.Event) -> None:
        await stop.wait()
        log.info("Stopping.")

    async def _watch_executor(self) -> None:
        if self._executor_exit is None:
            await asyncio.Event().wait()
            return
        status = await self._executor_exit()
        if self._attached.is_set() or not self._failure:
            raise StartupError(f"the executor exited with status {status}")
        raise StartupError(self._failure)
