"""Whatever an adapter's keys, shapes and config hold, it is either packed or refused with an AdapterError."""

import json
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lorakeet.common.errors import AdapterError
from lorakeet.loading.checkpoint import Checkpoint
from lorakeet.loading.pooling import parse_pooling
from lorakeet.loading.spec import ModelSpec
from lorakeet.lora import LoRAModel
from lorakeet.lora.config import parse_config
from lorakeet.lora.config.mlx import MlxConfig
from lorakeet.lora.config.peft import UNSUPPORTED_FIELDS, PeftConfig
from lorakeet.lora.digest import content_digest
from lorakeet.lora.keys import MARKERS, parse_key
from lorakeet.lora.packing import pack
from lorakeet.models.sharding import plan_shards

examples = settings(max_examples=int(os.environ.get("LORAKEET_TEST_EXAMPLES", 150)))

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["lora", "LORA", "q_proj", 10**400])
words = st.sampled_from(["scale", "alpha", "embed_tokens", "lm_head", "type", "pooling_mode", "q_proj"])
json_values = st.recursive(
    scalars | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner),
    max_leaves=5,
)
field_names = [*PeftConfig.model_fields, *MlxConfig.model_fields, *UNSUPPORTED_FIELDS, "peft_type", "task_type"]
configs = st.dictionaries(st.sampled_from(field_names), json_values, max_size=4)

MODULES = [
    "embed_tokens",
    "lm_head",
    "norm",
    "layers.0.self_attn.q_proj",
    "layers.1.self_attn.qkv_proj",
    "layers.9.mlp",
]
ENDINGS = ["lora_A.weight", "lora_B.weight", "lora_B.bias", "lora_a", "lora_b", "m", "weight", "bias"]
ENDINGS += ["base_layer.weight", "modules_to_save.weight", "trainable_tokens_delta"]
keys = st.builds("{}.{}".format, st.sampled_from(MODULES), st.sampled_from(ENDINGS))
shapes = st.lists(st.sampled_from([0, 1, 2, 96, 104, 192, 290, 300, 303]), max_size=2)
# Whole updates and tables, so that many examples get past the first check.
WHOLE = [
    {"embed_tokens.lora_embedding_A": (2, size), "embed_tokens.lora_embedding_B": (104, 2)} for size in (290, 300, 303)
]
WHOLE += [{"lm_head.lora_A.weight": (2, 104), "lm_head.lora_B.weight": (size, 2)} for size in (290, 300, 303)]
WHOLE += [{f"{table}.weight": (size, 104)} for table in MODULES[:2] for size in (290, 300, 303)]
WHOLE += [{f"{MODULES[4]}.lora_A.weight": (2, 104), f"{MODULES[4]}.lora_B.weight": (192, 2)}]
options = st.fixed_dictionaries(
    {},
    optional={
        "use_dora": st.booleans(),
        "lora_bias": st.booleans(),
        "ensure_weight_tying": st.booleans(),
        "modules_to_save": st.lists(st.sampled_from(MODULES[:3]), max_size=1),
        "trainable_token_indices": st.lists(st.sampled_from([0, 295, 301]), max_size=2),
        "alora_invocation_tokens": st.lists(st.sampled_from([0, 295, 301]), max_size=1),
    },
)


@pytest.fixture(scope="module")
def serve(tied):
    spec = ModelSpec.from_pretrained(tied)
    base = Checkpoint(spec)
    shards = plan_shards(spec.architecture, tensor=2)

    def packed_size(tensors, config):
        model = LoRAModel.from_lora_tensors(tensors, config, spec)
        content_digest(model, {})
        return pack(model, shards, base, torch.float16).size

    return packed_size


def outcome(function, *arguments):
    """The result, or the refusal's message, which is one line of a length that a gRPC status can carry."""
    try:
        return function(*arguments)
    except AdapterError as error:
        message = str(error)
    assert 10 < len(message) < 1000
    assert "\n" not in message
    return message


@examples
@given(st.lists(st.sampled_from([*MARKERS, "module", "default", "base_model", "model", ""]) | st.text(), max_size=6))
def test_keys(segments):
    assert outcome(parse_key, ".".join(segments))


@examples
@given(configs)
def test_configs(fields):
    assert outcome(lambda: parse_config(fields).scales({"model.layers.0.self_attn.q_proj": 4}))


@examples
@given(st.lists(st.sampled_from(WHOLE), max_size=3), st.dictionaries(keys, shapes, max_size=1), options)
def test_tensors(serve, whole, stray, config):
    tensors = {key: torch.full(shape, 0.5) for group in (*whole, stray) for key, shape in group.items()}
    assert outcome(serve, tensors, config)


@examples
@given(json_values, json_values)
def test_pooling_files(modules, config):
    pooling = parse_pooling(json.dumps(modules), json.dumps(config))
    assert pooling.mode in ("mean", "lasttoken") or pooling.refusal(request_has_pooling=False)
