"""The contract of Blobs. To hold another implementation to it, add an opener to IMPLEMENTATIONS."""

import errno
import hashlib
import os
from functools import partial
from pathlib import Path

import pytest

from lorakeet.common.errors import ResourceExhaustedError
from lorakeet.scheduler.adapters.blobs.local import LocalBlobs

FILES = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"weights!"}
OTHER_FILES = FILES | {"adapter_model.safetensors": b"changed!"}
SIZE = 10  # of either

# Each opens the one store that belongs to a test's folder, as a restarted server would.
IMPLEMENTATIONS = {"local": LocalBlobs}


@pytest.fixture(params=IMPLEMENTATIONS)
def open_blobs(request, tmp_path):
    return partial(IMPLEMENTATIONS[request.param], tmp_path)


@pytest.fixture
def blobs(open_blobs):
    return open_blobs(budget=2 * SIZE)


def put(blobs, files):
    with blobs.incoming(SIZE) as folder:
        for name, data in files.items():
            (folder / name).write_bytes(data)
        return blobs.put(folder)


def read(blobs, key):
    return {path.name: path.read_bytes() for path in blobs.open(key).iterdir()}


def assert_room_is(blobs, size):
    with blobs.incoming(size):
        pass
    with pytest.raises(ResourceExhaustedError, match="--adapter-disk"), blobs.incoming(size + 1):
        pass


def test_files_come_back_after_a_restart(blobs, open_blobs):
    key = put(blobs, FILES)
    restarted = open_blobs(budget=2 * SIZE)
    assert read(restarted, key) == FILES
    assert_room_is(restarted, SIZE)


def test_the_key_is_the_hash_of_the_names_and_the_bytes(blobs):
    hashed = b"".join(name.encode() + hashlib.sha256(FILES[name]).digest() for name in sorted(FILES))
    assert put(blobs, FILES) == hashlib.sha256(hashed).hexdigest()


def test_equal_files_are_stored_once(blobs):
    assert put(blobs, FILES) == put(blobs, FILES)
    assert_room_is(blobs, SIZE)


def test_putting_files_again_mends_their_copy(blobs):
    key = put(blobs, FILES)
    (blobs.open(key) / "adapter_config.json").unlink()
    (blobs.open(key) / "adapter_model.safetensors").write_bytes(b"damaged!")
    put(blobs, FILES)
    assert read(blobs, key) == FILES


def test_removal_takes_only_the_keys_that_it_is_given(blobs):
    kept = put(blobs, FILES)
    dropped = put(blobs, OTHER_FILES)
    dropped_folder = blobs.open(dropped)
    assert_room_is(blobs, 0)
    blobs.remove({dropped, "never stored", ".."})
    assert read(blobs, kept) == FILES
    assert not dropped_folder.exists()
    assert_room_is(blobs, SIZE)


def test_removal_leaves_incoming_files_alone(blobs):
    with blobs.incoming(SIZE) as folder:
        (folder / "adapter_config.json").write_bytes(b"{}")
        blobs.remove({folder.name})
        assert read(blobs, blobs.put(folder)) == {"adapter_config.json": b"{}"}


def test_an_incoming_folder_holds_its_room_and_leaves_nothing(blobs):
    with blobs.incoming(SIZE) as folder:
        assert list(folder.iterdir()) == []
        (folder / "adapter_config.json").write_bytes(b"{}")
        assert_room_is(blobs, SIZE)
    assert not folder.exists()
    assert_room_is(blobs, 2 * SIZE)


def test_a_full_disk_is_explained_and_gives_the_room_back(blobs):
    with pytest.raises(ResourceExhaustedError, match="disk is full"), blobs.incoming(SIZE):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert_room_is(blobs, 2 * SIZE)


def test_without_a_budget_any_size_may_come(open_blobs):
    with open_blobs(budget=None).incoming(1 << 50):
        pass


def test_local_files_are_synced_before_their_rename_and_the_rename_after(tmp_path, monkeypatch):
    blobs = LocalBlobs(tmp_path, budget=None)
    synced = []

    def note_sync(descriptor):
        path = Path(os.path.realpath(f"/proc/self/fd/{descriptor}"))
        synced.append(path.relative_to(tmp_path.resolve()).parts)

    monkeypatch.setattr(os, "fsync", note_sync)
    put(blobs, FILES)
    *files, folder, last = synced
    assert folder[0] == "incoming"
    assert sorted(files) == [(*folder, name) for name in sorted(FILES)]
    assert last == ("weights",)
