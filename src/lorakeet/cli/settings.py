"""Settings from three places: a flag overrides an environment variable, which overrides the config file."""

import difflib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

EXECUTOR_TABLE = "executor"


def key_of(option: click.Parameter) -> str:
    return option.opts[0].removeprefix("--").replace("-", "_")


class Configured(click.Command):
    """Each --some-flag is also LORAKEET_SOME_FLAG, and some_flag in the file."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        file = click.Path(exists=True, dir_okay=False, path_type=Path)
        description = "A TOML file of these settings. Each is also an environment variable, as LORAKEET_MAX_CONTEXT."
        self.params.append(
            click.Option(["--config"], type=file, is_eager=True, expose_value=False, callback=_read, help=description)
        )
        for option in self.params:
            option.envvar = f"LORAKEET_{key_of(option).upper()}"


def _read(context: click.Context, _: click.Parameter, path: Path | None) -> None:
    if path is None:
        return
    try:
        data = path.read_bytes()
        document = tomllib.loads(data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"))
    except (OSError, ValueError) as error:
        raise click.ClickException(f"{path} cannot be read as TOML: {error}") from error
    if not isinstance(for_executor := document.pop(EXECUTOR_TABLE, {}), dict):
        raise click.ClickException(f"{path}: {EXECUTOR_TABLE} must be a table")
    from lorakeet.cli.servers import executor, serve

    # One file serves both units, and each checks the whole of it.
    own = context.command
    top_level = _defaults(path, document, serve if own is executor else own)
    table = _defaults(path, for_executor, executor)
    context.default_map = table if own is executor else top_level


def _defaults(path: Path, given: Mapping[str, Any], command: click.Command) -> dict[str, Any]:
    options = {key_of(option): option for option in command.params if option.expose_value}
    defaults = {}
    for key, value in given.items():
        if (option := options.get(key.replace("-", "_"))) is None:
            close = difflib.get_close_matches(key.replace("-", "_"), options, 1)
            advice = f"did you mean {close[0]}?" if close else f"see `lorakeet {command.name} --help`"
            raise click.ClickException(f"{path}: {key!r} is not a setting of `lorakeet {command.name}`; {advice}")
        if isinstance(value, dict) and "=" in (option.metavar or ""):
            value = [f"{name}={item}" for name, item in value.items()]
        values = value if isinstance(value, list) else [value]
        is_flag = getattr(option, "is_flag", False)
        if any(isinstance(item, dict | list) or isinstance(item, bool) != is_flag for item in values):
            raise click.ClickException(f"{path}: {key} has a value of the wrong type")
        if isinstance(value, list) and not option.multiple and "," not in (option.metavar or ""):
            raise click.ClickException(f"{path}: {key} takes one value, not a list")
        texts = list(map(str, values))
        defaults[option.name] = texts if option.multiple else ",".join(texts)
    return {str(name): value for name, value in defaults.items()}
