"""What a program can rely on in this checkout, as a set of lines that a later release must all keep."""

import inspect
import re
import typing
import urllib.request

import click

import lorakeet.clients
import lorakeet.lora
from lorakeet.cli import main
from lorakeet.clients.gateway.routes import ROUTES
from tests.support.calls import GREEDY, ask

METRICS_FLAGS = ("--metrics-listen", "127.0.0.1:0")


def commands(command=main, path="lorakeet"):
    """A config key is its flag's name, so the flags stand for the keys too."""
    yield f"command: {path}"
    arguments = [parameter for parameter in command.params if isinstance(parameter, click.Argument)]
    for position, argument in enumerate(arguments):
        yield f"argument: {path} {position} {argument.name}"
    for option in command.params:
        if isinstance(option, click.Option) and not option.hidden:
            yield from _option(option, path)
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from commands(subcommand, f"{path} {name}")


def _option(option, path):
    value = "" if option.is_flag else " VALUE"
    for spelling in [*option.opts, *option.secondary_opts]:
        yield f"flag: {path} {spelling}{value}"
    if option.multiple:
        yield f"repeatable: {path} {option.opts[0]}"
    if option.envvar:
        yield f"variable: {path} {option.envvar}"
    for choice in getattr(option.type, "choices", ()):
        yield f"choice: {path} {option.opts[0]} {choice}"


def routes():
    for route in ROUTES:
        for method in route.methods:
            yield f"route: {method} {route.path}"


def metrics(server):
    """Of a server with METRICS_FLAGS. A labelled counter shows its labels only once it has counted."""
    ask(server, [5, 6], max_tokens=2, **GREEDY)
    address = server.wait_for(r"Metrics are at (\S+)\.\n")[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    page = opener.open(address).read().decode()
    for name, kind in re.findall(r"^# TYPE (lorakeet_\w+) (\w+)", page, re.MULTILINE):
        yield f"metric: {name} {kind}"
    for name, label in re.findall(r"^(lorakeet_\w+)\{(\w+)=", page, re.MULTILINE):
        yield f"label: {name} {label}"


def python_api():
    for package in (lorakeet.clients, lorakeet.lora):
        for name in package.__all__:
            path = f"{package.__name__}.{name}"
            yield f"name: {path}"
            if inspect.isclass(value := getattr(package, name)):
                yield from _class(value, path)


def _class(cls, path):
    if typing.is_typeddict(cls):
        for key in cls.__annotations__:
            yield f"key: {path}.{key}"
        return
    if issubclass(cls, Exception):
        for base in cls.__mro__[1:]:
            if base.__module__ == "builtins" or base.__name__ in lorakeet.clients.__all__:
                yield f"base: {path} {base.__name__}"
        return
    for name in _offered_members(cls):
        yield f"name: {path}.{name}"
        if inspect.isroutine(member := getattr(cls, name, None)):
            yield from _parameters(member, f"{path}.{name}")


def _offered_members(cls):
    if cls is lorakeet.lora.ModelSpec:
        return ["from_pretrained"]
    names = [name for name in [*dir(cls), *getattr(cls, "__dataclass_fields__", ())] if not name.startswith("_")]
    if cls is lorakeet.lora.LoRAModel:  # Its class methods make one.
        return set(names) - {"from_saved", "overrides", "invocation_tokens"}
    return [*names, "__init__"]


def _parameters(function, path):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        yield f"parameter: {path} {parameter.name}"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"position: {path} {position} {parameter.name}"
        if parameter.default is not parameter.empty:
            yield f"default: {path} {parameter.name}={parameter.default!r}"
