"""Builds the scheduler's parts from its settings, and connects them."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass

from lorakeet.common.config import BASE_NAME, PROCESSED_LOGPROBS, SchedulerConfig
from lorakeet.common.credentials import read_secret
from lorakeet.common.errors import InvalidArgumentError, StartupError
from lorakeet.common.sizes import available_host_memory
from lorakeet.link.shared_memory import SharedMemory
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
from lorakeet.scheduler.text.tokenizer import Tokenizers
from lorakeet.scheduler.workers.prompts import Prompts

log = logging.getLogger(__name__)

HOST_MEMORY_SHARE = 0.15  # of free memory, the default budget for staged adapters
SERVER_STOP_SECONDS = 0.5  # that open calls get, when a gRPC server stops
FIT_TO_MACHINE = 0  # as a size in the executors' settings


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


class Assembly:
    """Its public methods are the steps of start-up, in order. Each adds its own undoing to `teardown`."""

    def __init__(self, config: SchedulerConfig, teardown: AsyncExitStack) -> None:
        self._config = config
        self._teardown = teardown
        check_addresses(config)
        self.access = Access(config.api_keys)
        # The model is found before the event loop starts, so that Ctrl-C ends a download.
        self.spec = ModelSpec.from_pretrained(config.model, config.load_format, revision=config.revision)
        self._shards = plan_shards(
            self.spec.architecture,
            config.tensor_parallel,
            config.pipeline_parallel,
            config.pipeline_layers,
            config.expert_parallel,
        )
        self._stats = Stats()
        self.gate = Gate(config)
        self._guides = DecodingGuides(config, self.spec)

    def build_core(self) -> Core:
        config = self._config
        dtype = self.spec.serving_dtype(config.dtype)
        memory = SharedMemory()
        host_budget = config.adapter_host_memory or int(HOST_MEMORY_SHARE * available_host_memory())
        staging = Staging(memory, host_budget)
        engine = Engine(staging, config, self._stats)
        groups = Groups(config, engine, self._stats)
        tracing = open_tracing(self.spec.name)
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
                self.spec.name,
                config.served_model_names,
                engine,
                self.gate,
                self._stats,
                tracing,
                dtype=dtype,
                processed_logprobs=config.logprobs_mode == PROCESSED_LOGPROBS,
            ),
        )

    def open_storage(self, identity: dict[str, str]) -> Storage:
        config = self._config
        if not config.registry:
            return self._teardown.enter_context(open_state_folder(config.state_dir, config.adapter_disk))
        from lorakeet.scheduler.adapters.shared.opening import open_shared_storage

        return self._teardown.enter_context(open_shared_storage(config, self.spec.name, identity))

    async def start_executor_service(
        self, core: Core, identity: dict[str, str], on_failure: Callable[[str], None]
    ) -> None:
        settings = self._executor_settings(core)
        secret_file = self._config.executor_secret_file
        secret = read_secret(secret_file) if secret_file else None
        server = executor_server(self._config)
        service = ExecutorService(settings, identity, core.groups, core.memory, on_failure, secret)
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
            model=self.spec.name,
            model_path=str(self.spec.source.path),
            load_format=self.spec.source.format,
            commit=self.spec.source.commit,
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

    async def open_registry(
        self, core: Core, storage: Storage, adapter_dirs: AdapterDirs, tokenizers: Tokenizers
    ) -> Registry:
        config = self._config
        reader = AdapterReader(self.spec, self._shards, core.dtype, tokenizers, config.quantize or "")
        base = BaseModel(names=(BASE_NAME, self.spec.name, *config.served_model_names), path=self.spec.source.path)
        registry = Registry(reader, adapter_dirs, storage, core.residency, base, config.keep_versions)
        await registry.open(config.adapters)
        return registry

    async def start_public_services(
        self,
        core: Core,
        public: PublicServer,
        registry: Registry,
        tokenizers: Tokenizers,
        gateway: GatewayProcess | None,
    ) -> None:
        inference = self._build_inference_service(core, registry, tokenizers)
        adapters = AdapterService(registry, core.residency, self.access, self._config.max_upload)
        lobby = Lobby(Rush(core.engine.hold_plans, public.round_trip))
        door = Door(self.access, self._config, lobby, self._stats)
        descriptors = inference_pb2.DESCRIPTOR.services_by_name
        inference_handler = door.handler_for(inference, descriptors["InferenceService"])
        adapters_handler = door.handler_for(adapters, descriptors["AdapterService"])
        public.server.add_generic_rpc_handlers([inference_handler, adapters_handler])
        if gateway is not None:
            public.listen_privately(gateway.server_socket)
        await public.start()
        self._teardown.push_async_callback(_stop_public_services, public, core.engine)

    def _build_inference_service(self, core: Core, registry: Registry, tokenizers: Tokenizers) -> InferenceService:
        config = self._config
        prompts = Prompts(config.max_prompt)
        chats = ChatRenderer(prompts)
        inputs = Inputs(self.spec.architecture, prompts, chats, Attachments(core.memory), config)
        for part in (chats, prompts, inputs, self._guides):
            self._teardown.callback(part.close)
        try:
            return InferenceService(
                self.spec, config, tokenizers.base, inputs, registry, core.overview, self.access, self._guides
            )
        except InvalidArgumentError as error:  # The model's generation_config.json has a bad default.
            raise StartupError(f"cannot load the model {self.spec.name}: {error}") from error

    def start_metrics(self, core: Core, registry: Registry) -> None:
        if not self._config.metrics_listen:
            return
        from lorakeet.scheduler.services.metrics import Metrics

        metrics = Metrics(
            self._config.metrics_listen, core.overview, registry.is_reachable, self._config.metrics_adapter_names
        )
        self._teardown.callback(metrics.close)
        log.info("Metrics are at http://%s/metrics.", metrics.address)


async def _stop_public_services(public: PublicServer, engine: Engine) -> None:
    await public.set_serving(False)
    engine.fail_all("the server is stopping; retry the request")
    await public.server.stop(SERVER_STOP_SECONDS)
