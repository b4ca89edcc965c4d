"""Records this checkout's public surface and a state folder for each base, as a release's fixtures.

At a release: python -m tests.compatibility.record tests/compatibility/released/COMMIT
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import tests.conftest  # noqa: F401  It prepares the oracles' imports.
from lorakeet.clients import Client
from scripts.server import Server
from tests.compatibility import surface
from tests.support import tiny, vision

BASES = {"llama": tiny.save_model, "lfm2_vl": vision.save_lfm2_vl}
ADAPTERS = {
    "llama": {
        "plain": {},
        "team/dora": {"use_dora": True, "target_modules": ["q_proj", "down_proj"]},
        "saved": {"target_modules": ["v_proj"], "modules_to_save": ["norm"], "trainable_token_indices": [5, 41]},
        "alora": {"target_modules": ["k_proj"], "alora_invocation_tokens": [7, 8]},
    },
    "lfm2_vl": {
        "all": {"target_modules": [*vision.LANGUAGE_TARGETS, "fc1", "linear_2"]},
        "saved": {"target_modules": ["w2"], "modules_to_save": ["q_layernorm", "conv.conv", "layer_norm1"]},
    },
}
PINNED = "saved"


def listing(client):
    return [
        {
            "name": adapter.name,
            "digest": adapter.digest,
            "rank": adapter.rank,
            "pinned": adapter.pinned,
            "warnings": list(adapter.warnings),
        }
        for adapter in client.list_adapters()
    ]


def record_state(family, scratch, release):
    base = BASES[family](scratch / family)
    state = release / family / "state"
    with Server(base, "--state-dir", state) as server, Client(server.address) as client:
        for seed, (name, options) in enumerate(ADAPTERS[family].items()):
            folder = tiny.save_adapter(base, scratch / f"{family}-{seed}", seed, r=1, **options)
            tiny.edit_json(folder / "adapter_config.json", base_model_name_or_path=None, note="It warns.")
            if name == "plain":
                (folder / "chat_template.jinja").write_text("Arr! " + tiny.TEMPLATE)
            client.upload_adapter(name, folder, pinned=name == PINNED)
        (release / family / "adapters.json").write_text(json.dumps(listing(client), indent=2) + "\n")
    shutil.rmtree(state / "incoming")  # It is empty, which git cannot hold.


def record_surface(base, release):
    with Server(base, *surface.METRICS_FLAGS) as server:
        lines = {*surface.commands(), *surface.routes(), *surface.metrics(server), *surface.python_api()}
    (release / "surface.txt").write_text("\n".join(sorted(lines)) + "\n")


def record(release):
    with tempfile.TemporaryDirectory() as scratch:
        for family in BASES:
            record_state(family, Path(scratch), release)
        record_surface(Path(scratch, "llama"), release)


if __name__ == "__main__":
    record(Path(sys.argv[1]).resolve())
