import os

import pytest
import torch

from lorakeet.link.shared_memory import SharedMemory, SharedMemoryReader, create_memory_file


def test_tensors_cross_on_a_python_without_memfd_create(monkeypatch):
    """conda's Python is one."""
    monkeypatch.delattr(os, "memfd_create", raising=False)
    memory = SharedMemory()
    tensor = torch.randn(3, 5)
    _, (handle,) = memory.write([tensor])
    assert SharedMemoryReader.open(memory.path, memory.run).read(handle).equal(tensor)


def test_a_child_does_not_inherit_a_memory_file():
    with os.fdopen(create_memory_file("name")) as file:
        assert not os.get_inheritable(file.fileno())


def test_a_refusal_has_its_cause():
    with pytest.raises(OSError, match="Invalid argument"):
        create_memory_file("too long" * 100)
