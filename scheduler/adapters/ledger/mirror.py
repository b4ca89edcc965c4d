"""Makes the names in memory, with their pins, agree with the catalog's records."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

from lorakeet.lora.files import Files, find_files
from lorakeet.scheduler.adapters.catalog.record import Record, StoredVersion
from lorakeet.scheduler.adapters.names import History, Names
from lorakeet.scheduler.adapters.pins import Pins
from lorakeet.scheduler.adapters.reader import AdapterReader
from lorakeet.scheduler.adapters.residency.interface import Residency
from lorakeet.scheduler.adapters.versions import Version

OpenBlob = Callable[[str], AbstractContextManager[Path]]
"""Lends a local folder that has a key's files. It blocks."""


class Mirror:
    def __init__(self, reader: AdapterReader, names: Names, pins: Pins, residency: Residency) -> None:
        self.names = names
        self.pins = pins
        self._reader = reader
        self._residency = residency

    def adopt(self, record: Record, open_blob: OpenBlob) -> History:
        """Points the record's name at its stored files. The versions that stay keep what is known of them."""
        history = self.names.stored.get(record.name)
        known = dict(history.versions) if history else {}
        versions = {}
        for stored in record.versions:
            version = known.get(stored.number)
            if version is not None and version.key == stored.key:
                del known[stored.number]
                version.stored = stored
            else:
                version = self._new_version(record.name, stored, open_blob)
            if not stored.pinned:
                self.pins.release(version)
            versions[stored.number] = version
        for dropped in known.values():
            self.pins.release(dropped)
        self._retire_unwanted(record)
        history = History(record, versions)
        self.names.store(history)
        return history

    def forget(self, name: str) -> None:
        self._retire_unwanted(Record(name))
        for version in self.names.remove(name):
            self.pins.release(version)

    def _new_version(self, name: str, stored: StoredVersion, open_blob: OpenBlob) -> Version:
        return Version(name, self._reader, partial(_open_files, open_blob, stored.key), stored)

    def _retire_unwanted(self, record: Record) -> None:
        """Compares a name's next record with its present one."""
        were_wanted = (self.names.record(record.name) or Record(record.name)).wanted_digests
        for digest in were_wanted ^ record.wanted_digests:
            self._residency.set_retired(digest, is_retired=digest in were_wanted)


@contextmanager
def _open_files(open_blob: OpenBlob, key: str) -> Iterator[Files]:
    with open_blob(key) as folder:
        yield find_files(folder)
