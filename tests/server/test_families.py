"""Every adapter form on each family, all in flight at once, against PEFT. Llama's are in test_forms.py."""

import pytest

from scripts.server import Server
from tests.server.test_forms import check_all
from tests.support import families, forms

TWO_BY_TWO = ("--tensor-parallel", 2, "--pipeline-parallel", 2)
# A family, changes to its seeded checkpoint, and the flags of each server that is tried on it.
BASES = {
    "qwen3 tied": ("qwen3", {"tie_word_embeddings": True}, [()]),
    "qwen3": ("qwen3", {}, [("--tensor-parallel", 2)]),
    "qwen3_5": ("qwen3_5_text", {}, [(), TWO_BY_TWO]),
    "gemma2": ("gemma2", {}, [()]),
    "gemma3": ("gemma3_text", {}, [("--pipeline-parallel", 2)]),
    "gemma4": ("gemma4_text", {}, [(), ("--tensor-parallel", 2, "--pipeline-parallel", 3)]),
    "phi3": ("phi3", {}, [("--tensor-parallel", 2)]),
    "granite": ("granite", {}, [()]),
    "smollm3": ("smollm3", {}, [()]),
    "ministral3": ("ministral3", {}, [()]),
    "olmo2": ("olmo2", {}, [("--tensor-parallel", 2)]),
    "olmo3": ("olmo3", {}, [TWO_BY_TWO]),
}


@pytest.mark.parametrize(("name", "changes", "servers"), BASES.values(), ids=BASES)
@pytest.mark.timeout(600)
def test_every_form_matches_peft(tmp_path, name, changes, servers):
    base = families.save(name, tmp_path / "base", **changes)
    root = tmp_path / "forms"
    saved = base, root, forms.save_forms(base, root, families.targets(name))
    for flags in servers:
        with Server(base, "--adapter-dir", root, "--max-batch-tokens", 100, *flags) as server:
            check_all(server, saved, max_tokens=6)
