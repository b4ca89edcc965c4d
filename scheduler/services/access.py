"""API keys: who is calling, and what they may do."""

import hmac
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from lorakeet.common.errors import PermissionDeniedError, UnauthenticatedError, quoted
from lorakeet.scheduler.services.key_file import key_digest, read_key_file
from lorakeet.scheduler.services.status import Context


@dataclass(frozen=True)
class Caller:
    """The rights of one API key. The defaults are everyone's on a server without keys."""

    tenant: str | None = None  # None without keys, when each request names its own
    weight: float = 1
    adapters: tuple[str, ...] = ("*",)  # shell patterns, for the names that it may use
    manages: bool = True

    def may_use(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.adapters)

    def check_use(self, name: str) -> None:
        """The name alone decides, so a refusal does not tell whether the adapter exists."""
        if not self.may_use(name):
            raise PermissionDeniedError(f"this API key may not use the adapter {quoted(name)}")

    def check_management(self, name: str) -> None:
        if not self.manages:
            raise PermissionDeniedError("this API key may not manage adapters")
        self.check_use(name)

    def check_operation(self) -> None:
        """For what affects every tenant."""
        if not self.manages or "*" not in self.adapters:
            raise PermissionDeniedError("this needs an API key that may manage all adapters")


class Access:
    """Identifies callers by the keys in `--api-keys`. Without that file, it lets everyone in."""

    def __init__(self, file: Path | None) -> None:
        self._file = file
        self._callers: dict[bytes, Caller] = {}  # by their keys' digests
        self.reload()

    def reload(self) -> None:
        """Reads the file again. If it is refused with a StartupError, the old keys stay."""
        if self._file is None:
            return
        callers = {}
        for entry in read_key_file(self._file):
            callers[entry.digest] = Caller(
                tenant=entry.tenant, weight=entry.weight, adapters=tuple(entry.adapters), manages=entry.manage
            )
        self._callers = callers

    def identify(self, context: Context) -> Caller:
        if self._file is None:
            return Caller()
        digest = key_digest(_bearer_key(context))
        # Digests have one length, and all are compared, so the time tells nothing of any key.
        matches = [caller for known, caller in self._callers.items() if hmac.compare_digest(known, digest)]
        if not matches:
            raise UnauthenticatedError("the API key is not valid")
        return matches[0]


def _bearer_key(context: Context) -> str:
    scheme, _, key = _authorization(context).partition(" ")
    if scheme.lower() != "bearer":
        raise UnauthenticatedError("this server needs an API key: send the metadata `authorization: Bearer KEY`")
    return key.strip()


def _authorization(context: Context) -> str:
    for name, value in context.invocation_metadata() or ():
        if name == "authorization":
            return str(value)
    return ""
