"""The scheduler process: it puts its parts together, serves until told to stop, drains, and takes them down."""

import asyncio
import gc
import logging
import signal
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

from lorakeet.common.config import BASE_NAME, PROCESSED_LOGPROBS, SchedulerConfig
from lorakeet.common.credentials import read_secret
from lorakeet.common.errors import InvalidArgumentError, StartupError
from lorakeet.common.lifecycle import notify, tick_seconds
from lorakeet.common.sizes import available_host_memory, format_size
from lorakeet.link.shared_memory import SharedMemory
from lorakeet.loading.identity import identify
from lorakeet.loading.spec import ModelSpec
from lorakeet.models.sharding import plan_shards
from lorakeet.protos import executor_pb2, executor_pb2_grpc, inference_pb2
from lorakeet.scheduler.adapters.adapter_dirs import AdapterDirs
from lorakeet.scheduler.adapters.ledger.interface import Storage
from lorakeet.scheduler.adapters.names import BaseModel
from lorakeet.scheduler.adapters.reader import AdapterReader
from lorakeet.scheduler.adapters.registry import Registry
from lorakeet.scheduler.adapters.residency.interface import Residency
from lorakeet.scheduler.adapters.residency.server import ServerResidency
from lorakeet.scheduler.adapters.residency.staging import Staging
from lorakeet.scheduler.adapters.state_folder import open_state_folder
from lorakeet.scheduler.chat.rendering import ChatRenderer
from lorakeet.scheduler.decoding.guides import DecodingGuides
from lorakeet.scheduler.engine.engine import Engine
from lorakeet.scheduler.engine.groups import Groups
from lorakeet.scheduler.engine.stats import Stats
from lorakeet.scheduler.gateway_process import GatewayProcess
from lorakeet.scheduler.inputs.attachments import Attachments
from lorakeet.scheduler.inputs.inputs import Inputs
from lorakeet.scheduler.services.access import Access
from lorakeet.scheduler.services.adapters import AdapterService
from lorakeet.scheduler.services.door import Door
from lorakeet.scheduler.services.executors import ExecutorService
from lorakeet.scheduler.services.gate import Gate
from lorakeet.scheduler.services.inference import InferenceService
from lorakeet.scheduler.services.listening import PublicServer, check_addresses, executor_server
from lorakeet.scheduler.services.lobby import Lobby
from lorakeet.scheduler.services.overview import Overview
from lorakeet.scheduler.services.rush import Rush
from lorakeet.scheduler.services.tracing import open_tracing
from lorakeet.scheduler.supervisor import Supervisor
from lorakeet.scheduler.text.tokenizer import Tokenizers
from lorakeet.scheduler.welcome import welcome
from lorakeet.scheduler.workers.prompts import Prompts

log = logging.getLogger(__name__)

HOST_MEMORY_SHARE = 0.15  # of free memory, the default budget for staged adapters
SERVER_STOP_SECONDS = 0.5  # that open calls get, when a gRPC server stops
TICKS_PER_EXECUTOR_TIMEOUT = 4
OWN_GROUP_PREFIX = "serve/"  # The supervisor's executors join groups with such names.
FIT_TO_MACHINE = 0  # as a size in the executors' settings
# At the default of 700 objects, every large step would start a collection. The others are lowered to make up for it.
COLLECTION_THRESHOLDS = (10_000, 2, 2)

# Work to do while the server is up, such as the demo. It is given the server's address.
WhileServing = Callable[[str], Awaitable[None]]


@dataclass(frozen=True)
class Core:
    """The parts that run requests. The services and the registry are built around them."""

    dtype: str
    memory: SharedMemory
    host_budget: int  # bytes, for staged adapters
    residency: Residency
    engine: Engine
    groups: Groups
    overview: Overview


class Scheduler:
    """One run of the scheduler. With a `supervisor` it has executors of its own, and otherwise it waits for some."""

    def __init__(self, config: SchedulerConfig, supervisor: Supervisor | None, gateway: GatewayProcess | None) -> None:
        self._config = config
        self._supervisor = supervisor
        self._gateway = gateway
        check_addresses(config)
        self._access = Access(config.api_keys)
        # The model is found before the event loop starts, so that Ctrl-C ends a download.
        self._spec = ModelSpec.from_pretrained(config.model, config.load_format, revision=config.revision)
        self._shards = plan_shards(
            self._spec.architecture,
            config.tensor_parallel,
            config.pipeline_parallel,
            config.pipeline_layers,
            config.expert_parallel,
        )
        self._stats = Stats()
        self._gate = Gate(config)
        self._guides = DecodingGuides(config, self._spec)

        self._teardown = AsyncExitStack()  # Each step of start-up adds its own undoing.
        self._resume: Callable[[], None] = lambda: None  # The engine's, once there is one.
        self._stop_signals: asyncio.Queue[int] = asyncio.Queue()
        self._health_changed = asyncio.Event()  # A replica came or went, or draining began.
        self._is_up = False
        self._first_executor_failure = ""

    async def run(self, while_serving: WhileServing | None = None) -> None:
        """Serves until a signal comes, or until `while_serving` returns."""
        self._handle_signals()
        async with self._teardown:
            await _race(self._start_and_serve(while_serving), self._wait_for_stop(drains=while_serving is None))

    async def _start_and_serve(self, while_serving: WhileServing | None) -> None:
        config = self._config
        public = PublicServer(config)
        adapter_dirs = AdapterDirs(config.adapter_dirs, config.allow_hub_adapters)
        adapter_names = [*config.adapters, *sorted(adapter_dirs.names() - config.adapters.keys())]
        core = self._build_core()
        identity = await asyncio.to_thread(identify, self._spec, core.dtype)
        storage = self._open_storage(identity)

        # The executors load the model while this process loads the tokenizer and the adapters.
        await self._start_executor_service(core, identity)
        tokenizers = await asyncio.to_thread(Tokenizers, self._spec, config.tool_call_format, config.reasoning_format)
        registry = await self._open_registry(core, storage, adapter_dirs, tokenizers)
        await self._start_public_services(core, public, registry, tokenizers)
        self._start_metrics(core, registry)
        if self._gateway is not None:
            await self._gateway.wait_until_ready()
        self._announce_listening(core)

        work = [
            self._serve_once_ready(core, public, registry, adapter_names, while_serving),
            self._keep_time(core.groups),
            registry.follow(),
        ]
        if self._gateway is not None:
            work.append(self._gateway.keep_running())
        await _race(*work)

    async def _serve_once_ready(
        self,
        core: Core,
        public: PublicServer,
        registry: Registry,
        adapter_names: list[str],
        while_serving: WhileServing | None,
    ) -> None:
        await self._wait_for_executors(core.engine)
        registry.check_command_line_fit()
        await registry.restore_pins()
        gc.freeze()  # Otherwise each full collection walks all of torch and transformers, and stalls every stream.
        gc.set_threshold(*COLLECTION_THRESHOLDS)
        await self._announce_serving(core, public, adapter_names)
        await _race(self._serve(core.engine, public, while_serving), registry.follow_pins())

    # The steps of start-up, in order

    def _handle_signals(self) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self._stop_signals.put_nowait, number)
        loop.add_signal_handler(signal.SIGHUP, self._reload_keys)
        self._teardown.callback(_ignore_reloads, loop)
        with suppress(StartupError):  # A reload may have been asked for while the model was being found.
            self._access.reload()

    def _build_core(self) -> Core:
        config = self._config
        dtype = self._spec.serving_dtype(config.dtype)
        memory = SharedMemory()
        host_budget = config.adapter_host_memory or int(HOST_MEMORY_SHARE * available_host_memory())
        staging = Staging(memory, host_budget)
        engine = Engine(staging, config, self._stats)
        self._resume = engine.resume
        engine.on_change = self._health_changed.set
        groups = Groups(config, engine, self._stats)
        groups.on_hang = self._kill_if_supervised
        tracing = open_tracing(self._spec.name)
        if tracing:
            self._teardown.push_async_callback(asyncio.to_thread, tracing.close)
        return Core(
            dtype=dtype,
            memory=memory,
            host_budget=host_budget,
            residency=ServerResidency(staging, engine),
            engine=engine,
            groups=groups,
            overview=Overview(
                self._spec.name,
                config.served_model_names,
                engine,
                self._gate,
                self._stats,
                tracing,
                dtype=dtype,
                processed_logprobs=config.logprobs_mode == PROCESSED_LOGPROBS,
            ),
        )

    def _open_storage(self, identity: dict[str, str]) -> Storage:
        config = self._config
        if not config.registry:
            return self._teardown.enter_context(open_state_folder(config.state_dir, config.adapter_disk))
        from lorakeet.scheduler.adapters.shared.opening import open_shared_storage

        return self._teardown.enter_context(open_shared_storage(config, self._spec.name, identity))

    async def _start_executor_service(self, core: Core, identity: dict[str, str]) -> None:
        settings = self._executor_settings(core)
        secret_file = self._config.executor_secret_file
        secret = read_secret(secret_file) if secret_file else None
        server = executor_server(self._config)
        service = ExecutorService(settings, identity, core.groups, core.memory, self._note_executor_failure, secret)
        executor_pb2_grpc.add_ExecutorServiceServicer_to_server(service, server)  # type: ignore[arg-type]
        await server.start()
        self._teardown.push_async_callback(server.stop, SERVER_STOP_SECONDS)
        self._teardown.callback(core.groups.stop)

    def _executor_settings(self, core: Core) -> executor_pb2.Settings:
        """Returns what each executor is told when it joins."""
        config = self._config
        first_shard_of_each_stage = self._shards[:: config.tensor_parallel]
        return executor_pb2.Settings(
            run=core.memory.run,
            shared_memory=core.memory.path,
            model=self._spec.name,
            model_path=str(self._spec.source.path),
            load_format=self._spec.source.format,
            commit=self._spec.source.commit,
            dtype=core.dtype,
            quantize=config.quantize or "",
            fp8_cache=config.kv_dtype == "fp8",
            max_context=config.max_context or FIT_TO_MACHINE,
            max_batch_tokens=config.max_batch_tokens or FIT_TO_MACHINE,
            kv_memory=config.kv_memory or FIT_TO_MACHINE,
            adapter_memory=config.adapter_memory or FIT_TO_MACHINE,
            image_memory=config.image_memory or FIT_TO_MACHINE,
            tensor_parallel=config.tensor_parallel,
            expert_parallel=config.expert_parallel,
            stage_layers=[len(shard.layers) for shard in first_shard_of_each_stage],
            draft_tokens=self._guides.draft_tokens,
            draft_model=self._guides.draft_model,
        )

    async def _open_registry(
        self, core: Core, storage: Storage, adapter_dirs: AdapterDirs, tokenizers: Tokenizers
    ) -> Registry:
        config = self._config
        reader = AdapterReader(self._spec, self._shards, core.dtype, tokenizers, config.quantize or "")
        base = BaseModel(names=(BASE_NAME, self._spec.name, *config.served_model_names), path=self._spec.source.path)
        registry = Registry(reader, adapter_dirs, storage, core.residency, base, config.keep_versions)
        await registry.open(config.adapters)
        return registry

    async def _start_public_services(
        self, core: Core, public: PublicServer, registry: Registry, tokenizers: Tokenizers
    ) -> None:
        inference = self._build_inference_service(core, registry, tokenizers)
        adapters = AdapterService(registry, core.residency, self._access, self._config.max_upload)
        lobby = Lobby(Rush(core.engine.hold_plans, public.round_trip))
        door = Door(self._access, self._config, lobby, self._stats)
        descriptors = inference_pb2.DESCRIPTOR.services_by_name
        inference_handler = door.handler_for(inference, descriptors["InferenceService"])
        adapters_handler = door.handler_for(adapters, descriptors["AdapterService"])
        public.server.add_generic_rpc_handlers([inference_handler, adapters_handler])
        if self._gateway is not None:
            public.listen_privately(self._gateway.server_socket)
        await public.start()
        self._teardown.push_async_callback(_stop_public_services, public, core.engine)

    def _build_inference_service(self, core: Core, registry: Registry, tokenizers: Tokenizers) -> InferenceService:
        config = self._config
        prompts = Prompts(config.max_prompt)
        chats = ChatRenderer(prompts)
        inputs = Inputs(self._spec.architecture, prompts, chats, Attachments(core.memory), config)
        for part in (chats, prompts, inputs, self._guides):
            self._teardown.callback(part.close)
        try:
            return InferenceService(
                self._spec, config, tokenizers.base, inputs, registry, core.overview, self._access, self._guides
            )
        except InvalidArgumentError as error:  # The model's generation_config.json has a bad default.
            raise StartupError(f"cannot load the model {self._spec.name}: {error}") from error

    def _start_metrics(self, core: Core, registry: Registry) -> None:
        if not self._config.metrics_listen:
            return
        from lorakeet.scheduler.services.metrics import Metrics

        metrics = Metrics(
            self._config.metrics_listen, core.overview, registry.is_reachable, self._config.metrics_adapter_names
        )
        self._teardown.callback(metrics.close)
        log.info("Metrics are at http://%s/metrics.", metrics.address)

    def _announce_listening(self, core: Core) -> None:
        host_budget = format_size(core.host_budget)
        log.info("Host memory for adapters: %s. State folder: %s.", host_budget, self._config.state_dir)
        if self._supervisor is None:
            notify("READY=1")  # Executors' units may be ordered after this one.

    async def _wait_for_executors(self, engine: Engine) -> None:
        """Waits for all of the supervisor's replicas, or without a supervisor for the first that joins."""
        if self._supervisor is None:
            await self._wait_for_replicas(engine, count=1)
        else:
            all_replicas = self._wait_for_replicas(engine, count=self._config.replicas)
            await _race(all_replicas, self._fail_when_an_executor_exits(self._supervisor))

    async def _wait_for_replicas(self, engine: Engine, count: int) -> None:
        while len(engine.replicas) < count:
            await self._health_changed.wait()
            self._health_changed.clear()

    async def _fail_when_an_executor_exits(self, supervisor: Supervisor) -> None:
        status = await supervisor.first_exit()
        raise StartupError(self._first_executor_failure or f"an executor exited with status {status}")

    async def _announce_serving(self, core: Core, public: PublicServer, adapter_names: list[str]) -> None:
        self._is_up = True
        await public.set_serving(core.engine.is_serving and not self._gate.is_closed)
        core.groups.open()
        log.info("Serving %s on %s.", self._spec.name, public.address)
        if self._gateway is not None:
            log.info("OpenAI's API is at %s.", self._gateway.url)
        gateway_url = self._gateway.url if self._gateway else None
        for line in welcome(self._config, core.overview.describe(), adapter_names, public.address, gateway_url):
            log.info("%s", line)
        notify("READY=1")

    # While serving

    async def _serve(self, engine: Engine, public: PublicServer, while_serving: WhileServing | None) -> None:
        """Runs the background work. It returns only when `while_serving` does."""
        work: list[Awaitable[None]] = [self._report_health(engine, public)]
        if self._supervisor is not None:
            work.append(self._supervisor.keep_running())
        if while_serving is not None:
            work.append(while_serving(public.address))
        await _race(*work)

    async def _report_health(self, engine: Engine, public: PublicServer) -> None:
        while True:
            await self._health_changed.wait()
            self._health_changed.clear()
            await public.set_serving(engine.is_serving and not self._gate.is_closed)

    async def _keep_time(self, groups: Groups) -> None:
        """Drives the executors' timeouts, and feeds systemd's watchdog, which thus sees the event loop stall."""
        seconds = min(tick_seconds(), self._config.executor_timeout / TICKS_PER_EXECUTOR_TIMEOUT)
        while True:
            notify("WATCHDOG=1")
            await asyncio.sleep(seconds)
            groups.tick(seconds)

    def _kill_if_supervised(self, hung: executor_pb2.Join) -> None:
        """Kills a hung executor of this process's own, so that the supervisor replaces it."""
        if self._supervisor is not None and hung.group.startswith(OWN_GROUP_PREFIX):
            self._supervisor.kill(hung.pid)

    def _note_executor_failure(self, cause: str) -> None:
        if not self._first_executor_failure:
            self._first_executor_failure = cause
        ends_start_up = self._supervisor is not None and not self._is_up
        if not ends_start_up:  # Otherwise the StartupError tells the cause.
            log.error("An executor could not start: %r.", cause)

    def _reload_keys(self) -> None:
        if not self._config.api_keys:
            log.info("There are no API keys to read again.")
            return
        try:
            self._access.reload()
        except StartupError as error:
            log.error("The old API keys stay: %s", error)
        else:
            log.info("The API keys were read again.")

    # Stopping

    async def _wait_for_stop(self, drains: bool) -> None:
        await self._stop_signals.get()
        notify("STOPPING=1")
        # Requests run from the first replica on, which may be before the gateway or the other replicas are up.
        may_have_open_requests = self._gate.open > 0 or (self._is_up and self._gateway is not None)
        if drains and may_have_open_requests:
            await self._drain()
        log.info("Stopping.")

    async def _drain(self) -> None:
        """Refuses new requests, and waits for the open ones until the grace period ends or another signal comes."""
        grace_period = self._config.grace_period
        work = f"{self._gate.open} requests" if self._gate.open else "the gateway's replies"
        log.info("Finishing %s, for up to %g s. Another signal stops at once.", work, grace_period)
        draining = asyncio.create_task(self._finish_requests())  # It closes the gate before health is next reported.
        self._health_changed.set()
        await _race(draining, asyncio.sleep(grace_period), self._stop_signals.get())

    async def _finish_requests(self) -> None:
        self._resume()
        await self._gate.drain()
        # A reply that has ended here may still be on its way through the gateway.
        if self._gateway is not None and self._is_up:
            await self._gateway.finish()


def _ignore_reloads(loop: asyncio.AbstractEventLoop) -> None:
    """The event loop would otherwise give SIGHUP its default meaning as it closes, before the last cleaning up."""
    loop.remove_signal_handler(signal.SIGHUP)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)


async def _stop_public_services(public: PublicServer, engine: Engine) -> None:
    await public.set_serving(False)
    engine.fail_all("the server is stopping; retry the request")
    await public.server.stop(SERVER_STOP_SECONDS)


async def _race(*work: Awaitable[object]) -> None:
    """Runs all the work until one piece ends, cancels the rest, and passes on that piece's failure."""
    tasks = [asyncio.ensure_future(piece) for piece in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    done.pop().result()
