"""Runs as root in the container of check_systemd.sh, and uses the units as an operator would."""

import itertools
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from lorakeet.clients import AccessError, Client, ServerError
from lorakeet.protos import inference_pb2 as pb

SCHEDULER = "lorakeet-scheduler.service"
EXECUTOR = "lorakeet-executor@0.service"
FIRST_KEY = "first-key-0123456789"
SECOND_KEY = "second-key-0123456789"
PATIENCE = 180  # seconds


def systemctl(*arguments: str) -> str:
    return subprocess.run(["systemctl", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def property_of(unit: str, name: str) -> str:
    return systemctl("show", "--value", f"--property={name}", unit)


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.2)


def set_key(key: str) -> None:
    Path("/etc/lorakeet/keys.toml").write_text(f'[[keys]]\nkey = "{key}"\ntenant = "test"\n')


def stream(key: str, max_tokens: int = 200) -> Iterator[pb.GenerateResponse]:
    with Client(api_key=key, timeout=PATIENCE) as client:
        yield from client.generate("Once upon a time", max_tokens=max_tokens, seed=1, ignore_eos=True)


def refusal_of(key: str) -> ServerError | None:
    try:
        list(stream(key, max_tokens=1))
    except ServerError as error:
        return error
    return None


def tokens_around(disturb: Callable[[], object]) -> list[int]:
    """Returns the tokens of a stream that is disturbed after its first."""
    responses = stream(SECOND_KEY)
    first = next(responses)
    disturb()
    return [token for response in itertools.chain([first], responses) for token in response.token_ids]


def main() -> None:
    set_key(FIRST_KEY)
    systemctl("enable", "--now", "lorakeet.target", EXECUTOR)
    wait_until(lambda: refusal_of(FIRST_KEY) is None)
    assert [property_of(unit, "ActiveState") for unit in (SCHEDULER, EXECUTOR)] == ["active", "active"]
    with Client(api_key=FIRST_KEY) as client:
        print(f"Start: it serves, with the kernels {client.server_info().executors[0].kernels}.")

    set_key(SECOND_KEY)
    systemctl("reload", SCHEDULER)
    wait_until(lambda: refusal_of(SECOND_KEY) is None)
    assert isinstance(refusal_of(FIRST_KEY), AccessError)
    assert property_of(SCHEDULER, "NRestarts") == "0"
    print("Reload: the new key has replaced the old, without a restart.")

    expected = tokens_around(lambda: None)
    assert tokens_around(lambda: systemctl("kill", "--signal=KILL", EXECUTOR)) == expected
    assert property_of(EXECUTOR, "NRestarts") == "1"
    print("An executor's crash: it was restarted, and the stream was whole.")

    systemctl("kill", "--signal=KILL", SCHEDULER)
    wait_until(lambda: property_of(SCHEDULER, "NRestarts") == "1" and property_of(SCHEDULER, "SubState") == "running")
    wait_until(lambda: refusal_of(SECOND_KEY) is None)
    print("A scheduler's crash: it was restarted, and serves again.")

    assert tokens_around(lambda: systemctl("stop", "--no-block", "lorakeet.target")) == expected
    wait_until(lambda: {property_of(unit, "ActiveState") for unit in (SCHEDULER, EXECUTOR)} <= {"inactive", "failed"})
    assert [property_of(unit, "Result") for unit in (SCHEDULER, EXECUTOR)] == ["success", "success"]
    print("Stop: the open stream was finished, and both units ended cleanly.")
    Path("/results/passed").touch()


if __name__ == "__main__":
    try:
        main()
    finally:
        subprocess.run(["journalctl", "--no-pager", "--output=cat", "--unit=lorakeet-*"], check=False)
