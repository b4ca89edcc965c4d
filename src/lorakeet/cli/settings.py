"""Settings from three places: a flag overrides an environment variable, which overrides the config file."""

import difflib
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from lorakeet.cli.options import FILE
from lorakeet.common.text_files import read_text_file

EXECUTOR_TABLE = "executor"


@dataclass(frozen=True)
class ConfigFile:
    """The layout of a config file, which one scheduler and its executors can share."""

    server_command: click.Command  # Its options are the keys at the top of the file.
    executor_command: click.Command  # Its options are the keys of the [executor] table.

    def apply(self, context: click.Context, _parameter: click.Parameter, path: Path | None) -> None:
        """Checks the whole file, and makes the running command's part of it that command's defaults."""
        if path is None:
            return
        document = _read_toml(path)
        executor_table = document.pop(EXECUTOR_TABLE, {})
        if not isinstance(executor_table, dict):
            raise click.ClickException(f"{path}: {EXECUTOR_TABLE} must be a table")

        server_defaults = _defaults(path, document, self.server_command)
        executor_defaults = _defaults(path, executor_table, self.executor_command)
        if context.command is self.executor_command:
            context.default_map = executor_defaults
        else:
            context.default_map = server_defaults


def make_configurable(command: click.Command, config_file: ConfigFile) -> None:
    """Lets each --some-flag of a command also be set as LORAKEET_SOME_FLAG, or as some_flag in the file of --config."""
    config_option = click.Option(
        ["--config"],
        type=FILE,
        is_eager=True,  # The file must be read before the other options look for their defaults.
        expose_value=False,
        callback=config_file.apply,
        help="A TOML file of these settings. Each is also an environment variable, as LORAKEET_MAX_CONTEXT.",
    )
    command.params.append(config_option)
    for option in command.params:
        option.envvar = f"LORAKEET_{key_of(option.opts[0]).upper()}"


def key_of(flag: str) -> str:
    """Returns a flag's key in the config file: max_context for --max-context."""
    return flag.removeprefix("--").replace("-", "_")


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text_file(path))
    except (OSError, ValueError) as error:
        raise click.ClickException(f"{path} cannot be read as TOML: {error}") from error


def _defaults(path: Path, table: Mapping[str, Any], command: click.Command) -> dict[str, Any]:
    """Turns one table of the file into defaults for a command's options, by the options' names."""
    defaults = {}
    for key, value in table.items():
        option = _find_option(path, key, command)
        defaults[str(option.name)] = _as_flag_text(path, key, value, option)
    return defaults


def _find_option(path: Path, key: str, command: click.Command) -> click.Parameter:
    options = {key_of(option.opts[0]): option for option in command.params if option.expose_value}
    wanted = key.replace("-", "_")
    if wanted in options:
        return options[wanted]

    advice = f"see `lorakeet {command.name} --help`"
    similar = difflib.get_close_matches(wanted, options, n=1)
    if similar:
        advice = f"did you mean {similar[0]}?"
    raise click.ClickException(f"{path}: {key!r} is not a setting of `lorakeet {command.name}`; {advice}")


def _as_flag_text(path: Path, key: str, value: Any, option: click.Parameter) -> str | list[str]:
    """Spells a TOML value as it would be typed after its flag, so that click checks both in the same way."""
    metavar = option.metavar or ""
    takes_pairs = "=" in metavar  # such as NAME=SOURCE
    takes_list = option.multiple or "," in metavar  # such as N,N,...

    if isinstance(value, dict) and takes_pairs:
        items = [f"{name}={item}" for name, item in value.items()]
    elif isinstance(value, list):
        items = value
    else:
        items = [value]

    if not all(_has_right_type(item, option) for item in items):
        raise click.ClickException(f"{path}: {key} has a value of the wrong type")
    if isinstance(value, list) and not takes_list:
        raise click.ClickException(f"{path}: {key} takes one value, not a list")

    texts = [str(item) for item in items]
    if option.multiple:
        return texts
    return ",".join(texts)


def _has_right_type(item: Any, option: click.Parameter) -> bool:
    if isinstance(option, click.Option) and option.is_flag:
        return isinstance(item, bool)
    return not isinstance(item, bool | dict | list)
