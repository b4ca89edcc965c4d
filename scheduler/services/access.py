"""API keys: who is calling, and what they may do."""

import difflib
import hashlib
import hmac
import tomllib
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from lorakeet.common.credentials import read_file
from lorakeet.common.errors import PermissionDeniedError, StartupError, UnauthenticatedError, quoted
from lorakeet.scheduler.services.status import Context

FIELDS: dict[str, Any] = {
    "key": str,
    "sha256": str,
    "tenant": str,
    "weight": int | float,
    "adapters": list,
    "manage": bool,
}
MIN_KEY = 16


@dataclass(frozen=True)
class Caller:
    tenant: str | None = None  # None without keys, when each request names its own
    weight: float = 1
    adapters: tuple[str, ...] = ("*",)
    manages: bool = True

    def may_use(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.adapters)

    def check_use(self, name: str) -> None:
        """It goes by the name alone, so a refusal does not tell whether the adapter exists."""
        if not self.may_use(name):
            raise PermissionDeniedError(f"this API key may not use the adapter {quoted(name)}")

    def check_management(self, name: str) -> None:
        if not self.manages:
            raise PermissionDeniedError("this API key may not manage adapters")
        self.check_use(name)


class Access:
    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._keys: list[tuple[bytes, Caller]] = []
        self.reload()

    def reload(self) -> None:
        if self._file:
            try:
                self._keys = _parse(read_file("--api-keys", self._file))
            except ValueError as error:
                raise StartupError(f"--api-keys {self._file}: {error}") from None

    def identify(self, context: Context) -> Caller:
        if self._file is None:
            return Caller()
        header = next((value for name, value in context.invocation_metadata() or () if name == "authorization"), "")
        scheme, _, key = str(header).partition(" ")
        if scheme.lower() != "bearer":
            raise UnauthenticatedError("this server needs an API key: send the metadata `authorization: Bearer KEY`")
        # Digests have one length, and all are compared, so the time tells nothing of any key.
        digest = hashlib.sha256(key.strip().encode()).digest()
        if not (matches := [caller for known, caller in self._keys if hmac.compare_digest(known, digest)]):
            raise UnauthenticatedError("the API key is not valid")
        return matches[0]


def _parse(data: bytes) -> list[tuple[bytes, Caller]]:
    try:
        document = tomllib.loads(data.decode("utf-8-sig"))
    except ValueError as error:  # Its message could quote a key.
        raise ValueError(
            f"it is not TOML {''.join(str(error).rpartition('(at')[1:]) if '(at' in str(error) else ''}"
        ) from None
    if set(document) != {"keys"} or not isinstance(document["keys"], list):
        raise ValueError("it needs a [[keys]] table for each key, and nothing else")
    keys, weights = dict[bytes, Caller](), dict[str | None, float]()
    for number, entry in enumerate(document["keys"], 1):
        try:
            digest, caller = _parse_entry(entry)
            if keys.setdefault(digest, caller) is not caller:
                raise ValueError("it repeats an earlier key")
            if weights.setdefault(caller.tenant, caller.weight) != caller.weight:
                raise ValueError("its weight differs from that of its tenant's other keys")
        except ValueError as error:
            raise ValueError(f"entry {number}: {error}") from None
    return list(keys.items())


def _parse_entry(entry: Any) -> tuple[bytes, Caller]:
    if not isinstance(entry, dict):
        raise ValueError("it is not a table")
    for name, value in entry.items():
        if name not in FIELDS:
            close = difflib.get_close_matches(name, FIELDS, 1)
            raise ValueError(
                f"it has an unknown field; {f'did you mean {close[0]}?' if close else f'use {list(FIELDS)}'}"
            )
        if not isinstance(value, FIELDS[name]):
            raise ValueError(f"its {name} has the wrong type")
    if ("key" in entry) == ("sha256" in entry) or not entry.get("tenant"):
        raise ValueError("it needs a tenant, and either key or sha256")
    if "key" in entry and not (
        len(key := entry["key"]) >= MIN_KEY and key.isascii() and key.isprintable() and " " not in key
    ):
        raise ValueError(f"its key needs {MIN_KEY} or more ASCII characters, without spaces")
    digest = hashlib.sha256(entry["key"].encode()).digest() if "key" in entry else bytes.fromhex(entry["sha256"])
    patterns, weight = tuple(entry.get("adapters", ["*"])), entry.get("weight", 1)
    if len(digest) != 32 or not 1e-3 <= weight <= 1e6 or not all(isinstance(pattern, str) for pattern in patterns):
        raise ValueError("its sha256 needs 64 hex digits, its weight must be from 0.001 to 1e6, and adapters are names")
    return digest, Caller(entry["tenant"], weight, patterns, entry.get("manage", False))
