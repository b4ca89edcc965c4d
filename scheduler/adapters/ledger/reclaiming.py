"""Chooses the old versions that give way when the disk is short."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from lorakeet.scheduler.adapters.catalog.record import Record


class Reclaimable(NamedTuple):
    keys: set[str]  # of blobs that only old versions have
    size: int


def choose_old_blobs(records: Sequence[Record], size: int, size_of: Callable[[str], int], loading: str) -> Reclaimable:
    """Returns enough blobs to free `size` bytes, or all that can go.

    A version that a rollback would go to is taken last. Otherwise the name that is `loading` pays first, and the
    oldest version goes first.
    """
    wanted_keys = set()
    worth_by_key: dict[str, tuple[bool, bool, int, int]] = {}
    for record in records:
        for version in record.versions:
            if not record.is_old(version):
                wanted_keys.add(version.key)
                continue
            worth = (version.number == record.previous, record.name != loading, version.created, version.number)
            worth_by_key[version.key] = max(worth, worth_by_key.get(version.key, worth))

    keys = set()
    freed = 0
    for key in sorted(worth_by_key.keys() - wanted_keys, key=worth_by_key.__getitem__):
        if freed >= size:
            break
        keys.add(key)
        freed += size_of(key)
    return Reclaimable(keys, freed)
