"""The names that this server answers to, in memory, so that a request never waits for the catalog."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from lorakeet.common.adapter_files import GGUF
from lorakeet.common.errors import InvalidArgumentError, LorakeetError, NotFoundError, quoted
from lorakeet.scheduler.adapters.adapter_dirs import AdapterDirs
from lorakeet.scheduler.adapters.reader import AdapterReader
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


class Names:
    """Maps each name to its current version.

    A name is registered if it comes from the catalog or from `--adapter`. Any other name is looked for
    among the subfolders of `--adapter-dir`.
    """

    def __init__(self, reader: AdapterReader, adapter_dirs: AdapterDirs) -> None:
        self._reader = reader
        self._adapter_dirs = adapter_dirs
        self.registered: dict[str, Version] = {}
        self._used_subfolders: dict[str, Version] = {}
        self._listers = Workers("adapter-list", threads=2, per_tenant=1)

    def find(self, name: str) -> Version:
        if name in self.registered:
            return self.registered[name]
        if name not in self._used_subfolders:
            folder = self._adapter_dirs.subfolder(name)
            if folder is None:
                raise _unknown_name(name)
            self._used_subfolders[name] = Version(name, self._reader, partial(self._adapter_dirs.files, folder))
        return self._used_subfolders[name]

    def has_adapter(self, name: str, model_path: Path) -> bool:
        """Tells whether an adapter has this name. A subfolder may hold something else, such as the model itself."""
        if name in self.registered:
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

    async def listing(self) -> list[Listed]:
        """Returns every name, in sorted order."""
        subfolder_names = await self._listers.run(self._adapter_dirs.names)
        versions = self._used_subfolders | self.registered
        return [Listed(name, versions.get(name)) for name in sorted(subfolder_names | versions.keys())]

    def is_registered(self, version: Version) -> bool:
        """Tells whether the version is still the one that its name is registered for."""
        return self.registered.get(version.name) is version

    def digests(self) -> set[str]:
        """Returns the digests that some name stands for."""
        versions = self._used_subfolders | self.registered
        return {version.summary.digest for version in versions.values() if version.summary}

    def blob_keys(self) -> set[str]:
        """Returns the keys of the stored files that some name stands for."""
        return {version.record.key for version in self.registered.values() if version.record}

    def remove(self, name: str) -> Version | None:
        """Forgets all that is known of the name. Returns its registered version, if it had one."""
        self._used_subfolders.pop(name, None)
        return self.registered.pop(name, None)

    def check_still_exists(self, version: Version) -> None:
        """If the version came from a subfolder that has since been deleted, forgets it and raises NotFoundError."""
        name = version.name
        if self._used_subfolders.get(name) is version and self._adapter_dirs.subfolder(name) is None:
            del self._used_subfolders[name]
            raise _unknown_name(name)


def check_name(name: str) -> None:
    has_valid_length = 1 <= len(name) <= MAX_NAME
    if not has_valid_length or not name.isprintable() or name != name.strip():
        raise InvalidArgumentError(
            f"an adapter's name must have 1 to {MAX_NAME} printable characters and no space at its ends: {quoted(name)}"
        )


def _unknown_name(name: str) -> NotFoundError:
    return NotFoundError(f"there is no adapter named {quoted(name)}; `lorakeet adapters list` shows the names")
