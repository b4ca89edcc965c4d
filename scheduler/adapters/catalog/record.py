"""A stored name: its versions, and which of them answer. A record never changes, so each edit returns another."""

import hashlib
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Self

from lorakeet.common.errors import InvalidArgumentError, NotFoundError, ResourceExhaustedError, quoted
from lorakeet.scheduler.adapters.reader import Summary

MAX_VERSIONS = 1000  # of one name


@dataclass(frozen=True, kw_only=True)
class StoredVersion:
    number: int
    key: str  # of its files in the blob store
    summary: Summary
    created: int  # seconds since 1970
    note: str = ""
    held: bool = False  # It was stored without going live, and has not been promoted.
    pinned: bool = False


@dataclass(frozen=True)
class Share:
    """One version's part of a split."""

    number: int
    fraction: float


@dataclass(frozen=True)
class Record:
    name: str
    versions: tuple[StoredVersion, ...] = ()  # oldest first
    lineage: tuple[int, ...] = ()  # The live version is last, and a rollback goes to the one before it.
    split: tuple[Share, ...] = ()  # by number. While there is one, it answers in place of the live version.
    last_number: int = 0  # No number is used twice, even if its version has gone.

    @property
    def live(self) -> int | None:
        """It is None while every version is held."""
        return self.lineage[-1] if self.lineage else None

    @property
    def previous(self) -> int | None:
        return self.lineage[-2] if len(self.lineage) > 1 else None

    @property
    def keys(self) -> set[str]:
        return {version.key for version in self.versions}

    @property
    def has_pin(self) -> bool:
        return any(version.pinned for version in self.versions)

    @property
    def wanted_digests(self) -> set[str]:
        return {version.summary.digest for version in self.versions if not self.is_old(version)}

    def version(self, number: int) -> StoredVersion:
        for version in self.versions:
            if version.number == number:
                return version
        raise self.no_such_version(str(number))

    def no_such_version(self, selector: str) -> NotFoundError:
        return NotFoundError(
            f"adapter {quoted(self.name)} has no version {selector}; `lorakeet adapters history` shows those it has"
        )

    def fraction_of(self, number: int) -> float:
        """Returns how many of the requests for the bare name this version answers."""
        if self.split:
            return sum(share.fraction for share in self.split if share.number == number)
        return float(number == self.live)

    def is_old(self, version: StoredVersion) -> bool:
        """Tells whether a version is only history, and so may give way."""
        is_wanted = version.held or version.pinned or version.number == self.live
        return not (is_wanted or self.fraction_of(version.number))

    def answering(self, user: str) -> int | None:
        """Returns the version that answers a user. As the newest of a split gains users, it keeps those that it has."""
        if not self.split:
            return self.live
        user_hash = hashlib.sha256(f"{self.name}\0{user}".encode()).digest()
        place = int.from_bytes(user_hash[:8]) / 2**64
        for share in self.split:
            place -= share.fraction
            if place < 0:
                return share.number
        return self.split[-1].number  # The fractions are rounded.

    # Edits

    def with_new(self, version: StoredVersion) -> Self:
        """Unless the version is held it goes live, and the one that it replaces loses its pin."""
        assert version.number == self.last_number + 1
        record = replace(self, versions=(*self.versions, version), last_number=version.number)
        if version.held:
            return record
        if self.live is not None:
            record = record.with_pin(self.live, pinned=False)
        return record.promoted(version.number)

    def with_pin(self, number: int, pinned: bool) -> Self:
        return self._with(replace(self.version(number), pinned=pinned))

    def promoted(self, number: int) -> Self:
        """Makes a version live, with the pin of the one that was. That ends any split."""
        version = replace(self.version(number), held=False)
        record = self
        if self.live is not None and self.version(self.live).pinned:
            record = self.with_pin(self.live, pinned=False)
            version = replace(version, pinned=True)
        earlier = [other for other in self.lineage if other != number]
        return replace(record._with(version), lineage=(*earlier, number), split=())

    def rolled_back(self) -> Self:
        """Goes back to the previous live version. In a split whose newest version is not live, it only ends that."""
        if self.split and (self.split[-1].number != self.live or self.previous is None):
            return replace(self, split=())
        if self.previous is None:
            raise InvalidArgumentError(f"adapter {quoted(self.name)} keeps no version that was live before")
        return replace(self.promoted(self.previous), lineage=self.lineage[:-1])

    def with_split(self, weights: Mapping[int, float]) -> Self:
        """If no version is live, the one with the largest weight becomes so."""
        total = sum(weights.values())
        if not (0 < total < math.inf and all(weight >= 0 for weight in weights.values())):
            raise InvalidArgumentError("a split's weights must be finite and not negative, and one must be above 0")
        shares = [Share(self.version(number).number, weight / total) for number, weight in sorted(weights.items())]
        record = self
        if self.live is None:
            record = self.promoted(max(shares, key=lambda share: share.fraction).number)
        return replace(record, split=tuple(share for share in shares if share.fraction))

    def without(self, numbers: Collection[int]) -> Self:
        for number in numbers:
            if number == self.live or self.fraction_of(self.version(number).number):
                raise InvalidArgumentError(
                    f"version {number} of {quoted(self.name)} is live or in a split; "
                    "promote another first, or unload the whole name"
                )
        versions = tuple(version for version in self.versions if version.number not in numbers)
        lineage = tuple(number for number in self.lineage if number not in numbers)
        return replace(self, versions=versions, lineage=lineage)

    def trimmed(self, most: int) -> Self:
        """Drops old versions, oldest first, until `most` are left. Unless that is 1, a rollback stays possible."""
        old = [version.number for version in self.versions if self.is_old(version)]
        if most > 1:
            old = [number for number in old if number != self.previous]
        excess = max(0, len(self.versions) - min(most, MAX_VERSIONS))
        record = self.without(old[:excess])
        if len(record.versions) > MAX_VERSIONS:
            raise ResourceExhaustedError(
                f"adapter {quoted(self.name)} would have over {MAX_VERSIONS} versions; unload some held ones by number"
            )
        return record

    def _with(self, changed: StoredVersion) -> Self:
        versions = tuple(changed if version.number == changed.number else version for version in self.versions)
        return replace(self, versions=versions)
