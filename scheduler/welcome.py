"""The last lines of start-up: what is served, and a command that tries it."""

import json
import re
import shlex
from collections.abc import Iterator, Sequence

from lorakeet.common.config import BASE_NAME, SchedulerConfig
from lorakeet.protos import inference_pb2 as pb

NAMES_SHOWN = 5
QUESTION = "Who are you?"
ANY_HOST = re.compile(r"\b0\.0\.0\.0:|\[::\]:")


def welcome(
    config: SchedulerConfig, info: pb.GetServerInfoResponse, adapters: Sequence[str], address: str, url: str | None
) -> Iterator[str]:
    """`adapters` are those of the command line. `url` is the gateway's, if there is one."""
    adapters = [name for name in adapters if name.isprintable()]
    devices = dict.fromkeys(f"{executor.device} with the {executor.kernels} kernels" for executor in info.executors)
    yield f"It runs in {info.dtype} on {', '.join(devices)}, and takes {info.max_context_tokens} tokens in a request."
    yield _describe_adapters(adapters)

    name = adapters[0] if adapters else BASE_NAME
    if url and url.startswith("http") and not config.tls_client_ca:
        yield f"Try: {_curl_command(config, url, name)}"
    else:
        yield f"Try: {_generate_command(config, address, name)}"


def _describe_adapters(names: Sequence[str]) -> str:
    if not names:
        return "Add an adapter with `lorakeet adapters upload NAME FOLDER`, or see them with `lorakeet adapters list`."
    shown = ", ".join(names[:NAMES_SHOWN])
    if len(names) > NAMES_SHOWN:
        shown += f" and {len(names) - NAMES_SHOWN} more"
    return f"Its adapters include {shown}. `lorakeet adapters list` shows them all."


def _curl_command(config: SchedulerConfig, url: str, model: str) -> str:
    body = {"model": model, "messages": [{"role": "user", "content": QUESTION}], "max_tokens": 40}
    words = ["curl", f"{_reachable(url)}/chat/completions", "-H", "Content-Type: application/json"]
    command = shlex.join([*words, "-d", json.dumps(body, ensure_ascii=False)])
    if config.api_keys:
        command += ' -H "Authorization: Bearer $LORAKEET_API_KEY"'
    return command


def _generate_command(config: SchedulerConfig, address: str, adapter: str) -> str:
    words = ["lorakeet", "generate", QUESTION, f"--adapter={adapter}", "--max-tokens", "40"]
    if address != SchedulerConfig.listen:
        words += ["--server", _reachable(address)]
    if config.tls_cert:
        words.append("--tls")
    if config.tls_client_ca:
        words += ["--client-cert", "CERTIFICATE", "--client-key", "KEY"]
    if config.api_keys:
        words.insert(0, "LORAKEET_API_KEY=KEY")
    return shlex.join(words)


def _reachable(address: str) -> str:
    """Nobody can dial the address that stands for every interface."""
    return ANY_HOST.sub("localhost:", address)
