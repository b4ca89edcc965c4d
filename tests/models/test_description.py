"""A description alone decides what runs: these families exist only here, and no source file knows them."""

import re
from functools import partial
from pathlib import Path

import pytest
import torch

import lorakeet
from lorakeet.loading import config as loading_config
from lorakeet.loading.identity import differences, identify
from lorakeet.loading.spec import ModelSpec
from lorakeet.models.architecture import Architecture
from lorakeet.models.config import ACTIVATIONS, DecoderConfig
from lorakeet.models.families import FAMILIES
from lorakeet.models.family import Family
from lorakeet.models.modules import Kind, Module, Scope, Section, Split
from lorakeet.models.parts import Attention, GatedMLP, Residual, RMSNorm
from lorakeet.models.sharding import plan_shards
from tests.support import tiny
from tests.support.local import assert_serves

LAYER_TYPES = ["sliding_attention", "full_attention"]
SHARED_OPTIONS = {"query_pre_attn_scalar": 7, "sliding_window": 9, "layer_types": LAYER_TYPES, "pad_token_id": 0}
TWO_TABLES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "factor": 3.0, "rope_theta": 5000.0},
}


class Config(DecoderConfig):
    model_type: str
    hidden_activation: str
    query_pre_attn_scalar: int
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None


def describe(config):
    norm = partial(RMSNorm, eps=config.rms_norm_eps, offset=1)
    layers = []
    for index, layer_type in enumerate(config.layer_types):
        if config.model_type == "gemma2":
            options = {"rope": config.rope(), "softcap": config.attn_logit_softcapping}
        else:
            rope = config.rope(config.rope_parameters[layer_type])
            options = {"rope": rope, "q_norm": norm("q_norm"), "k_norm": norm("k_norm")}
        scale = config.query_pre_attn_scalar**-0.5
        attention = Attention("self_attn", config.heads, window=config.window(index), scale=scale, **options)
        mlp = GatedMLP("mlp", config.intermediate_size, ACTIVATIONS[config.hidden_activation])
        layers.append(
            [
                Residual(norm("input_layernorm"), attention, norm("post_attention_layernorm")),
                Residual(norm("pre_feedforward_layernorm"), mlp, norm("post_feedforward_layernorm")),
            ]
        )
    return Architecture(
        config,
        layers,
        final_norm=norm("norm"),
        embedding_scale=config.hidden_size**0.5,
        logit_softcap=config.final_logit_softcapping,
    )


@pytest.mark.parametrize("kernels", ["native", "reference", "triton"])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Gemma2", {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
        ("Gemma3Text", {"rope_parameters": TWO_TABLES}),
    ],
    ids=["softcaps", "two RoPE tables"],
)
def test_every_option_of_the_parts_reaches_the_kernels(tmp_path, monkeypatch, family, options, kernels):
    added = Family(model_types=("gemma2", "gemma3_text"), class_prefixes=("Gemma",), config=Config, describe=describe)
    monkeypatch.setattr(loading_config, "FAMILIES", [*FAMILIES, added])
    base = tiny.save_model(tmp_path / "base", family, **SHARED_OPTIONS, **options)
    assert_serves(base, base, tmp_path, kernels=kernels)


def own_outputs(shards, module):
    return [torch.arange(module.outputs)[shard.cut(module).outputs].tolist() for shard in shards]


def test_a_module_is_cut_by_its_split_and_not_by_its_name(tied):
    shards = plan_shards(ModelSpec.from_pretrained(tied).architecture, tensor=2)
    scope = Scope("model.layers.0.self_attn", width=8)

    whole = scope.module("k_proj", Kind.LINEAR, outputs=4)
    assert own_outputs(shards, whole) == [[0, 1, 2, 3]] * 2

    unequal = scope.column_parallel("anything", Section(2, width=3), Section(1, width=2), Section(4), bias=False)
    assert own_outputs(shards, unequal) == [[0, 1, 2, 6, 7, 8, 9], [3, 4, 5, 6, 7, 10, 11]]

    vector = Module("model.layers.0.decay", Kind.NORM, 4, 4, split=Split.outputs(Section(4)))
    assert own_outputs(shards, vector) == [[0, 1], [2, 3]]


def test_an_executor_with_other_options_is_told_which(tied, tmp_path):
    facts = identify(ModelSpec.from_pretrained(tied), "float32")
    same = tiny.rewritten(tied, tmp_path / "same", model_type="mistral", sliding_window=None)
    assert differences(identify(ModelSpec.from_pretrained(same), "float32"), facts) == []
    other = tiny.rewritten(tied, tmp_path / "other", sliding_window=7)
    found = differences(identify(ModelSpec.from_pretrained(other), "float32"), facts)
    assert found == ["self_attn.window is 7, and the scheduler's is None"]


def test_only_the_descriptions_name_a_family_or_a_module_of_a_layer():
    names = re.compile(r"qwen|lfm2|siglip|ministral|\b(q|k|v|o|gate|up|down|in|out)_proj\b|self_attn|layernorm")
    package = Path(lorakeet.__file__).parent
    folders = [package / name for name in ("cli", "executor", "kernels", "loading", "lora", "scheduler")]
    # Comments may give examples, so only code is searched.
    found = [
        f"{path.name}: {line.strip()}"
        for folder in folders
        for path in folder.rglob("*.py")
        if path.name != "gguf_splitting.py"  # GGUF names a tokenizer's splitting rules after their first model.
        for line in re.sub(r'""".*?"""|#[^\n]*', "", path.read_text(), flags=re.DOTALL).splitlines()
        if names.search(line.lower())
    ]
    assert found == []
