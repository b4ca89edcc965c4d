"""LoRA on experts: every layout reads alike, a shared factor is stored once, and what is ambiguous is refused."""

import functools
from functools import partial

import pytest
import torch
from torch.nn import functional

from lorakeet.common.errors import AdapterError
from lorakeet.loading.checkpoint import Checkpoint
from lorakeet.loading.spec import ModelSpec
from lorakeet.lora import LoRAModel
from lorakeet.lora.blend import blend
from lorakeet.lora.digest import content_digest
from lorakeet.lora.packing import pack
from lorakeet.models.sharding import plan_shards
from tests.support import local, mixtures, tiny
from tests.support.mixtures import APART, EXPERTS, RANK, TARGETS, Updates, flat, flat_grouped, flat_transposed, stacked

EXPERTS_0 = "base_model.model.model.layers.0.mlp.experts"


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    return functools.cache(lambda family: mixtures.save(family, tmp_path_factory.mktemp(family)))


def read(base, tensors, **config):
    return LoRAModel.from_lora_tensors(tensors, mixtures.config_of(**config), ModelSpec.from_pretrained(base))


def packed_bytes(base, model, **parallel):
    spec = ModelSpec.from_pretrained(base)
    packed = pack(model, plan_shards(spec.architecture, **parallel), Checkpoint(spec), torch.float32)
    return [shard.weights.nbytes for shard in packed.shards]


def assert_serves(base, adapter, oracle):
    assert (local.score(base, adapter) - local.expected(oracle)).abs().max() < 2e-3


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("layouts", [mixtures.FUSED_LAYOUTS, mixtures.SHARED_LAYOUTS], ids=["fused", "shared"])
def test_every_layout_has_the_same_digest_and_size(base_of, family, layouts):
    base = base_of(family)
    updates = Updates(base) if layouts is mixtures.FUSED_LAYOUTS else Updates(base, APART, shared=True)
    models = [read(base, updates.tensors(layout), **config) for layout, config in layouts.values()]
    assert len({content_digest(model, {}) for model in models}) == 1
    assert len({packed_bytes(base, model)[0] for model in models}) == 1
    warned = [name for name, model in zip(layouts, models, strict=True) if model.warnings]
    assert warned == [name for name in layouts if "early Unsloth" in name]


def test_a_shared_factor_is_stored_once(base_of):
    base = base_of("mixtral")
    tensors = Updates(base, APART, shared=True).tensors(stacked)
    model = LoRAModel.from_lora_tensors(
        tensors, mixtures.config_of(), ModelSpec.from_pretrained(base), dtype=torch.float16
    )
    first, last = (model.get_lora(f"layers.0.block_sparse_moe.experts.{index}.w1") for index in (0, EXPERTS - 1))
    assert first.lora_a is last.lora_a
    assert (model.rank, first.lora_b.shape) == (RANK, (mixtures.INNER, RANK))

    # The hidden size takes two lines, an expert's width one, and so does each of the six tables.
    lines = 2 * 3 * (RANK * (2 + EXPERTS) + 1) + 1
    assert packed_bytes(base, model) == [lines * 256]
    assert packed_bytes(base, blend([model, model], [1, 0.5]))[0] < 2 * lines * 256


def test_each_rank_gets_only_its_own_experts(base_of):
    base = base_of("mixtral")
    model = read(base, Updates(base, APART).tensors(stacked))
    (whole,) = packed_bytes(base, model)
    assert max(packed_bytes(base, model, tensor=2, expert_groups=2)) < 0.52 * whole


@pytest.mark.parametrize("projection", ["gate_up_proj", "down_proj"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("named", [False, True])
def test_a_lone_flat_pair_goes_by_its_name_or_its_shape(base_of, projection, transposed, named):
    base = base_of("mixtral")
    updates = Updates(base, [projection])
    config = {"target_parameters": [projection] if named else None, "peft_version": "0.18.1"}
    model = read(base, updates.tensors(partial(flat, transposed=transposed)), **config)
    assert content_digest(model, {}) == content_digest(read(base, updates.tensors(stacked)), {})


def test_a_square_matrix_alone_needs_a_late_peft(base_of):
    base = base_of("gpt_oss")
    updates = Updates(base, ["down_proj"])
    for version in (None, "0.19.0", "0.9.30", "unknown"):
        with pytest.raises(AdapterError, match=r"is square.*0\.19\.1 or later"):
            read(base, updates.tensors(flat), peft_version=version)
    model = read(base, updates.tensors(flat), peft_version="0.19.1.dev0")
    assert content_digest(model, {}) == content_digest(read(base, updates.tensors(stacked)), {})


def without(ending):
    return lambda tensors: {key: tensor for key, tensor in tensors.items() if ending not in key}


def changed(change):
    return lambda tensors: {key: change(tensor) if "lora_A" in key else tensor for key, tensor in tensors.items()}


def with_more(key, *shape):
    return lambda tensors: tensors | {f"{EXPERTS_0}.{key}": torch.ones(shape)}


REFUSED = {
    "mixed": (flat_grouped, dict, {"lora_B_layout": "mixed"}, "order of the experts in B is unknown"),
    "unknown order": (flat, dict, {"auto_mapping": {"lora_B_layout": ["?"]}}, "must be rank_major or grouped"),
    "bad record": (flat, dict, {"unsloth_fused_expert_lora": {"parameters": 3}}, "must be an object"),
    "bad targets": (flat, dict, {"target_parameters": "down_proj"}, "must be a list of names"),
    "nameless writer": (flat_transposed, dict, TARGETS, "set lora_B_layout to rank_major"),
    "only the inner": (flat, without("experts.lora_"), {}, "the outer one is missing"),
    "one of two": (flat, without("base_layer"), TARGETS, "has only one update"),
    "misnamed": (flat, without("base_layer"), {"target_parameters": ["gate_up_proj"]}, "has 104 inputs and 80"),
    "no B": (flat, without("lora_B"), {}, "lacks its other factor"),
    "other experts": (flat, changed(lambda a: a[:-1]), {}, "fit no rank for the model's 6 experts"),
    "other width": (flat, changed(lambda a: a[:, :-1]), {}, "another base model"),
    "other rank": (flat, dict, {"r": 4}, "have rank 3"),
    "third wrapper": (flat, with_more("base_layer.base_layer.lora_A.weight", 6, 6), {}, "adapts more of the experts"),
    "twice": (flat, with_more("2.w2.lora_A.weight", 3, 40), {}, "both stand for"),
    "too few stacked": (stacked, changed(lambda a: a[:2]), {}, "first is 6, or 1"),
    "a seventh": (stacked, with_more("6.w2.lora_A.weight", 3, 40), {}, "only 6 experts"),
    "no projection": (stacked, with_more("0.act_fn.lora_A.weight", 3, 40), {}, "no expert's gate, up or down"),
    "saved stack": (stacked, with_more("down_proj", 6, 104, 40), {}, "take only LoRA"),
    "saved expert": (stacked, with_more("0.w2.weight", 104, 40), {}, "take only LoRA"),
    "no such bias": (stacked, with_more("down_proj_bias", 6, 104), {}, "has no bias in the base model"),
}


@pytest.mark.parametrize(("layout", "change", "config", "cause"), REFUSED.values(), ids=REFUSED)
def test_refusals(base_of, layout, change, config, cause):
    base = base_of("mixtral")
    with pytest.raises(AdapterError, match=cause):
        read(base, change(Updates(base).tensors(layout)), **config)


def test_some_experts_alone_at_their_own_ranks_with_dora(base_of, tmp_path):
    base = base_of("mixtral")
    oracle = tiny.load_model(base)
    down = oracle.model.layers[0].mlp.experts.down_proj.detach()
    tensors = {}
    for expert, rank, alpha in ((1, 3, 6), (4, 20, 10)):
        a, b, magnitude = 0.2 * torch.randn(rank, 40), 0.2 * torch.randn(104, rank), 0.5 + torch.rand(104)
        down[expert] = magnitude[:, None] * functional.normalize(down[expert] + alpha / rank * b @ a)
        module = f"base_model.model.model.layers.0.block_sparse_moe.experts.{expert}.w2"
        tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
        tensors[f"{module}.lora_magnitude_vector"] = magnitude
    patterns = {"rank_pattern": {"experts.4.w2": 20}, "alpha_pattern": {"experts.4.w2": 10}}
    assert_serves(base, mixtures.save_tensors(tmp_path / "adapter", tensors, use_dora=True, **patterns), oracle)


def test_patterns_see_the_names_of_parameters(base_of, tmp_path):
    base = base_of("qwen3_moe")
    patterns = {"rank_pattern": {"down_proj": 2, "gate.weight": 1}, "alpha_pattern": {"gate_up_proj": 3, "weight": 5}}
    adapter = mixtures.save_with_peft(base, tmp_path, use_rslora=True, **patterns)
    assert_serves(base, adapter, tiny.load_peft(base, adapter))


def test_tinkers_names_and_trained_biases_on_gpt_oss(base_of, tmp_path):
    base = base_of("gpt_oss")
    updates = Updates(base, APART, shared=True)
    tensors = updates.tensors(partial(stacked, names=mixtures.NUMBERED))
    layer = updates.oracle.model.layers[0]
    a, b = 0.2 * torch.randn(RANK, 104), 0.2 * torch.randn(96, RANK)
    layer.self_attn.q_proj.weight.detach().add_(mixtures.ALPHA / RANK * b @ a)
    attention = "base_model.model.model.layers.0.attn.q_proj"
    tensors |= {f"{attention}.lora_A.weight": a, f"{attention}.lora_B.weight": b}
    for name in ("gate_up_proj_bias", "down_proj_bias"):
        tensors[f"{EXPERTS_0}.base_layer.{name}"] = getattr(layer.mlp.experts, name).detach().normal_(0, 0.5)
    assert_serves(base, mixtures.save_tensors(tmp_path / "adapter", tensors), updates.oracle)
