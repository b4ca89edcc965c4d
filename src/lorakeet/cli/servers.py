"""The commands that run a scheduler, an executor, or both."""

import logging
from functools import partial
from typing import Any

import click

from lorakeet import launch
from lorakeet.cli import options
from lorakeet.config import ExecutorConfig
from lorakeet.logs import set_up_logging

scheduler_options = options.together(
    options.model,
    options.load_format,
    click.option("--listen", default="127.0.0.1:50051", show_default=True, metavar="HOST:PORT"),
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
    options.dtype,
    click.option("--quantize", type=click.Choice(["int8"]), help="Rounds the base model's weights as they are loaded."),
    click.option("--kv-dtype", type=click.Choice(["auto", "fp8"]), default="auto", help="auto is --dtype."),
    click.option("--max-context", type=options.COUNT, metavar="N", help="Tokens in a request. Default: the model's."),
    click.option("--max-batch-tokens", type=options.COUNT, metavar="N", help="Tokens in a step."),
    options.kv_memory,
    options.adapter_memory,
    options.size("--image-memory", "Cached image features on the device. Default: fitted to the machine."),
    options.size("--adapter-host-memory", "Adapters staged in shared memory. Default: fitted to the machine."),
    options.size("--adapter-disk", "Adapters stored in the state folder. Default: no limit."),
    options.size("--max-upload", "The largest upload.", default="4GiB", show_default=True),
    click.option("--allow-hub-adapters", is_flag=True, help="Lets LoadAdapter fetch from Hugging Face."),
    click.option("--plans-in-flight", type=click.IntRange(1, 2), default=2, hidden=True),
)
SOCKET_HELP = "Default: a socket in a private folder for this user."


@click.command()
@scheduler_options
@options.device
@options.kernels
def serve(device: str, kernels: str, **settings: Any) -> None:
    """Runs a server: the scheduler here, and its executor as a child.

    Example: lorakeet serve --model HuggingFaceTB/SmolLM2-135M-Instruct --adapter-dir ./adapters
    """
    set_up_logging("scheduler")
    launch.serve(settings, device, kernels)


@click.command()
@scheduler_options
@click.option("--executor-listen", default=launch.default_socket, metavar="unix:PATH", help=SOCKET_HELP)
def scheduler(executor_listen: str, **settings: Any) -> None:
    """Runs the scheduler alone. It serves once `lorakeet executor` has joined.

    Example: lorakeet scheduler --model ./model --executor-listen unix:/run/lorakeet/executor.sock
    """
    set_up_logging("scheduler")
    launch.run_scheduler(settings, executor_listen)


@click.command()
@click.option("--scheduler", default=launch.default_socket, metavar="unix:PATH", help=SOCKET_HELP)
@click.option("--model", help="Its own copy of the scheduler's model. Default: the scheduler's folder.")
@options.together(options.device, options.dtype, options.kernels, options.kv_memory, options.adapter_memory)
def executor(**settings: Any) -> None:
    """Runs one executor, on the scheduler's host. What is not set here comes from the scheduler.

    Example: lorakeet executor --scheduler unix:/run/lorakeet/executor.sock --device cuda:0
    """
    set_up_logging("executor")
    logging.getLogger(__name__).info("Dialling the scheduler at %s.", settings["scheduler"])
    from lorakeet.executor.process import run_executor

    run_executor(ExecutorConfig(**settings))


@click.command()
@click.argument("question", default="Why is the sky blue?")
@options.device
def demo(question: str, device: str) -> None:
    """Streams the answers of a small model and three of its fine-tunes, side by side, from one batch.

    Example: lorakeet demo "How do magnets work?"
    """
    set_up_logging("scheduler", logging.WARNING)
    from lorakeet.demo import ADAPTERS, MODEL, show

    click.echo(f"Starting a server on {MODEL}. The first run downloads it (270 MB).", err=True)
    settings = {"model": MODEL, "listen": "127.0.0.1:0", "adapters": ADAPTERS}
    launch.serve(settings, device, "auto", partial(show, question))
