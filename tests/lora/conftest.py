import functools

import pytest

from lorakeet.loading.spec import ModelSpec
from lorakeet.lora.files import find_files
from lorakeet.models.sharding import plan_shards
from lorakeet.scheduler.adapters.reader import AdapterReader
from lorakeet.scheduler.text.tokenizer import Tokenizers
from tests.support import families


@pytest.fixture(scope="session")
def base_of(tmp_path_factory):
    """The folder of a family's seeded checkpoint, which is saved on first use."""
    return functools.cache(lambda family, **changes: families.save(family, tmp_path_factory.mktemp(family), **changes))


@pytest.fixture(scope="session")
def reader_of():
    @functools.cache
    def make_reader(base):
        spec = ModelSpec.from_pretrained(base)
        return AdapterReader(spec, plan_shards(spec.architecture), "float32", Tokenizers(spec))

    return make_reader


@pytest.fixture(scope="session")
def summarize(reader_of):
    """What a server of `base` would say of an adapter."""

    def read(base, folder):
        reader = reader_of(base)
        profile, _ = reader.pack(reader.parse(find_files(folder)))
        return profile.summary

    return read
