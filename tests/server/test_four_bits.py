"""Four-bit bases under their adapters, through a real server."""

from lorakeet.clients import Client
from scripts.server import Server
from tests.support import qlora, quantize, tiny
from tests.support.calls import SCORED, ask_together, assert_matches

PROMPT = tiny.prompt(21)
FORMS = {
    "plain": {"target_modules": "all-linear"},
    "dora": {"use_dora": True, "bias": "all"},
    "tables": {"target_modules": ["q_proj", "lm_head"], "modules_to_save": ["embed_tokens", "norm"]},
}


def assert_serves_together(server, oracles):
    """The adapters share batches. The name "" is the base model's."""
    answers = ask_together(server, [(PROMPT, SCORED | {"adapter": name, "max_tokens": 4}) for name in oracles])
    for answer, oracle in zip(answers, oracles.values(), strict=True):
        assert_matches(answer, PROMPT, oracle)
    assert "Traceback" not in server.log


def save_forms(load_base, root):
    oracles = {name: qlora.save_adapter(load_base(), root / name, **options) for name, options in FORMS.items()}
    return oracles | {"": load_base()}


def test_a_bitsandbytes_checkpoint_on_two_stages(untied, tmp_path):
    model = qlora.load(untied, qlora.NF4_DOUBLE | {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp.up_proj"]})
    folder = qlora.save(model, untied, tmp_path / "model")
    oracles = save_forms(lambda: qlora.load(folder), tmp_path / "adapters")
    with Server(folder, "--adapter-dir", tmp_path / "adapters", "--pipeline-parallel", 2) as server:
        assert_serves_together(server, oracles)


def test_rounding_at_load_on_two_ranks(untied, tmp_path):
    """The ranks' shares end inside blocks, so each must be cut from the whole rounded matrix."""
    adapters = tmp_path / "adapters"
    oracles = save_forms(lambda: qlora.load(untied, qlora.NF4), adapters)
    # A linear layer can be trained whole only if it was left unrounded. Its saved copy replaces the rounded one.
    model = qlora.load(untied, qlora.NF4 | {"llm_int8_skip_modules": ["lm_head", "down_proj"]})
    oracles["saved"] = qlora.save_adapter(
        model, adapters / "saved", target_modules=["v_proj"], modules_to_save=["down_proj"]
    )
    tiny.edit_json(adapters / "plain" / "adapter_config.json", base_model_name_or_path=f"a/{untied.name}-bnb-4bit")
    with Server(untied, "--quantize", "nf4", "--adapter-dir", adapters, "--tensor-parallel", 2) as server:
        assert_serves_together(server, oracles)
        with Client(server.address) as client:
            assert [list(adapter.warnings) for adapter in client.list_adapters()] == [[]] * 4


def test_awq_on_two_ranks(tied, tmp_path):
    folder, widened = quantize.awq(tied, tmp_path, skip=["k_proj"])
    adapter = tiny.save_adapter(widened, tmp_path / "adapter", use_dora=True)
    with Server(folder, "--adapter", f"a={adapter}", "--tensor-parallel", 2) as server:
        assert_serves_together(server, {"": tiny.load_model(widened), "a": tiny.load_peft(widened, adapter)})
