import gc
import os

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Before PEFT, which imports Triton.

from tests.support import oracles

oracles.make_importable()  # Before transformers, which looks for torchvision once.

from scripts.server import Server  # noqa: E402
from tests.support import interpreter, tiny  # noqa: E402
from tests.support.exhaustive import is_exhaustive  # noqa: E402
from tests.support.tools import need  # noqa: E402

interpreter.speed_up()

# Tests share few cores with servers and with each other, where threads that spin are many times slower.
torch.set_num_threads(1)
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if is_exhaustive(item.nodeid):
            item.add_marker("exhaustive")


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection walks all of torch, transformers and the tests.


@pytest.fixture(scope="session")
def tied(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("tied"), tie_word_embeddings=True)


@pytest.fixture(scope="session")
def untied(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("untied"), attention_bias=True, mlp_bias=True)


@pytest.fixture(scope="session")
def plain_adapters(tied, tmp_path_factory):
    """A folder of adapters for the tied model, at several ranks and targets."""
    root = tmp_path_factory.mktemp("plain")
    tiny.save_adapter(tied, root / "r4", seed=1, r=4)
    tiny.save_adapter(tied, root / "r17", seed=2, r=17, lora_alpha=10)
    tiny.save_adapter(tied, root / "qv", seed=3, r=1, target_modules=["q_proj", "v_proj"])
    tiny.save_adapter(tied, root / "r4b", seed=4, r=4)
    return root


@pytest.fixture(scope="session")
def server(tied, plain_adapters):
    """Shared by tests that leave its adapters as they are."""
    with Server(tied, "--adapter-dir", plain_adapters, "--max-batch-tokens", 48) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture(scope="session")
def postgres():
    from scripts import backing  # The other tests also run without the extra `fleet`.

    need(backing.initdb_program())
    with backing.Postgres() as running:
        yield running


@pytest.fixture(scope="session")
def s3():
    from scripts import backing

    need("weed")
    with backing.S3() as running:
        yield running
