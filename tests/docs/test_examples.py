"""Runs the examples of the README and the reference pages against the server that the README starts."""

import contextlib

import pytest

from tests.support.reader import PAGES, README, Reader, make_clone


@pytest.fixture(scope="module")
def after_the_readme(tmp_path_factory):
    clone = make_clone(tmp_path_factory.mktemp("docs"))
    with contextlib.chdir(clone), Reader() as reader:
        printed = reader.follow(README)
        reader.starts_servers = False
        yield reader, printed


def test_the_readmes_server_answers_as_its_adapter(after_the_readme):
    _, printed = after_the_readme
    assert "Arr, matey" in printed


@pytest.mark.parametrize("page", PAGES[1:], ids=lambda page: page.name)
def test_examples(page, after_the_readme):
    reader, _ = after_the_readme
    reader.follow(page)
