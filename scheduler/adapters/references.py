"""How a caller says which adapter it means: NAME, or NAME@VERSION with a number or the start of a digest."""

import re
from typing import NamedTuple

from lorakeet.common.errors import InvalidArgumentError, quoted
from lorakeet.scheduler.adapters.catalog.record import Record

LEAST_DIGEST_LENGTH = 12
# Anything as long as the start of a digest is one, even if it has only digits.
SELECTOR = re.compile(rf"[0-9]{{1,{LEAST_DIGEST_LENGTH - 1}}}|[0-9a-fA-F]{{{LEAST_DIGEST_LENGTH},64}}")
SELECTOR_RULE = f"a version is a number, or a digest's first {LEAST_DIGEST_LENGTH} characters or more"


class Reference(NamedTuple):
    name: str
    selector: str = ""  # Without one, the name's live version or its split answers.

    @property
    def digest_prefix(self) -> str:
        """It is empty unless the selector is one."""
        if len(self.selector) < LEAST_DIGEST_LENGTH:
            return ""
        return self.selector.lower()


def versioned(text: str) -> Reference | None:
    """Reads NAME@VERSION. Text of any other form gives None."""
    name, _, selector = text.rpartition("@")
    if name and SELECTOR.fullmatch(selector):
        return Reference(name, selector)
    return None


def select(record: Record, selector: str) -> int:
    """Returns a version's number. Of several with one digest, it takes the live one or else the newest."""
    if not SELECTOR.fullmatch(selector):
        raise InvalidArgumentError(f"{SELECTOR_RULE}, and {quoted(selector)} is neither")
    prefix = Reference(record.name, selector).digest_prefix
    if not prefix:
        return record.version(int(selector)).number

    matches = [version for version in record.versions if version.summary.digest.startswith(prefix)]
    if not matches:
        raise record.no_such_version(selector)
    if len({version.summary.digest for version in matches}) > 1:
        raise InvalidArgumentError(f"several digests of {quoted(record.name)} start with {prefix}; give more of one")
    return max(matches, key=lambda version: (version.number == record.live, version.number)).number
