"""The commands that run a scheduler, an executor, or both."""

import logging
from functools import partial
from typing import Any

import click

from lorakeet.cli import launch, options
from lorakeet.cli.options import COUNT, FILE, SECONDS, size, together
from lorakeet.cli.settings import Configured
from lorakeet.common.config import ExecutorConfig, SchedulerConfig
from lorakeet.common.logs import set_up_logging


def number(flag: str, help_text: str, kind: Any = COUNT, **settings: Any) -> Any:
    """An option whose default is the config's."""
    default = getattr(SchedulerConfig, flag.removeprefix("--").replace("-", "_"))
    metavar = "SECONDS" if kind is SECONDS else "N"
    return click.option(
        flag, type=kind, default=default, show_default=True, metavar=metavar, help=help_text, **settings
    )


def file(flag: str, help_text: str) -> Any:
    return click.option(flag, type=FILE, help=help_text)


def _counts(_: click.Context, __: click.Parameter, value: str | None) -> tuple[int, ...]:
    if value and not all(part.strip().isdecimal() for part in value.split(",")):
        raise click.BadParameter(f"{value!r} is not a list of counts, such as 10,12,8")
    return tuple(map(int, value.split(","))) if value else ()


model_options = together(
    options.model,
    options.load_format,
    options.dtype,
    click.option("--quantize", type=click.Choice(["int8"]), help="Rounds the base model's weights as they are loaded."),
    click.option("--kv-dtype", type=click.Choice(["auto", "fp8"]), default="auto", help="auto is --dtype."),
    click.option(
        "--speculate", metavar="ngram|CHECKPOINT", help="Guesses tokens from the text so far, or with EAGLE-3."
    ),
    number("--max-context", "Tokens in a request. Default: the model's."),
    number("--max-batch-tokens", "Tokens in a step."),
    options.kv_memory,
    size("--image-memory", "Cached image features on the device. Default: fitted to the machine."),
    click.option("--plans-in-flight", type=click.IntRange(1, 2), default=2, hidden=True),
)
adapter_options = together(
    click.option(
        "--adapter",
        "adapters",
        multiple=True,
        callback=options.pairs,
        metavar="NAME=SOURCE",
        help="A folder or a Hugging Face id, checked at start-up. Repeatable.",
    ),
    click.option(
        "--adapter-dir",
        "adapter_dirs",
        multiple=True,
        type=options.FOLDER,
        help="Each subfolder is an adapter of that name, read on first use. Repeatable.",
    ),
    click.option("--state-dir", type=options.FOLDER, help="Keeps loaded and uploaded adapters. Default: temporary."),
    options.adapter_memory,
    size("--adapter-host-memory", "Adapters staged in shared memory. Default: fitted to the machine."),
    size("--adapter-disk", "Adapters stored in the state folder. Default: no limit."),
    click.option("--allow-hub-adapters", is_flag=True, help="Lets LoadAdapter fetch from Hugging Face."),
)
secret_option = file("--executor-secret-file", "The secret that the scheduler and its executors share over TCP.")
grace_option = number("--grace-period", "For open requests to finish after SIGTERM.", SECONDS)
executor_options = together(
    number("--replicas", "Copies of the model."),
    number("--tensor-parallel", "Executors that split each layer."),
    number("--pipeline-parallel", "Stages that split the layers."),
    click.option("--pipeline-layers", metavar="N,N,...", callback=_counts, help="Each stage's. Default: even."),
    click.option(
        "--executor-listen",
        multiple=True,
        metavar="unix:PATH|HOST:PORT",
        help="Where executors dial in. Repeatable. Default: a private socket.",
    ),
    secret_option,
    file("--executor-tls-cert", "Turns on TLS for executors over TCP."),
    file("--executor-tls-key", "Its private key."),
    number("--executor-timeout", "Of silence, after which an executor counts as lost.", SECONDS),
    number("--step-timeout", "For one step, likewise.", SECONDS),
    number("--executor-wait", "That requests wait when no executor is left.", SECONDS),
    grace_option,
)
access_options = together(
    click.option("--listen", default="127.0.0.1:50051", show_default=True, metavar="HOST:PORT"),
    file("--api-keys", "A TOML file of keys. Every call then needs one."),
    file("--tls-cert", "Turns on TLS."),
    file("--tls-key", "Its private key."),
    file("--tls-client-ca", "Turns on mutual TLS: clients need a certificate signed by it."),
    click.option("--allow-unauthenticated", is_flag=True, help="Listens beyond loopback without keys or mutual TLS."),
    click.option("--metrics-listen", metavar="HOST:PORT", help="Serves Prometheus metrics. Default: off."),
)
limit_options = together(
    number("--max-queue", "Open requests, running or waiting."),
    number("--max-tenant-queue", "Those of one tenant."),
    size("--max-message", "The largest gRPC message.", default="64MiB", show_default=True),
    number("--max-prompt", "Characters or token ids in a prompt."),
    number("--max-images", "Images in a prompt."),
    number("--max-stops", "Stop strings in a request."),
    number("--max-stop-length", "Characters in a stop string."),
    size("--max-upload", "The largest upload.", default="4GiB", show_default=True),
    number("--stall-timeout", "After which a client that has stopped reading loses its request.", SECONDS),
)
scheduler_options = together(model_options, adapter_options, executor_options, access_options, limit_options)


@click.command(cls=Configured)
@together(scheduler_options, options.device, options.kernels)
def serve(device: str, kernels: str, **settings: Any) -> None:
    """Runs a server: the scheduler here, and its executors as children.

    Example: lorakeet serve --model HuggingFaceTB/SmolLM2-135M-Instruct --adapter-dir ./adapters
    """
    set_up_logging("scheduler")
    launch.serve(settings, device, kernels)


@click.command(cls=Configured)
@scheduler_options
def scheduler(**settings: Any) -> None:
    """Runs the scheduler alone. It serves once a replica's executors have joined.

    Example: lorakeet scheduler --model ./model --executor-listen unix:/run/lorakeet/executor.sock
    """
    set_up_logging("scheduler")
    launch.run_scheduler(settings | {"executor_listen": settings["executor_listen"] or (launch.default_socket(),)})


@click.command(cls=Configured)
@click.option(
    "--scheduler",
    default=launch.default_socket,
    metavar="unix:PATH|HOST:PORT",
    help="Its --executor-listen. Default: its private socket.",
)
@together(secret_option, file("--ca-cert", "Turns on TLS, and trusts a scheduler whose certificate this signed."))
@click.option("--model", help="Its own copy of the scheduler's model. Default: the same path or id.")
@together(options.device, options.dtype, options.kernels, options.kv_memory, options.adapter_memory, grace_option)
def executor(**settings: Any) -> None:
    """Runs one executor, on any host. What is not set here comes from the scheduler, or from torchrun.

    Example: lorakeet executor --scheduler unix:/run/lorakeet/executor.sock --device cuda:0
    """
    from lorakeet.executor.process.lifecycle import Lifecycle

    set_up_logging("executor")
    life = Lifecycle(supervised=False, grace_period=settings["grace_period"])
    logging.getLogger(__name__).info("Dialling the scheduler at %s.", settings["scheduler"])
    from lorakeet.executor.process.process import Launch, run_executor

    run_executor(ExecutorConfig(**settings), life, Launch.from_torchrun())


@click.command()
@click.argument("question", default="Why is the sky blue?")
@options.device
def demo(question: str, device: str) -> None:
    """Streams the answers of a small model and three of its fine-tunes, side by side, from one batch.

    Example: lorakeet demo "How do magnets work?"
    """
    set_up_logging("scheduler", logging.WARNING)
    from lorakeet.cli.demo import ADAPTERS, MODEL, show

    click.echo(f"Starting a server on {MODEL}. The first run downloads it (270 MB).", err=True)
    settings = {"model": MODEL, "listen": "127.0.0.1:0", "adapters": ADAPTERS}
    launch.serve(settings, device, "auto", partial(show, question))
