"""What a name stands for. Each load under a name makes a new version, and requests keep the one that they found."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar

from lorakeet.common.errors import AdapterError, LorakeetError, UnavailableError, quoted
from lorakeet.lora.files import Files
from lorakeet.scheduler.adapters.blobs.interface import files_key
from lorakeet.scheduler.adapters.catalog.record import StoredVersion
from lorakeet.scheduler.adapters.reader import AdapterReader, Loaded, Parsed, Summary, blend_digest
from lorakeet.scheduler.adapters.residency.interface import Lease

T = TypeVar("T")

OpenFiles = Callable[[], AbstractContextManager[Files]]


class FileStamp(NamedTuple):
    """Enough of a file's metadata to tell whether the file has changed."""

    name: str
    size: int
    changed_ns: int


class Version:
    """One adapter's files, and what this server has learned of them. `load` and `parse` block."""

    def __init__(
        self, name: str, reader: AdapterReader, open_files: OpenFiles, stored: StoredVersion | None = None
    ) -> None:
        self.name = name
        self.reader = reader
        self._open_files = open_files
        self.stored = stored  # as the catalog has it. None if the files are read where they lie.
        self.summary: Summary | None = None  # None until the files are read
        if stored:
            self.summary = reader.as_served(stored.summary)
        self.pin: Lease | None = None
        self.refusal: LorakeetError | None = None  # why the last read failed
        self._refused_stamps: list[FileStamp] | None = None

    @classmethod
    def unstored(cls, name: str, reader: AdapterReader, find_files: Callable[[], Files]) -> Self:
        """Makes a version whose files are read where they lie."""
        return cls(name, reader, lambda: nullcontext(find_files()))

    @property
    def digest(self) -> str | None:
        return self.summary.digest if self.summary else None

    @property
    def number(self) -> int:
        """It is 0 for files that are read where they lie."""
        return self.stored.number if self.stored else 0

    @property
    def key(self) -> str | None:
        return self.stored.key if self.stored else None

    def find_files(self) -> Files:
        """It is for an unstored version, whose files stay where they are."""
        with self._open_files() as files:
            return files

    def load(self) -> Loaded:
        """Reads the adapter and packs it, to be served alone."""
        return self._read(finish=self._pack)

    def parse(self) -> Parsed:
        """Reads the adapter, to be a part of a blend."""
        return self._read(finish=self._summarize)

    def _pack(self, parsed: Parsed) -> Loaded:
        profile, packed = self.reader.pack(parsed)
        self.summary = profile.summary
        return profile, packed

    def _summarize(self, parsed: Parsed) -> Parsed:
        if parsed.digest != self.digest:
            self._pack(parsed)  # Only packing gives the summary, and finishes the checks.
        return parsed

    def _read(self, finish: Callable[[Parsed], T]) -> T:
        """Parses the files and passes them to `finish`. Refused files are not read again until they change."""
        refusal = self.refusal
        stamps = None
        try:
            with self._open_files() as files:
                stamps = _stamp(files)
                if refusal is None or stamps != self._refused_stamps:
                    stored_digest = self.stored.summary.digest if self.stored else None
                    parsed = self.reader.parse(files, stored_digest=stored_digest)
                    self._check_undamaged(files, parsed)
                    result = finish(parsed)
                    self.refusal = None
                    return result
        except UnavailableError:  # An outage says nothing of the adapter.
            raise
        except (LorakeetError, OSError) as error:
            refusal = refusal_of(self.name, error)
            self.refusal = refusal
            self._refused_stamps = stamps
        raise copy.copy(refusal)  # The stored one would gather every traceback, and the tensors in them.

    def _check_undamaged(self, files: Files, parsed: Parsed) -> None:
        if self.stored is None:
            return
        if parsed.digest == self.digest:  # The usual case, which spares hashing the files again.
            return
        if files_key(files) != self.key:
            raise AdapterError("its files in the state folder are damaged; load or upload it again")


@dataclass(frozen=True)
class Blend:
    """A weighted sum of adapters, which is loaded as an adapter of its own."""

    versions: tuple[Version, ...]
    weights: tuple[float, ...]

    @property
    def digest(self) -> str | None:
        digests = [version.digest for version in self.versions if version.digest]
        if len(digests) < len(self.versions):  # A part has yet to be read.
            return None
        return blend_digest(digests, self.weights)

    def load(self) -> Loaded:
        parts = []
        for version, weight in zip(self.versions, self.weights, strict=True):
            parts.append((version.name, version.parse(), weight))
        return self.versions[0].reader.blend(parts)


@dataclass(eq=False)
class AlreadyLoaded:
    """A source for an adapter that has just been checked, so that pinning it does not read it again."""

    loaded: Loaded

    @property
    def digest(self) -> str:
        profile, _ = self.loaded
        return profile.summary.digest

    def load(self) -> Loaded:
        return self.loaded


def refusal_of(name: str, error: LorakeetError | OSError) -> LorakeetError:
    """Returns an error with the same status whose message names the adapter."""
    message = f"adapter {quoted(name)} is refused: {error}"
    if isinstance(error, LorakeetError):
        return type(error)(message)
    return AdapterError(message)


def _stamp(files: Files) -> list[FileStamp]:
    stamps = []
    for name, path in files.items():
        status = path.stat()
        stamps.append(FileStamp(name, size=status.st_size, changed_ns=status.st_ctime_ns))
    return stamps
