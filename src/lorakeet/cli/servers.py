"""The commands that run a scheduler, an executor, or both."""

import logging
from typing import Any

import click

from lorakeet.cli import launch, options
from lorakeet.cli.server_help import ServerCommand
from lorakeet.cli.server_options import executor_options, scheduler_options, settle_expert_parallel
from lorakeet.cli.settings import ConfigFile, make_configurable
from lorakeet.common.config import ExecutorConfig
from lorakeet.common.lifecycle import heavy_imports
from lorakeet.common.logs import set_up_logging

log = logging.getLogger(__name__)


@click.command(cls=ServerCommand)
@scheduler_options
@options.device
@options.kernels
@options.tuning
@options.log_format
def serve(device: str, kernels: str, tuning: str | None, log_format: str, **settings: Any) -> None:
    """Runs a server: the scheduler here, and its executors as children.

    Example: lorakeet serve --model HuggingFaceTB/SmolLM2-135M-Instruct --adapter-dir ./adapters --http 127.0.0.1:8000
    """
    set_up_logging("scheduler", log_format=log_format)
    settle_expert_parallel(settings)
    launch.serve(settings, device=device, kernels=kernels, tuning=tuning)


@click.command(cls=ServerCommand)
@scheduler_options
@options.log_format
def scheduler(log_format: str, **settings: Any) -> None:
    """Runs the scheduler alone. It serves once a replica's executors have joined.

    Example: lorakeet scheduler --model ./model --executor-listen unix:/run/lorakeet/executor.sock
    """
    set_up_logging("scheduler", log_format=log_format)
    settle_expert_parallel(settings)
    if not settings["executor_listen"]:
        settings["executor_listen"] = (launch.default_socket(),)
    launch.run_scheduler(settings)


@click.command()
@click.option(
    "--scheduler",
    default=launch.default_socket,
    metavar="unix:PATH|HOST:PORT",
    help="Its --executor-listen. Default: its private socket.",
)
@executor_options
@options.log_format
def executor(log_format: str, **settings: Any) -> None:
    """Runs one executor, on any host. What is not set here comes from the scheduler, or from torchrun.

    Example: lorakeet executor --scheduler unix:/run/lorakeet/executor.sock --device cuda:0
    """
    from lorakeet.executor.process.launch import Launch
    from lorakeet.executor.process.lifecycle import Lifecycle

    set_up_logging("executor", log_format=log_format)
    config = ExecutorConfig(**settings)
    lifecycle = Lifecycle(supervised=False, grace_period=config.grace_period)
    log.info("Dialling the scheduler at %s.", config.scheduler)

    # This import takes seconds, during which the lifecycle already answers signals.
    with heavy_imports():
        from lorakeet.executor.process.process import run_executor

    run_executor(config, lifecycle, Launch.from_torchrun())


make_configurable(serve, ConfigFile(server_command=serve, executor_command=executor))
make_configurable(scheduler, ConfigFile(server_command=scheduler, executor_command=executor))
# An executor may share its file with either of the two, and `serve` has every setting that `scheduler` has.
make_configurable(executor, ConfigFile(server_command=serve, executor_command=executor))
