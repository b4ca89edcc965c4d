"""The names that this server answers to, in memory, so that a request never waits for the catalog."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from lorakeet.common.adapter_files import GGUF
from lorakeet.common.errors import InvalidArgumentError, LorakeetError, NotFoundError, quoted
from lorakeet.scheduler.adapters.adapter_dirs import AdapterDirs, MayRead
from lorakeet.scheduler.adapters.catalog.record import Record
from lorakeet.scheduler.adapters.reader import AdapterReader
from lorakeet.scheduler.adapters.references import SELECTOR_RULE, Reference, select, versioned
from lorakeet.scheduler.adapters.versions import Version
from lorakeet.scheduler.workers.pool import Workers

MAX_NAME = 200  # characters


class Listed(NamedTuple):
    name: str
    version: Version | None  # None for a subfolder that nothing has used


class BaseModel(NamedTuple):
    """The names that the base model answers to where no adapter has them, and where its own files lie."""

    names: Sequence[str]
    path: Path


class History(NamedTuple):
    """A stored name."""

    record: Record
    versions: dict[int, Version]  # by number


class Names:
    """Maps each name to its versions.

    A name is looked for in the catalog, then among `--adapter`, and then among the subfolders of `--adapter-dir`.
    While all of its stored versions are held, the other two still answer to it.
    """

    def __init__(self, reader: AdapterReader, adapter_dirs: AdapterDirs) -> None:
        self._reader = reader
        self._adapter_dirs = adapter_dirs
        self.stored: dict[str, History] = {}
        self.from_command_line: dict[str, Version] = {}
        self._used_subfolders: dict[str, Version] = {}
        self._listers = Workers("adapter-list", threads=2, per_tenant=1)

    def parse(self, text: str, may_use: MayRead) -> Reference:
        """Reads NAME or NAME@VERSION. A name that exists is taken whole, whatever it looks like."""
        reference = versioned(text)
        if reference is None or not may_use(reference.name) or self.exists(text):
            return Reference(text)
        return reference

    def find(self, reference: Reference, user: str | None = None) -> Version:
        """Returns the version that answers. Only a `user` is subject to a split, and without one it is the live one."""
        name = reference.name
        history = self.stored.get(name)
        if history is None:
            return self._find_unstored(reference)
        record = history.record
        if reference.selector:
            return history.versions[select(record, reference.selector)]
        number = record.live if user is None else record.answering(user)
        if number is not None:
            return history.versions[number]
        if not self._is_unstored(name):
            raise NotFoundError(f"every version of {quoted(name)} is held; promote one, or ask for it as NAME@VERSION")
        return self._find_unstored(reference)

    def history(self, name: str) -> History:
        if name in self.stored:
            return self.stored[name]
        raise _unstored_name(name) if self._is_unstored(name) else _unknown_name(name)

    def record(self, name: str) -> Record | None:
        history = self.stored.get(name)
        return history.record if history else None

    def live(self, name: str) -> Version | None:
        """Returns a name's live stored version."""
        history = self.stored.get(name)
        if history is None or history.record.live is None:
            return None
        return history.versions[history.record.live]

    def exists(self, name: str) -> bool:
        return name in self.stored or self._is_unstored(name)

    def _is_unstored(self, name: str) -> bool:
        is_known = name in self.from_command_line or name in self._used_subfolders
        return is_known or self._adapter_dirs.subfolder(name) is not None

    def _find_unstored(self, reference: Reference) -> Version:
        """Such files may be unread or may have changed, so a digest can be checked only once they are in memory."""
        name = reference.name
        version = self.from_command_line.get(name) or self._used_subfolders.get(name)
        if version is None:
            folder = self._adapter_dirs.subfolder(name)
            if folder is None:
                raise _unknown_name(name)
            version = Version.unstored(name, self._reader, partial(self._adapter_dirs.files, folder))
            self._used_subfolders[name] = version
        if reference.selector and not reference.digest_prefix:
            raise _unstored_name(name)
        return version

    def has_adapter(self, name: str, model_path: Path) -> bool:
        """Tells whether an adapter has this name. A subfolder may hold something else, such as the model itself."""
        if self.live(name) or name in self.from_command_line:
            return True
        used = self._used_subfolders.get(name)
        if used is not None and used.summary is not None:
            return True
        folder = self._adapter_dirs.subfolder(name)
        if folder is None:
            return False
        try:
            files = self._adapter_dirs.files(folder)
        except (LorakeetError, OSError):
            return False
        # By its name alone, a model's GGUF file cannot be told from an adapter's.
        return GGUF not in files or model_path.resolve() not in (files[GGUF], folder.resolve())

    async def listing(self, after: str) -> list[Listed]:
        """Returns, in order, every name that sorts after this one."""
        subfolder_names = await self._listers.run(self._adapter_dirs.names)
        shown: dict[str, Version | None] = {}
        for name, history in self.stored.items():  # The newest held version stands for a name that has nothing else.
            shown[name] = history.versions[history.record.versions[-1].number]
        shown |= dict.fromkeys(subfolder_names)
        shown |= self._used_subfolders | self.from_command_line
        later_names = sorted(name for name in shown if name > after)
        return [Listed(name, self.live(name) or shown[name]) for name in later_names]

    def stored_versions(self) -> list[Version]:
        return [version for history in self.stored.values() for version in history.versions.values()]

    def is_stored(self, version: Version) -> bool:
        """Tells whether its name still has the version."""
        history = self.stored.get(version.name)
        return history is not None and history.versions.get(version.number) is version

    def is_old(self, version: Version) -> bool:
        """One that its name has dropped counts too."""
        if version.stored is None:
            return False
        return not self.is_stored(version) or self.stored[version.name].record.is_old(version.stored)

    def digests(self) -> set[str]:
        """Returns the digests that some name stands for. Old versions do not count."""
        versions = [*self._used_subfolders.values(), *self.from_command_line.values()]
        digests = {version.digest for version in versions if version.digest}
        return digests.union(*(history.record.wanted_digests for history in self.stored.values()))

    def blob_keys(self) -> set[str]:
        """Returns the keys of the stored files that some name has."""
        return {stored.key for history in self.stored.values() for stored in history.record.versions}

    def store(self, history: History) -> None:
        """Once a stored version is live, it replaces whatever else the name stood for."""
        if history.record.live is not None:
            self.remove(history.record.name)
        self.stored[history.record.name] = history

    def remove(self, name: str) -> list[Version]:
        """Forgets all that is known of the name. Returns its stored versions."""
        self._used_subfolders.pop(name, None)
        self.from_command_line.pop(name, None)
        history = self.stored.pop(name, None)
        return list(history.versions.values()) if history else []

    def check_still_exists(self, version: Version) -> None:
        """If the version came from a subfolder that has since been deleted, forgets it and raises NotFoundError."""
        name = version.name
        if self._used_subfolders.get(name) is version and self._adapter_dirs.subfolder(name) is None:
            del self._used_subfolders[name]
            raise _unknown_name(name)


def is_valid_name(name: str) -> bool:
    return 1 <= len(name) <= MAX_NAME and name.isprintable() and name == name.strip()


def check_name(name: str) -> None:
    if not is_valid_name(name):
        raise InvalidArgumentError(
            f"an adapter's name must have 1 to {MAX_NAME} printable characters and no space at its ends: {quoted(name)}"
        )


def _unknown_name(name: str) -> NotFoundError:
    hint = f", and after @ {SELECTOR_RULE}" if "@" in name else ""
    return NotFoundError(f"there is no adapter named {quoted(name)}; `lorakeet adapters list` shows the names{hint}")


def _unstored_name(name: str) -> NotFoundError:
    return NotFoundError(f"adapter {quoted(name)} is read from its own folder, and has no versions until it is loaded")
