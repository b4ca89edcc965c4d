"""Every adapter form on each family, all in flight at once, against PEFT."""

import pytest

from scripts.server import Server
from tests.server.test_forms import check_all
from tests.support import forms, tiny

# transformers' name for each family, and the options of its checkpoints. Llama's are in test_forms.py.
BASES = {
    "qwen3 tied": ("Qwen3", {"tie_word_embeddings": True}),
    "qwen3 untied": ("Qwen3", {"attention_bias": True, "num_key_value_heads": 1}),
}


@pytest.fixture(scope="module", params=BASES)
def saved(request, tmp_path_factory):
    family, options = BASES[request.param]
    base = tiny.save_model(tmp_path_factory.mktemp("base"), family, **options)
    root = tmp_path_factory.mktemp("forms")
    return base, root, forms.save_forms(base, root)


@pytest.mark.parametrize("ranks", [1, 2])
def test_every_form_matches_peft(saved, ranks):
    base, root, _ = saved
    with Server(base, "--adapter-dir", root, "--max-batch-tokens", 100, "--tensor-parallel", ranks) as server:
        check_all(server, saved, max_tokens=6)
        assert "does not read" not in server.log
