"""Configs of real sizes, and configs that omit every field, describe the models that transformers builds from them."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from lorakeet.executor.model.rotary import RopeTable
from lorakeet.loading.checkpoint import tensor_shapes
from lorakeet.loading.spec import ModelSpec
from lorakeet.models.names import module_name
from tests.models.published import PUBLISHED
from tests.support import families

DEFAULTS = {name: {"model_type": name} for name in [*families.TEXT_FAMILIES, "gemma4_unified_text"]}
CONFIGS = DEFAULTS | PUBLISHED
POSITION = 3


def skeleton(folder):
    config = AutoConfig.from_pretrained(folder)
    kind = AutoModelForImageTextToText if hasattr(config, "text_config") else AutoModelForCausalLM
    with torch.device("meta"):
        return kind.from_config(config)


def our_table(rope):
    table = torch.empty(1, rope.dim)
    RopeTable(rope, torch.device("cpu")).write(table, torch.tensor([POSITION]), torch.tensor([0]), torch.tensor([1]))
    return table[0]


def their_table(decoder, index):
    rotary = type(decoder.rotary_emb)(decoder.config)  # The skeleton's has no values.
    positions = torch.tensor([[POSITION]])
    if hasattr(rotary, "mrope_section"):
        positions = positions.expand(3, 1, 1)
    by_type = [decoder.config.layer_types[index]] if isinstance(rotary.rope_type, dict) else []
    cosines, sines = rotary(torch.zeros(1), positions, *by_type)
    return torch.cat([cosines.flatten().chunk(2)[0], sines.flatten().chunk(2)[0]])


@pytest.mark.parametrize("name", CONFIGS)
def test_shapes_windows_scales_and_rope(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name]))
    architecture = ModelSpec.from_pretrained(tmp_path).architecture
    model = skeleton(tmp_path)
    decoder = model.get_decoder()

    theirs = {module_name(key): tensor.shape for key, tensor in model.state_dict().items()}
    theirs = {key: shape for key, shape in theirs.items() if not architecture.never_runs(key)}
    assert tensor_shapes(architecture.modules.values()) == theirs
    assert architecture.tied == model.config.tie_word_embeddings
    assert architecture.final_norm.eps == decoder.config.rms_norm_eps
    assert architecture.max_positions == decoder.config.max_position_embeddings
    assert architecture.logit_softcap == getattr(decoder.config, "final_logit_softcapping", None)

    for attention, scope in architecture.stack.attentions():
        index = int(scope.path.rpartition(".")[2])
        module = decoder.layers[index].self_attn
        assert attention.window == getattr(module, "sliding_window", getattr(decoder.config, "sliding_window", None))
        assert attention.softmax_scale == pytest.approx(module.scaling)
        assert bool(attention.rope) == bool(getattr(module, "use_rope", True))
        if attention.rope:
            torch.testing.assert_close(our_table(attention.rope), their_table(decoder, index))
