"""The scheduler process: it starts up, serves until told to stop, drains, and takes its parts down."""

import asyncio
import gc
import logging
import signal
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress

from lorakeet.common.config import SchedulerConfig
from lorakeet.common.errors import StartupError
from lorakeet.common.lifecycle import notify, tick_seconds
from lorakeet.common.sizes import format_size
from lorakeet.loading.identity import identify
from lorakeet.protos import executor_pb2
from lorakeet.scheduler.adapters.adapter_dirs import AdapterDirs
from lorakeet.scheduler.adapters.registry import Registry
from lorakeet.scheduler.assembly import Assembly, Core
from lorakeet.scheduler.engine.engine import Engine
from lorakeet.scheduler.engine.groups import Groups
from lorakeet.scheduler.gateway_process import GatewayProcess
from lorakeet.scheduler.services.listening import PublicServer
from lorakeet.scheduler.supervisor import Supervisor
from lorakeet.scheduler.text.tokenizer import Tokenizers
from lorakeet.scheduler.welcome import Trial, choose_trial, welcome

log = logging.getLogger(__name__)

TICKS_PER_EXECUTOR_TIMEOUT = 4
OWN_GROUP_PREFIX = "serve/"  # The supervisor's executors join groups with such names.
# At the default of 700 objects, every large step would start a collection. The others are lowered to make up for it.
COLLECTION_THRESHOLDS = (10_000, 2, 2)

# Work to do while the server is up, such as the demo. It is given the server's address.
WhileServing = Callable[[str], Awaitable[None]]


class Scheduler:
    """One run of the scheduler. With a `supervisor` it has executors of its own, and otherwise it waits for some."""

    def __init__(self, config: SchedulerConfig, supervisor: Supervisor | None, gateway: GatewayProcess | None) -> None:
        self._config = config
        self._supervisor = supervisor
        self._gateway = gateway
        self._teardown = AsyncExitStack()
        self._assembly = Assembly(config, self._teardown)
        self._gate = self._assembly.gate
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
        assembly = self._assembly
        public = PublicServer(config)
        adapter_dirs = AdapterDirs(config.adapter_dirs, config.allow_hub_adapters)
        adapter_names = [*config.adapters, *sorted(adapter_dirs.names() - config.adapters.keys())]
        core = assembly.build_core()
        self._resume = core.engine.resume
        core.engine.on_change = self._health_changed.set
        core.groups.on_hang = self._kill_if_supervised
        identity = await asyncio.to_thread(identify, assembly.spec, core.dtype)
        storage = assembly.open_storage(identity)

        # The executors load the model while this process loads the tokenizer and the adapters.
        await assembly.start_executor_service(core, identity, on_failure=self._note_executor_failure)
        tokenizers = await asyncio.to_thread(
            Tokenizers, assembly.spec, config.tool_call_format, config.reasoning_format
        )
        registry = await assembly.open_registry(core, storage, adapter_dirs, tokenizers)
        await assembly.start_public_services(core, public, registry, tokenizers, self._gateway)
        assembly.start_metrics(core, registry)
        if self._gateway is not None:
            await self._gateway.wait_until_ready()
        trial = await choose_trial(adapter_names, registry, assembly.spec.architecture, tokenizers.base)
        self._announce_listening(core)

        work = [
            self._serve_once_ready(core, public, registry, adapter_names, trial, while_serving),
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
        trial: Trial,
        while_serving: WhileServing | None,
    ) -> None:
        await self._wait_for_executors(core.engine)
        registry.check_command_line_fit()
        await registry.restore_pins()
        gc.freeze()  # Otherwise each full collection walks all of torch and transformers, and stalls every stream.
        gc.set_threshold(*COLLECTION_THRESHOLDS)
        await self._announce_serving(core, public, adapter_names, trial)
        await _race(self._serve(core.engine, public, while_serving), registry.follow_pins())

    # Starting

    def _handle_signals(self) -> None:
        loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, self._stop_signals.put_nowait, number)
        loop.add_signal_handler(signal.SIGHUP, self._reload_keys)
        self._teardown.callback(_ignore_reloads, loop)
        with suppress(StartupError):  # A reload may have been asked for while the model was being found.
            self._assembly.access.reload()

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

    async def _announce_serving(self, core: Core, public: PublicServer, adapter_names: list[str], trial: Trial) -> None:
        self._is_up = True
        await public.set_serving(core.engine.is_serving and not self._gate.is_closed)
        core.groups.open()
        log.info("Serving %s on %s.", self._assembly.spec.name, public.address)
        if self._gateway is not None:
            log.info("OpenAI's API is at %s.", self._gateway.url)
        gateway_url = self._gateway.url if self._gateway else None
        for line in welcome(self._config, core.overview.describe(), adapter_names, trial, public.address, gateway_url):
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
            self._assembly.access.reload()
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
