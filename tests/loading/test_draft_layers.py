"""Which of the target's states an EAGLE-3 draft reads."""

import json
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file

from lorakeet.common.errors import StartupError
from lorakeet.link.chunks import Chunk
from lorakeet.link.plan import Admission, Plan, Sampling
from lorakeet.loading.eagle import read_draft
from lorakeet.loading.spec import ModelSpec
from scripts.bench.steps import LocalExecutor
from tests.support import local, tiny

IDS = "eagle_aux_hidden_state_layer_ids"
LAYERS = 8


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("target"), num_hidden_layers=LAYERS)


def save_draft(target, folder, states, **fields):
    """In the layout of EAGLE's authors, which SpecForge writes too."""
    config = json.loads((target / "config.json").read_text()) | {"num_hidden_layers": 1} | fields
    (folder / "config.json").write_text(json.dumps(config))
    hidden = config["hidden_size"]
    inner = config["intermediate_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    shapes = {
        "fc": (hidden, states * hidden),
        "midlayer.hidden_norm": (hidden,),
        "midlayer.input_layernorm": (hidden,),
        "midlayer.self_attn.q_proj": (queries, 2 * hidden),
        "midlayer.self_attn.k_proj": (keys, 2 * hidden),
        "midlayer.self_attn.v_proj": (keys, 2 * hidden),
        "midlayer.self_attn.o_proj": (hidden, queries),
        "midlayer.post_attention_layernorm": (hidden,),
        "midlayer.mlp.gate_proj": (inner, hidden),
        "midlayer.mlp.up_proj": (inner, hidden),
        "midlayer.mlp.down_proj": (hidden, inner),
        "norm": (hidden,),
        "lm_head": (tiny.VOCAB, hidden),
    }
    save_file({f"{name}.weight": torch.zeros(shape) for name, shape in shapes.items()}, folder / "model.safetensors")
    return str(folder)


@pytest.mark.parametrize(
    ("fields", "inputs"),
    [
        ({}, (2, 4, 5)),
        ({"eagle_config": {IDS: None, "use_aux_hidden_state": True}}, (2, 4, 5)),
        ({"eagle_config": {IDS: [1, 3, 4]}}, (2, 4, 5)),
        ({"eagle_config": {IDS: [0, 3, 7]}}, (1, 4, 8)),
        ({"eagle_config": {IDS: [1, 6]}}, (2, 7)),
        ({"eagle_config": {IDS: [2, 4, 5]}}, (2, 4, 5)),
        ({IDS: [1, 3, 4]}, (1, 3, 4)),
        ({IDS: [0, 8]}, (0, 8)),
    ],
)
def test_each_tools_ids_name_the_same_states(target, tmp_path, fields, inputs):
    draft = save_draft(target, tmp_path, len(inputs), **fields)
    assert read_draft(draft, ModelSpec.from_pretrained(target)).draft.draft_layers == inputs


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({IDS: [2, 4, 9]}, "reads the layers"),
        ({IDS: [-1, 2, 4]}, "reads the layers"),
        ({"eagle_config": {IDS: [1, 3, 8]}}, "reads the layers"),
        ({"eagle_config": {IDS: "all"}}, IDS),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
    ],
)
def test_states_that_the_model_lacks_are_refused(target, tmp_path, fields, cause):
    with pytest.raises(StartupError, match=cause):
        read_draft(save_draft(target, tmp_path, 3, **fields), ModelSpec.from_pretrained(target))


@torch.no_grad()
def test_the_last_state_is_read_before_the_final_norm(target, tmp_path):
    """speculators trains on it so: it applies the target's norm itself to get the target's logits."""
    tokens = tiny.prompt(12)
    oracle = tiny.load_model(target)
    last_states = []
    oracle.model.norm.register_forward_pre_hook(lambda _, inputs: last_states.append(inputs[0]))
    states = oracle(input_ids=torch.tensor([tokens]), output_hidden_states=True).hidden_states
    expected = torch.cat([states[3], last_states[0]], 2)[0]

    options = replace(local.SMALL, draft_model=save_draft(target, tmp_path, 2, **{IDS: [3, LAYERS]}), draft_tokens=2)
    runner = LocalExecutor(ModelSpec.from_pretrained(target), "auto", local.DEVICE, "float32", options).runner
    seen = []
    project = runner.model.eagle.project
    runner.model.eagle.project = lambda states, step: seen.append(states.clone()) or project(states, step)
    admission = Admission(0, tokens, len(tokens), Sampling())
    runner.execute(Plan(0, 0, [], [admission], [(0, 0, 0)], [Chunk(0, 0, 0, len(tokens), 0, 1)]))
    assert (seen[0].cpu() - expected).abs().max() < 2e-3
