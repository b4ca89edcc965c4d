"""The last lines of start-up: what is served, and a command that tries it."""

import json
import re
import shlex
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from lorakeet.common.config import BASE_NAME, SchedulerConfig
from lorakeet.models.architecture import Architecture
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.adapters.registry import Registry
from lorakeet.scheduler.text.tokenizer import Tokenizer

NAMES_SHOWN = 5
QUESTION = "Who are you?"
MAX_TOKENS = 40
ANY_HOST = re.compile(r"\b0\.0\.0\.0:|\[::\]:")


class Task(Enum):
    CHAT = auto()
    COMPLETE = auto()
    CLASSIFY = auto()
    EMBED = auto()


class Trial(NamedTuple):
    """A request that this server can answer."""

    adapter: str
    task: Task


async def choose_trial(
    adapters: Sequence[str], registry: Registry, architecture: Architecture, tokenizer: Tokenizer
) -> Trial:
    """`adapters` are those of the command line, and `tokenizer` is the base model's."""
    name = next(filter(str.isprintable, adapters), BASE_NAME)
    if await registry.is_unstored_classifier(name):
        return Trial(name, Task.CLASSIFY)
    if not architecture.generates:
        return Trial(name, Task.EMBED)
    if tokenizer.chat_format.template is None:
        return Trial(name, Task.COMPLETE)
    return Trial(name, Task.CHAT)


def welcome(
    config: SchedulerConfig,
    info: pb.GetServerInfoResponse,
    adapters: Sequence[str],
    trial: Trial,
    address: str,
    url: str | None,
) -> Iterator[str]:
    """`url` is the gateway's, if there is one."""
    devices = dict.fromkeys(f"{executor.device} with the {executor.kernels} kernels" for executor in info.executors)
    yield f"It runs in {info.dtype} on {', '.join(devices)}, and takes {info.max_context_tokens} tokens in a request."
    yield _describe_adapters([name for name in adapters if name.isprintable()])

    if url and url.startswith("http") and not config.tls_client_ca:
        yield f"Try: {_curl_command(config, url, trial)}"
    else:
        yield f"Try: {_lorakeet_command(config, address, trial)}"


def _describe_adapters(names: Sequence[str]) -> str:
    if not names:
        return "Add an adapter with `lorakeet adapters upload NAME FOLDER`, or see them with `lorakeet adapters list`."
    shown = ", ".join(names[:NAMES_SHOWN])
    if len(names) > NAMES_SHOWN:
        shown += f" and {len(names) - NAMES_SHOWN} more"
    return f"Its adapters include {shown}. `lorakeet adapters list` shows them all."


def _curl_command(config: SchedulerConfig, url: str, trial: Trial) -> str:
    route, fields = _http_request(trial.task)
    body = json.dumps({"model": trial.adapter, **fields}, ensure_ascii=False)
    root = _reachable(url).removesuffix("/v1")
    command = shlex.join(["curl", root + route, "-H", "Content-Type: application/json", "-d", body])
    if config.api_keys:
        command += ' -H "Authorization: Bearer $LORAKEET_API_KEY"'
    return command


def _http_request(task: Task) -> tuple[str, dict[str, object]]:
    match task:
        case Task.CHAT:
            return "/v1/chat/completions", {
                "messages": [{"role": "user", "content": QUESTION}],
                "max_tokens": MAX_TOKENS,
            }
        case Task.COMPLETE:
            return "/v1/completions", {"prompt": QUESTION, "max_tokens": MAX_TOKENS}
        case Task.CLASSIFY:
            return "/classify", {"input": QUESTION}
        case Task.EMBED:
            return "/v1/embeddings", {"input": QUESTION}


def _lorakeet_command(config: SchedulerConfig, address: str, trial: Trial) -> str:
    words = ["lorakeet", *_subcommand(trial)]
    if address != SchedulerConfig.listen:
        words += ["--server", _reachable(address)]
    if config.tls_cert:
        words.append("--tls")
    if config.tls_client_ca:
        words += ["--client-cert", "CERTIFICATE", "--client-key", "KEY"]
    if config.api_keys:
        words.insert(0, "LORAKEET_API_KEY=KEY")
    return shlex.join(words)


def _subcommand(trial: Trial) -> list[str]:
    request = [QUESTION, f"--adapter={trial.adapter}"]
    match trial.task:
        case Task.CHAT:
            return ["generate", *request, "--max-tokens", str(MAX_TOKENS)]
        case Task.COMPLETE:
            return ["generate", *request, "--max-tokens", str(MAX_TOKENS), "--raw"]
        case Task.CLASSIFY:
            return ["classify", *request]
        case Task.EMBED:  # No command embeds.
            return ["status"]


def _reachable(address: str) -> str:
    """Nobody can dial the address that stands for every interface."""
    return ANY_HOST.sub("localhost:", address)
