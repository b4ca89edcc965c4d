"""Opening a state folder deletes no weights, whatever has happened to its registry."""

import logging
import random
import shutil
from collections import Counter

import pytest

from lorakeet.common.errors import StartupError
from lorakeet.scheduler.adapters.catalog.record import Record
from lorakeet.scheduler.adapters.reader import Summary
from lorakeet.scheduler.adapters.state_folder import open_state_folder
from tests.support.records import with_version

PAGE_SIZE = 4096
ROW_COUNT_OFFSET = PAGE_SIZE + 4  # the low byte of the number of cells in the table's first page


def store(folder, name):
    """Registers a name, whose one file holds that name. Returns its key."""
    with open_state_folder(folder, None) as state, state.blobs.incoming(len(name)) as incoming:
        (incoming / "adapter_model.safetensors").write_text(name)
        key = state.blobs.put(incoming)
        state.catalog.replace(
            with_version(Record(name), key, Summary("digest", 4, 4096, ("a warning",))), expected=None
        )
    return key


def served(folder):
    """Opens the folder, and returns the contents of each name's file."""
    with open_state_folder(folder, None) as state:
        files = {record.name: state.blobs.open(record.version(1).key) for record in state.catalog.records()}
    return {name: (blob / "adapter_model.safetensors").read_text() for name, blob in files.items()}


def all_weights(folder):
    return sorted(path.read_text() for path in folder.rglob("*.safetensors"))


def test_weights_that_an_old_registry_lacks_are_set_aside_and_come_back(tmp_path, caplog):
    registry = tmp_path / "registry.sqlite"
    store(tmp_path, "first")
    old = registry.read_bytes()
    key = store(tmp_path, "second")
    new = registry.read_bytes()

    registry.write_bytes(old)
    assert served(tmp_path) == {"first": "first"}
    assert (tmp_path / "set-aside" / key / "adapter_model.safetensors").read_text() == "second"
    assert key in caplog.text

    caplog.clear()
    served(tmp_path)
    assert "set-aside" in caplog.text

    registry.write_bytes(new)
    caplog.clear()
    assert served(tmp_path) == {"first": "first", "second": "second"}
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_the_whole_copy_comes_back_where_two_were_set_aside(tmp_path):
    key = store(tmp_path, "name")
    (tmp_path / "set-aside" / key).mkdir(parents=True)
    (tmp_path / "weights" / key).rename(tmp_path / "set-aside" / f"{key}.1")
    assert served(tmp_path) == {"name": "name"}


def test_an_operators_own_entries_are_set_aside_and_never_overwritten(tmp_path):
    store(tmp_path, "name")
    weights = tmp_path / "weights"
    for text in ("earlier", "later"):
        (weights / "mine/deep").mkdir(parents=True)
        (weights / "mine/deep/file").write_text(text)
        (weights / ".notes").write_text(text)
        (weights / "link").symlink_to("nowhere")
        assert served(tmp_path) == {"name": "name"}

    aside = tmp_path / "set-aside"
    assert {path.name for path in aside.iterdir()} == {"mine", "mine.1", ".notes", ".notes.1", "link", "link.1"}
    assert (aside / "mine/deep/file").read_text() == (aside / ".notes").read_text() == "earlier"
    assert (aside / "mine.1/deep/file").read_text() == (aside / ".notes.1").read_text() == "later"


def test_what_cannot_be_set_aside_stays_and_is_reported(tmp_path, caplog):
    store(tmp_path, "name")
    (tmp_path / "set-aside").write_text("in the way")
    (tmp_path / "weights/mine").write_text("precious")
    assert served(tmp_path) == {"name": "name"}
    assert (tmp_path / "weights/mine").read_text() == "precious"
    assert "cannot be set aside" in caplog.text


def test_a_name_without_files_is_reported(tmp_path, caplog):
    shutil.rmtree(tmp_path / "weights" / store(tmp_path, "name"))
    with open_state_folder(tmp_path, None):
        assert "'name' has no files" in caplog.text


@pytest.mark.parametrize("offset", [0, ROW_COUNT_OFFSET])
def test_a_damaged_registry_is_refused_and_nothing_moves(tmp_path, offset):
    key = store(tmp_path, "name")
    registry = tmp_path / "registry.sqlite"
    damaged = bytearray(registry.read_bytes())
    damaged[offset] = 0
    registry.write_bytes(damaged)
    with pytest.raises(StartupError, match=r"registry\.sqlite .* is damaged"):
        served(tmp_path)
    assert (tmp_path / "weights" / key).is_dir()
    assert registry.read_bytes() == damaged


def test_no_damaged_byte_loses_weights_or_ends_in_a_traceback(tmp_path):
    store(tmp_path, "first")
    store(tmp_path, "second")
    registry = tmp_path / "registry.sqlite"
    intact = registry.read_bytes()
    used_offsets = [offset for offset, byte in enumerate(intact) if byte]
    rng = random.Random(0)
    outcomes = Counter()
    for offset in rng.sample(used_offsets, 300):
        damaged = bytearray(intact)
        damaged[offset] = rng.choice([0, 255, rng.randrange(256)])
        registry.write_bytes(damaged)
        try:
            with open_state_folder(tmp_path, None) as state:
                assert len(state.catalog.records()) == 2
            outcomes["opened"] += 1
        except StartupError:
            outcomes["refused"] += 1
        assert all_weights(tmp_path) == ["first", "second"]

    assert outcomes.keys() == {"opened", "refused"}
    registry.write_bytes(intact)
    assert served(tmp_path) == {"first": "first", "second": "second"}
