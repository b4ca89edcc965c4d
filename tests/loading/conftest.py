"""A fake Hub. Its client reads the environment only when imported, so it runs in a process of its own."""

import multiprocessing
import os
import uuid
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.support import oracles
from tests.support.fake_hub import FakeHub, Repository


@pytest.fixture(scope="module")
def hub():
    with FakeHub() as server:
        yield server


@pytest.fixture(scope="module")
def call(hub, tmp_path_factory):
    """Calls a function in a process that knows only the fake Hub, and has a cache of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), oracles.make_importable) as pool:
        with pytest.MonkeyPatch.context() as patch:
            for name in list(os.environ):
                if name.startswith(("HF_", "HUGGING")) or name.lower().endswith("_proxy"):
                    patch.delenv(name)
            patch.setenv("HF_ENDPOINT", hub.endpoint)
            patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("hf_home")))
            patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
            patch.setenv("HF_HUB_DISABLE_PROGRESS_BARS", "1")
            pool.submit(os.getpid).result()  # The process starts here.
        yield lambda function, *arguments, **options: pool.submit(function, *arguments, **options).result(timeout=120)
        hub.closing.set()


@pytest.fixture
def name():
    return f"owner/{uuid.uuid4().hex}"


@pytest.fixture
def repository(hub, name):
    return hub.repositories.setdefault(name, Repository())
