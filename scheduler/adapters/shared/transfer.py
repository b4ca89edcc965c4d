"""Copies a state folder into a shared registry, and a registry into a backup, which is a state folder too."""

import json
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pydantic import TypeAdapter

from lorakeet.common.errors import AdapterError, InvalidArgumentError, first_line, quoted
from lorakeet.common.text_files import read_text_file
from lorakeet.scheduler.adapters.blobs.interface import files_key
from lorakeet.scheduler.adapters.blobs.local import STORED, files_in, sync
from lorakeet.scheduler.adapters.catalog.record import Record
from lorakeet.scheduler.adapters.shared.base_model import FACTS, NAME, Base, claim_base, read_base
from lorakeet.scheduler.adapters.shared.opening import SharedRegistry
from lorakeet.scheduler.adapters.state_folder import open_state_folder, read_catalog

BASE_FILE = "base.json"  # Only a backup has it.


def copy_in(folder: Path, registry: SharedRegistry) -> list[Record]:
    """Gives the registry each name as the folder has it. Running it again finishes a copy, and mends lost files."""
    records = read_catalog(folder)
    _check_files(folder, records)
    present = registry.catalog.get_many([record.name for record in records])
    _refuse_taken([record.name for record in records if present.get(record.name) not in (None, record)])
    _claim_base(folder / BASE_FILE, registry)

    copied_keys: set[str] = set()
    for record in records:
        for key in record.keys - copied_keys:
            copied_keys.add(registry.copies.put(folder / STORED / key))
        if present.get(record.name) is None and not registry.catalog.replace(record, expected=None):
            raise InvalidArgumentError(f"a server stored {quoted(record.name)} during the copy, which stopped there")
    return records


def _check_files(folder: Path, records: Sequence[Record]) -> None:
    versions_by_key = {version.key: (record.name, version.number) for record in records for version in record.versions}
    for key, (name, number) in versions_by_key.items():
        blob = folder / STORED / key
        if not blob.is_dir() or files_key(files_in(blob)) != key:
            raise AdapterError(f"the files of {quoted(name)}, version {number}, are damaged, so nothing was copied")


def _refuse_taken(names: Sequence[str]) -> None:
    if names:
        raise InvalidArgumentError(
            f"the registry has other versions under {len(names)} of these names, so nothing was copied; "
            f"unload them there first: {quoted(sorted(names))}"
        )


def _claim_base(file: Path, registry: SharedRegistry) -> None:
    if not file.exists():
        return
    try:
        stated = TypeAdapter(Base).validate_json(read_text_file(file))
        base = {fact: stated[fact] for fact in (NAME, *FACTS)}
    except (ValueError, KeyError) as error:
        raise InvalidArgumentError(f"{file} is damaged: {first_line(error)}") from error
    mismatch = claim_base(registry.database, base)
    if mismatch:
        raise InvalidArgumentError(f"{mismatch}, so nothing was copied")


def back_up(registry: SharedRegistry, folder: Path) -> list[Record]:
    """Writes the registry as it was at one moment. The folder appears only once it is whole."""
    if folder.exists() and any(folder.iterdir()):
        raise InvalidArgumentError(f"{folder} is not empty, and a backup overwrites nothing")
    records = registry.catalog.records()
    folder.parent.mkdir(parents=True, exist_ok=True)
    unfinished = Path(tempfile.mkdtemp(prefix=f"{folder.name}.unfinished-", dir=folder.parent))
    try:
        _write_state_folder(registry, records, unfinished)
        _write_base(registry, unfinished / BASE_FILE)
        sync(unfinished)
        unfinished.rename(folder)
        sync(folder.parent)
    finally:
        shutil.rmtree(unfinished, ignore_errors=True)
    return records


def _write_state_folder(registry: SharedRegistry, records: Sequence[Record], folder: Path) -> None:
    with open_state_folder(folder, disk_budget=None) as state:
        for record in records:
            for version in record.versions:
                if state.blobs.size_of(version.key):
                    continue
                try:
                    with registry.copies.fetched(version.key, state.blobs.incoming) as fetched:
                        state.blobs.put(fetched)
                except AdapterError as error:
                    raise AdapterError(f"{quoted(record.name)}, version {version.number}: {error}") from error
            state.catalog.replace(record, expected=None)


def _write_base(registry: SharedRegistry, file: Path) -> None:
    base = read_base(registry.database)
    if base:
        file.write_text(json.dumps(base))
        sync(file)
