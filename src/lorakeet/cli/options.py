"""The types of options, and the options that describe a model and its device, which several commands share."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from lorakeet.common.config import DTYPES, KERNELS, LOAD_FORMATS, ROUNDINGS
from lorakeet.common.logs import FORMAT_VARIABLE, LOG_FORMATS
from lorakeet.common.sizes import parse_size

Command = TypeVar("Command", bound=Callable[..., Any])

COUNT = click.IntRange(1, 2**31 - 1)
SECONDS = click.FloatRange(0, 10**7, min_open=True)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)


def together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """Joins several options into one decorator. --help lists them in the order given."""

    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def size(flag: str, help_text: str, default: str | None = None) -> Callable[[Command], Command]:
    """Makes an option that takes a size, such as 64MiB, and gives the command its bytes."""
    return click.option(flag, type=parse_size, metavar="SIZE", default=default, show_default=True, help=help_text)


def file(flag: str, help_text: str) -> Callable[[Command], Command]:
    """Makes an option that takes the path of an existing file."""
    return click.option(flag, type=FILE, help=help_text)


def parse_pairs(_context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    """Turns the values of a repeatable NAME=VALUE option into a dict."""
    pairs = {}
    for text in values:
        name, _, value = text.partition("=")
        if not name or not value or name in pairs:
            raise click.BadParameter(f"{text!r} is not {parameter.metavar} with a name of its own")
        pairs[name] = value
    return pairs


def _check_device(_context: click.Context, _parameter: click.Parameter, value: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", value):
        raise click.BadParameter(f"{value!r} is not auto, cpu, cuda or cuda:N")
    return value


model = click.option(
    "--model",
    required=True,
    metavar="ID|PATH",
    shell_complete=click.Path().shell_complete,
    help="The base model: a Hugging Face id, with :QUANT for GGUF, a folder or a GGUF file.",
)
revision = click.option("--revision", help="The branch, tag or commit of a Hugging Face model. Default: main.")
quantize = click.option(
    "--quantize",
    type=click.Choice(ROUNDINGS),
    help="Rounds the base model's weights as they are loaded. nf4 gives bitsandbytes' values, on which QLoRA "
    "trains, and nf4-double gives those of its double quantization.",
)
kv_dtype = click.option(
    "--kv-dtype", type=click.Choice(["auto", "fp8"]), default="auto", help="The KV cache's type. auto is --dtype."
)
load_format = click.option(
    "--load-format",
    type=click.Choice(("auto", *LOAD_FORMATS)),
    default="auto",
    help="Which weights to read, of a model that has several formats.",
)
dtype = click.option(
    "--dtype",
    type=click.Choice(("auto", *DTYPES)),
    default="auto",
    help="The type of weights, adapters and the KV cache. auto is the checkpoint's; float32 rounds nothing.",
)
device = click.option("--device", default="auto", callback=_check_device, help="auto, cpu, cuda or cuda:N.")
kernels = click.option(
    "--kernels",
    type=click.Choice(("auto", *KERNELS)),
    default="auto",
    help="auto is triton on a GPU and native on a CPU, where triton runs in its interpreter.",
)
log_format = click.option(
    "--log-format",
    type=click.Choice(LOG_FORMATS),
    default="text",
    show_default=True,
    envvar=FORMAT_VARIABLE,
    help="json writes each line of the log as an object.",
)
tuning = click.option(
    "--tuning",
    type=click.Path(exists=True, dir_okay=False),
    help="Tile sizes for the Triton kernels, from `make gpu-check`. Default: ~/.cache/lorakeet/tuning.toml, if any.",
)
kv_memory = size("--kv-memory", "The KV cache, such as 512MiB or 2GiB. Default: fitted to the machine.")
adapter_memory = size("--adapter-memory", "The adapter pool on the device. Default: fitted to the machine.")
