"""The two promises, held to what each release recorded of itself. Never edit a release's folder."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from lorakeet.clients import Client
from scripts.server import Server
from tests.compatibility import surface
from tests.compatibility.record import BASES, listing
from tests.support import tiny
from tests.support.calls import SCORED, ask, assert_matches

RELEASES = sorted((Path(__file__).parent / "released").iterdir())
PROMPT = [5, 41, 7, 8, *tiny.prompt(12)]
# An oracle would take this token, if it were sampled, for an image's.
NO_PLACEHOLDER = {"lfm2_vl": {"logit_bias": {tiny.VOCAB: float("-inf")}}}

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)


@each_release
def test_the_public_surface_only_grows(release, tied):
    with Server(tied, *surface.METRICS_FLAGS) as server:
        offered = {*surface.commands(), *surface.routes(), *surface.metrics(server), *surface.python_api()}
    promised = set((release / "surface.txt").read_text().splitlines())
    assert sorted(promised - offered) == []


def stored_folders(state):
    """By name, in a folder of format 1."""
    with closing(sqlite3.connect(f"file:{state / 'registry.sqlite'}?immutable=1", uri=True)) as database:
        return {name: state / "weights" / key for name, key in database.execute("SELECT name, key FROM adapters")}


@each_release
@pytest.mark.parametrize("family", BASES)
def test_a_state_folder_opens_whole_and_keeps_its_digests(release, family, tmp_path):
    base = BASES[family](tmp_path / "base")
    state = shutil.copytree(release / family / "state", tmp_path / "state")
    recorded = json.loads((release / family / "adapters.json").read_text())
    folders = stored_folders(release / family / "state")

    with Server(base, "--state-dir", state) as server, Client(server.address) as client:
        assert listing(client) == recorded
        for adapter in recorded:
            folder = folders[adapter["name"]]
            options = SCORED | NO_PLACEHOLDER.get(family, {})
            answer = ask(server, PROMPT, adapter=adapter["name"], max_tokens=4, **options)
            assert_matches(answer, PROMPT, tiny.load_peft(base, folder))
            assert answer.adapter_digests == [adapter["digest"]]
            assert client.upload_adapter("again", folder).digest == adapter["digest"]
