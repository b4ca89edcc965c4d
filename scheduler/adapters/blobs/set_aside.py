"""Makes `weights/` agree with the registry at start-up, by moving files and never by deleting them.

The registry may be an old copy, so a blob that it does not name can be the only copy of an adapter.
"""

import itertools
import logging
import os
from collections.abc import Collection
from pathlib import Path

from lorakeet.scheduler.adapters.blobs.local import STORED, total_size

log = logging.getLogger(__name__)

SET_ASIDE = "set-aside"


def set_aside_unnamed(folder: Path, keys: Collection[str]) -> None:
    """Moves every entry of `weights/` that is not one of `keys` to `set-aside/`."""
    aside = folder / SET_ASIDE
    for entry in _entries(folder / STORED):
        if entry.name in keys:
            continue
        try:
            aside.mkdir(exist_ok=True)
            target = entry.rename(_unused_path(aside, entry.name))
        except OSError as error:
            log.warning("The registry does not name %s, which cannot be set aside and stays there: %s", entry, error)
        else:
            log.warning("The registry does not name %s, so it was set aside as %s.", entry, target)


def bring_back_named(folder: Path, keys: Collection[str]) -> None:
    """Returns to `weights/` each of `keys` that is missing there and was once set aside."""
    stored = folder / STORED
    copies = [entry for entry in _entries(folder / SET_ASIDE) if entry.stem in keys]
    copies.sort(key=total_size, reverse=True)  # A crash may have left one copy half removed.
    for copy in copies:
        target = stored / copy.stem
        if not os.path.lexists(target):
            stored.mkdir(exist_ok=True)
            copy.rename(target)
            log.info("The registry names %s again, so it was brought back.", target)


def report_set_aside(folder: Path) -> None:
    aside = folder / SET_ASIDE
    count = len(_entries(aside))
    if count:
        log.warning(
            "%s holds what the registry does not name (entries: %d). Restore a registry that names it, "
            "upload it again, or delete it.",
            aside,
            count,
        )


def _entries(folder: Path) -> list[Path]:
    if not folder.is_dir():
        return []
    return sorted(folder.iterdir())


def _unused_path(folder: Path, name: str) -> Path:
    """Returns NAME in the folder, or if that is taken, the first free one of NAME.1, NAME.2 and so on."""
    path = folder / name
    numbers = itertools.count(1)
    while os.path.lexists(path):
        path = folder / f"{name}.{next(numbers)}"
    return path
