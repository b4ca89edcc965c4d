"""Follows each guide from an empty folder, with the servers that it starts."""

import re

import pytest

from tests.support.oracles import TRAINERS
from tests.support.reader import GUIDES, Reader, make_clone
from tests.support.tools import report_missing

# What the reader is told to expect, in order.
PRINTED = {
    "agent": ["7006652"],
    "batch": [r"pirate-0 .*Arr"],
    "canary": [r"2 \(held\)", "KL divergence", "10%", r"\n2 +live +100%", r"\n1 +live +100%"],
    "classifiers": ['"label": "happy"', '"label": "sad"', r'"label": ?"technical"'],
    "errors": ["Served +yes", "digest:"],
    "fine-tune": ["q_proj: rank 8", "A parrot named Polly.", "A parrot named Polly.", "A parrot named Polly."],
    "fleet": ["Arr, matey", '"chat.completion"', r"names: 1, versions: 1"],
    "memory": ["Weights   256.6MiB\nKV cache  22.5MiB for a request of 1,024 tokens, and 180MiB", "size:", "KV pages"],
    "qlora": ["Served +yes", "Arr", "mine"],
    "rl": ["version 1 has", "version 2 has", "version 3 has"],
}


@pytest.mark.parametrize("guide", GUIDES, ids=lambda guide: guide.stem)
def test_a_guide_does_what_it_says(guide, tmp_path, monkeypatch, request):
    variables = {"OMP_NUM_THREADS": "1"}
    if guide.stem == "fine-tune":
        if not (TRAINERS / "installed").exists():
            report_missing("TRL, which `make test` installs")
        variables["PYTHONPATH"] = str(TRAINERS)
    if guide.stem == "fleet":
        url = request.getfixturevalue("postgres").new_registry()
        variables |= {"LORAKEET_REGISTRY": url, "LORAKEET_ADAPTER_STORE": "./store"}

    monkeypatch.chdir(make_clone(tmp_path))
    with Reader(**variables) as reader:
        printed = reader.follow(guide)
    assert re.search(".*".join(PRINTED[guide.stem]), printed, re.S), printed
