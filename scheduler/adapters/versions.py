"""What a name stands for. Replacing a name makes a new version, and requests keep the one they found."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from lorakeet.common.errors import AdapterError, LorakeetError, quoted
from lorakeet.lora.files import Files
from lorakeet.scheduler.adapters.reader import AdapterReader, Loaded, Parsed, Summary, blend_digest
from lorakeet.scheduler.adapters.residency.staging import Lease
from lorakeet.scheduler.adapters.store import files_key

T = TypeVar("T")


@dataclass(eq=False)
class Version:
    name: str
    reader: AdapterReader
    find_files: Callable[[], Files]
    key: str | None = None  # in the store
    summary: Summary | None = None
    pin: Lease | None = None
    refusal: LorakeetError | None = None
    _refused_files: object = None

    @property
    def digest(self) -> str | None:
        return self.summary.digest if self.summary else None

    def load(self) -> Loaded:
        return self._read(self._pack)

    def parse(self) -> Parsed:
        def summarized(parsed: Parsed) -> Parsed:
            if parsed.digest != self.digest:
                self._pack(parsed)
            return parsed

        return self._read(summarized)

    def _pack(self, parsed: Parsed) -> Loaded:
        loaded = self.reader.pack(parsed)
        self.summary = loaded[0].summary
        return loaded

    def _read(self, finish: Callable[[Parsed], T]) -> T:
        """Refused files are not read again until they change."""
        signature = None
        try:
            files = self.find_files()
            signature = [(name, (stat := path.stat()).st_size, stat.st_ctime_ns) for name, path in files.items()]
            if (refusal := self.refusal) is None or signature != self._refused_files:
                parsed = self.reader.parse(files)
                if self.key and parsed.digest != self.digest and files_key(files) != self.key:
                    raise AdapterError("its files in the state folder are damaged; load or upload it again")
                finished, self.refusal = finish(parsed), None
                return finished
        except (LorakeetError, OSError) as error:
            refusal = self.refusal = refusal_of(self.name, error)
            self._refused_files = signature
        raise copy.copy(refusal)  # The stored one would gather every traceback, and the tensors in them.


@dataclass(frozen=True)
class Blend:
    versions: tuple[Version, ...]
    weights: tuple[float, ...]

    @property
    def digest(self) -> str | None:
        digests = [version.digest for version in self.versions if version.digest]
        return blend_digest(digests, self.weights) if len(digests) == len(self.versions) else None

    def load(self) -> Loaded:
        parts = zip(self.versions, self.weights, strict=True)
        return self.versions[0].reader.blend([(version.name, version.parse(), weight) for version, weight in parts])


def refusal_of(name: str, error: LorakeetError | OSError) -> LorakeetError:
    kind = type(error) if isinstance(error, LorakeetError) else AdapterError
    return kind(f"adapter {quoted(name)} is refused: {error}")
