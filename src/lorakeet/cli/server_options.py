"""The options of the commands that run a server. Each sets the field of the same name in common/config.py."""

from collections.abc import Callable
from typing import Any

import click

from lorakeet.cli import options
from lorakeet.cli.gateway import origin_option
from lorakeet.cli.options import Command, file, size, together
from lorakeet.cli.registry import REGISTRY_HELP, STORE_HELP
from lorakeet.cli.settings import key_of
from lorakeet.common.config import LOGPROBS_MODES, REASONING_FORMATS, TOOL_CALL_FORMATS, SchedulerConfig

EVERY_RANK = "all"


class WithoutRange(click.Option):
    """--help leaves out its range, which only keeps out the absurd."""

    def get_help_extra(self, context: click.Context) -> click.types.OptionHelpExtra:
        extra = super().get_help_extra(context)
        extra.pop("range", None)
        return extra


def count(flag: str, help_text: str) -> Callable[[Command], Command]:
    """Makes an option that takes a positive integer, with SchedulerConfig's default."""
    default = getattr(SchedulerConfig, key_of(flag))
    return click.option(
        flag, cls=WithoutRange, type=options.COUNT, default=default, show_default=True, metavar="N", help=help_text
    )


def seconds(flag: str, help_text: str) -> Callable[[Command], Command]:
    """Makes an option that takes a duration, with SchedulerConfig's default."""
    default = getattr(SchedulerConfig, key_of(flag))
    return click.option(
        flag,
        cls=WithoutRange,
        type=options.SECONDS,
        default=default,
        show_default=True,
        metavar="SECONDS",
        help=help_text,
    )


def _parse_counts(_context: click.Context, _parameter: click.Parameter, value: str | None) -> tuple[int, ...]:
    if not value:
        return ()
    parts = value.split(",")
    if not all(part.strip().isdecimal() for part in parts):
        raise click.BadParameter(f"{value!r} is not a list of counts, such as 10,12,8")
    return tuple(int(part) for part in parts)


def _parse_expert_groups(context: click.Context, parameter: click.Parameter, value: str) -> int | str:
    return value if value == EVERY_RANK else int(options.COUNT(value, parameter, context))


def settle_expert_parallel(settings: dict[str, Any]) -> None:
    """Either of --expert-parallel and --tensor-parallel gives its number to the other, if that has none."""
    if settings["expert_parallel"] == EVERY_RANK:
        if settings["tensor_parallel"] == 1:
            raise click.UsageError("--expert-parallel needs a number of executors, its own or --tensor-parallel's")
        settings["expert_parallel"] = settings["tensor_parallel"]
    elif settings["tensor_parallel"] == 1:
        settings["tensor_parallel"] = settings["expert_parallel"]


def _check_names(_context: click.Context, _parameter: click.Parameter, names: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        if not name or not name.isprintable() or name != name.strip():
            raise click.BadParameter(f"{name!r} is not a name: it needs printable characters, and no space at its ends")
    return tuple(dict.fromkeys(names))


_executor_secret = file("--executor-secret-file", "The secret that the scheduler and its executors share over TCP.")
_grace_period = seconds("--grace-period", "How long open requests have to finish after SIGTERM.")

_model = together(
    options.model,
    click.option(
        "--served-model-name",
        "served_model_names",
        multiple=True,
        callback=_check_names,
        metavar="NAME",
        help="A name for the base model, which also answers to `base` and to --model. Repeatable; the first is shown.",
    ),
    options.revision,
    options.load_format,
    options.dtype,
    options.quantize,
    options.kv_dtype,
    click.option(
        "--speculate",
        metavar="ngram|CHECKPOINT",
        help="Guesses tokens from the text so far, or with EAGLE-3.",
    ),
    click.option(
        "--logprobs-mode",
        type=click.Choice(LOGPROBS_MODES),
        default=SchedulerConfig.logprobs_mode,
        show_default=True,
        help="Whether log-probabilities are the model's own, or those after penalties, temperature and cut-offs.",
    ),
    count("--max-context", "The most tokens in a request, with its output. Default: the model's."),
    count("--max-batch-tokens", "The most tokens in a step. Default: 512 on a CPU, and 4096 on a GPU."),
    options.kv_memory,
    size("--image-memory", "Cached image features on the device. Default: fitted to the machine."),
    # Only tests set this flag. It is hidden because every flag in --help must be kept in later releases.
    click.option("--plans-in-flight", type=click.IntRange(1, 2), default=2, hidden=True),
)

_formats = together(
    click.option(
        "--tool-call-format",
        type=click.Choice(("auto", "none", *TOOL_CALL_FORMATS)),
        default="auto",
        help="How the base model writes a tool call. auto goes by its chat template.",
    ),
    click.option(
        "--reasoning-format",
        type=click.Choice(("auto", "none", *REASONING_FORMATS)),
        default="auto",
        help="How the base model marks its thinking. auto goes by its chat template.",
    ),
)

_adapters = together(
    click.option(
        "--adapter",
        "adapters",
        multiple=True,
        callback=options.parse_pairs,
        metavar="NAME=SOURCE",
        help="An adapter, from a folder or a Hugging Face id. It is checked at start-up. Repeatable.",
    ),
    click.option(
        "--adapter-dir",
        "adapter_dirs",
        multiple=True,
        type=options.FOLDER,
        help="Each subfolder is an adapter of that name, read on first use. Repeatable.",
    ),
    click.option(
        "--state-dir", type=options.FOLDER, help="Keeps uploaded adapters across restarts. Default: temporary."
    ),
    options.adapter_memory,
    size("--adapter-host-memory", "Adapters staged in shared memory. Default: fitted to the machine."),
    size("--adapter-disk", "Adapters in the state folder. Default: no limit, or 16GiB of cache with --registry."),
    count(
        "--keep-versions", "Versions to keep of each adapter. Live, held, split and pinned ones stay even past this."
    ),
    click.option("--allow-hub-adapters", is_flag=True, help="Lets LoadAdapter fetch from Hugging Face."),
)

_fleet = together(
    click.option("--registry", metavar="URL", help=f"{REGISTRY_HELP} Needs lorakeet[fleet]."),
    click.option("--adapter-store", metavar="PLACE", help=STORE_HELP),
    seconds("--keep-unused-files", "How long the store keeps files that no version has. An upload must take less."),
    click.option("--allow-other-base", is_flag=True, help="Joins a registry whose first server had other weights."),
)

_replicas = together(
    count("--replicas", "Copies of the model."),
    count("--tensor-parallel", "Executors that split each layer."),
    click.option(
        "--expert-parallel",
        is_flag=False,
        flag_value=EVERY_RANK,
        default="1",
        callback=_parse_expert_groups,
        metavar="[N]",
        help="Deals experts out to N groups of those executors, or without N to each. Default: all split each expert.",
    ),
    count("--pipeline-parallel", "Stages that split the layers."),
    click.option(
        "--pipeline-layers", metavar="N,N,...", callback=_parse_counts, help="Layers in each stage. Default: even."
    ),
    click.option(
        "--executor-listen",
        multiple=True,
        metavar="unix:PATH|HOST:PORT",
        help="Where executors dial in. Repeatable. Default: a private socket.",
    ),
    _executor_secret,
    file("--executor-tls-cert", "Turns on TLS for executors over TCP."),
    file("--executor-tls-key", "Its private key."),
    seconds("--executor-timeout", "An executor that is silent for this long counts as lost."),
    seconds("--step-timeout", "An executor that takes this long for one step counts as lost."),
    seconds("--executor-wait", "How long requests wait when no executor is left."),
    _grace_period,
)

_access = together(
    click.option(
        "--listen", default=SchedulerConfig.listen, show_default=True, metavar="HOST:PORT", help="Serves gRPC there."
    ),
    click.option(
        "--http",
        metavar="HOST:PORT|unix:PATH",
        help="Also serves OpenAI's HTTP API there, such as 127.0.0.1:8000. Needs lorakeet[gateway]. Default: off.",
    ),
    origin_option,
    file("--api-keys", "A TOML file of keys. Every call then needs one."),
    file("--tls-cert", "Turns on TLS."),
    file("--tls-key", "Its private key."),
    file("--tls-client-ca", "Turns on mutual TLS: clients need a certificate signed by it."),
    click.option("--allow-unauthenticated", is_flag=True, help="Listens beyond loopback without keys or mutual TLS."),
    click.option(
        "--allow-control-tokens",
        is_flag=True,
        help="Reads a control token's spelling in a user or tool message as that token.",
    ),
    click.option("--metrics-listen", metavar="HOST:PORT", help="Serves Prometheus metrics. Default: off."),
    click.option(
        "--metrics-adapter-names",
        is_flag=True,
        help="Adds vllm:lora_requests_info, by which Kubernetes' inference gateway finds a server that has an adapter.",
    ),
)

_limits = together(
    count("--max-queue", "Open requests, running or waiting."),
    count("--max-tenant-queue", "Open requests of one tenant."),
    size("--max-message", "The largest gRPC message.", default="64MiB"),
    count("--max-prompt", "Characters or token ids in a prompt."),
    count("--max-images", "Images in a prompt."),
    count("--max-stops", "Stop strings in a request."),
    count("--max-stop-length", "Characters in a stop string."),
    size("--max-upload", "The largest upload.", default="4GiB"),
    seconds("--stall-timeout", "A client that has stopped reading for this long loses its request."),
)

scheduler_options = together(_model, _formats, _adapters, _fleet, _replicas, _access, _limits)

executor_options = together(
    _executor_secret,
    file("--ca-cert", "Turns on TLS, and trusts a scheduler whose certificate this signed."),
    click.option("--model", help="Its own copy of the scheduler's model. Default: the same path or id."),
    options.device,
    options.dtype,
    options.kernels,
    options.tuning,
    options.kv_memory,
    options.adapter_memory,
    _grace_period,
)
