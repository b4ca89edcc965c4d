"""Options that several commands have."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from lorakeet.common.config import DTYPES, KERNELS, LOAD_FORMATS
from lorakeet.common.sizes import parse_size

if TYPE_CHECKING:
    from lorakeet.clients import Client

Command = TypeVar("Command", bound=Callable[..., Any])
COUNT = click.IntRange(1, 2**31 - 1)
SECONDS = click.FloatRange(0, 10**7, min_open=True)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)


def together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def size(flag: str, help_text: str, **settings: Any) -> Callable[[Command], Command]:
    return click.option(flag, type=parse_size, metavar="SIZE", help=help_text, **settings)


def pairs(_: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    parsed = {}
    for value in values:
        name, _equals, rest = value.partition("=")
        if not name or not rest or name in parsed:
            raise click.BadParameter(f"{value!r} is not {parameter.metavar} with a name of its own")
        parsed[name] = rest
    return parsed


def _device(_: click.Context, __: click.Parameter, value: str) -> str:
    if value not in ("auto", "cpu", "cuda") and not (value.startswith("cuda:") and value[5:].isdecimal()):
        raise click.BadParameter(f"{value!r} is not auto, cpu, cuda or cuda:N")
    return value


model = click.option("--model", required=True, help="A Hugging Face id, a folder or a GGUF file.")
load_format = click.option(
    "--load-format", type=click.Choice(("auto", *LOAD_FORMATS)), default="auto", help="For a model that has several."
)
dtype = click.option(
    "--dtype",
    type=click.Choice(("auto", *DTYPES)),
    default="auto",
    help="Of weights, adapters and the KV cache. auto is the checkpoint's; float32 rounds nothing.",
)
device = click.option("--device", default="auto", callback=_device, help="auto, cpu, cuda or cuda:N.")
kernels = click.option(
    "--kernels",
    type=click.Choice(("auto", *KERNELS)),
    default="auto",
    help="auto is triton on a GPU and native on a CPU, where triton runs in its interpreter.",
)
kv_memory = size("--kv-memory", "The KV cache, such as 512MiB or 2GiB. Default: fitted to the machine.")
adapter_memory = size("--adapter-memory", "The adapter pool on the device. Default: fitted to the machine.")
address = click.option(
    "--server", default="127.0.0.1:50051", show_default=True, metavar="HOST:PORT", envvar="LORAKEET_SERVER"
)
api_key = click.option(
    "--api-key", envvar="LORAKEET_API_KEY", help="Safer as LORAKEET_API_KEY, which `ps` does not show."
)
tls = together(
    click.option("--tls", is_flag=True, help="Uses TLS, trusting the usual authorities."),
    click.option("--ca-cert", type=FILE, help="Uses TLS, trusting this one."),
    click.option("--client-cert", type=FILE, help="For mutual TLS."),
    click.option("--client-key", type=FILE, help="Its private key."),
)
server = together(address, api_key, tls)


def take_connection(settings: dict[str, Any]) -> dict[str, Any]:
    """Removes the values of `server`'s options from a command's, and returns them as a client's arguments."""
    return {name: settings.pop(name) for name in ("server", "api_key", "tls", "ca_cert", "client_cert", "client_key")}


@contextmanager
def connect(connection: dict[str, Any]) -> Iterator["Client"]:
    import grpc

    from lorakeet.clients import Client, ServerError

    address = connection["server"]
    try:
        with Client(**connection) as client:
            yield client
    except ServerError as error:
        hint = f" (is `lorakeet serve` ready at {address}?)" if error.code == grpc.StatusCode.UNAVAILABLE else ""
        raise click.ClickException(f"{error}{hint}") from error
    except BrokenPipeError:
        raise  # click ends quietly for this one.
    except (OSError, ValueError) as error:
        raise click.ClickException(str(error)) from error
