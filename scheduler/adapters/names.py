"""The names that this server answers to, in memory, so that a request never waits for the catalog."""

from functools import partial
from typing import NamedTuple

from lorakeet.common.errors import InvalidArgumentError, NotFoundError, quoted
from lorakeet.scheduler.adapters.adapter_dirs import AdapterDirs
from lorakeet.scheduler.adapters.reader import AdapterReader
from lorakeet.scheduler.adapters.versions import Version
from lorakeet.scheduler.workers.pool import Workers

MAX_NAME = 200  # characters


class Listed(NamedTuple):
    name: str
    version: Version | None  # None for a subfolder that nothing has used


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
