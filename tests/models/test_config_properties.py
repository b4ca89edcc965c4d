"""Whatever a model's config holds, reading it gives a usable spec, or a refusal of one line."""

import copy
import json
import math

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from lorakeet.common.errors import StartupError
from lorakeet.loading import consolidated
from lorakeet.loading.checkpoint import Checkpoint
from lorakeet.loading.config import UnknownFamilyError
from lorakeet.loading.spec import ModelSpec
from lorakeet.models import rope_types
from lorakeet.models.families import FAMILIES, lfm2_vl
from lorakeet.models.multimodal import WrapperConfig
from lorakeet.models.sharding import plan_shards
from lorakeet.models.tiling import Tiling

DECODER = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 4}
DECODER |= {"num_attention_heads": 8, "num_key_value_heads": 8}
WIDER_HEADS = {"head_dim": 8}  # Qwen3.5 rotates only a quarter of each.
PARAMS = {"vocab_size": 64, "dim": 32, "hidden_dim": 48, "n_layers": 2, "n_heads": 8, "yarn": {"factor": 2}}
ROPES = [
    {"rope_type": "default"},
    {"rope_type": "linear", "factor": 2},
    {"rope_type": "proportional", "partial_rotary_factor": 0.5},
    {"rope_type": "dynamic", "factor": 2},
    {"rope_type": "yarn", "factor": 2},
    {"rope_type": "llama3", "factor": 2, "low_freq_factor": 1, "high_freq_factor": 4},
    {"rope_type": "longrope", "short_factor": [1, 1], "long_factor": [2, 2]},
]
QUANTIZATIONS = [
    {"quant_method": "gptq", "bits": 4, "group_size": 8, "dynamic": {}},
    {"quant_method": "fp8", "weight_block_size": [8, 8]},
    {"quant_method": "compressed-tensors", "config_groups": {}, "sparsity_config": {}},
]
SHARED_FIELDS = ["model_type", "dtype", "eos_token_id", "quantization_config", "compression_config", "text_config"]

INTEGERS = [0, 1, -1, 2, 3, 7, 10**9, 2**31, 2**63, -(2**63), 10**400]
FLOATS = [0.5, -0.5, 1e-320, 1e308, -1e308, math.inf, math.nan]
OTHERS = [None, True, False, "", "7", "two\nlines", "\ud800", "x" * 5000, "yarn", "conv", "sliding_attention"]
SCALARS = st.sampled_from(INTEGERS) | st.sampled_from(FLOATS) | st.sampled_from(OTHERS)
VALUES = st.one_of(
    st.sampled_from(INTEGERS),
    SCALARS,
    st.lists(SCALARS, max_size=3),
    st.dictionaries(st.sampled_from(["type", "factor", "quant_method"]), SCALARS, max_size=2),
)


def names_of(options):
    """With the other spellings of its fields."""
    names = list(options.model_fields)
    for field in options.model_fields.values():
        alias = field.validation_alias
        if alias:
            names += getattr(alias, "choices", [alias])
    return names


def sound_configs():
    """Yields a file's name, contents that are sound, and the paths of fields to change in it."""
    for family in FAMILIES:
        model_type = family.model_types[0]
        paths = [(name,) for name in (*names_of(family.config), *SHARED_FIELDS, "interleaved_sliding_window")]
        if issubclass(family.config, WrapperConfig):
            paths += [("text_config", name) for name in (*DECODER, *SHARED_FIELDS)]
            yield "config.json", {"model_type": model_type, "text_config": DECODER | WIDER_HEADS}, paths
        elif not family.reads_images:
            yield "config.json", DECODER | WIDER_HEADS | {"model_type": model_type}, paths
    by_layer_type = {"sliding_attention": {}, "full_attention": {}}
    for model_type in ("gemma3_text", "gemma4_text", "olmo3"):
        paths = [("rope_parameters", name) for name in (*by_layer_type, "factor")]
        yield "config.json", DECODER | {"model_type": model_type, "rope_parameters": by_layer_type}, paths
    llama = DECODER | {"model_type": "llama"}
    for rope in ROPES:
        paths = [("rope_parameters", name) for name in (*names_of(rope_types.TYPES[rope["rope_type"]]), "rope_type")]
        yield "config.json", llama | {"rope_parameters": rope}, paths
    for scheme in QUANTIZATIONS:
        yield "config.json", llama | {"quantization_config": scheme}, [("quantization_config", name) for name in scheme]

    paths = [(name,) for name in (*names_of(lfm2_vl.Config), *names_of(Tiling), *SHARED_FIELDS)]
    paths += [("vision_config", name) for name in names_of(lfm2_vl.TowerConfig)]
    paths += [("text_config", name) for name in (*DECODER, *SHARED_FIELDS)]
    yield "config.json", {"model_type": "lfm2_vl", "text_config": DECODER, "vision_config": {}}, paths

    names = {*consolidated.RENAMED_FIELDS, *consolidated.SAME_FIELDS, *consolidated.TRANSLATED_FIELDS}
    paths = [(name,) for name in sorted(names)]
    paths += [("yarn", name) for name in ("factor", "alpha", "beta", "apply_scale")]
    yield "params.json", PARAMS, paths


SOUND_CONFIGS = list(sound_configs())


@st.composite
def damaged_configs(draw):
    file, sound, paths = draw(st.sampled_from(SOUND_CONFIGS))
    fields = copy.deepcopy(sound)
    changed = draw(st.lists(st.sampled_from(paths), min_size=1, max_size=3))
    for *parents, name in sorted(changed, key=len, reverse=True):  # A section is changed before it is replaced.
        section = fields[parents[0]] if parents else fields
        section[name] = draw(VALUES)
    return file, json.dumps(fields)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """Reads a model whose config file has the given text, and whose weights fit no config."""
    folders = {}
    for file, weights in (("config.json", "model.safetensors"), ("params.json", "consolidated.safetensors")):
        folders[file] = tmp_path_factory.mktemp("config")
        save_file({"norm.weight": torch.zeros(1, 1)}, folders[file] / weights)

    def read(file, text):
        (folders[file] / file).write_text(text)
        return ModelSpec.from_pretrained(folders[file])

    return read


def assert_is_clear(error):
    assert len(str(error).splitlines()) == 1
    assert len(str(error)) < 600
    # Any other was not raised on purpose, and names no field.
    assert type(error.__cause__) in (ValueError, UnknownFamilyError)


@settings(max_examples=900)
@given(damaged_configs())
@example(("config.json", "[]"))
@example(("config.json", "null"))
@example(("config.json", "[" * 100_000))
@example(("params.json", '{"dim": ' + "9" * 100_000 + "}"))
def test_a_config_gives_a_spec_or_a_refusal(read, config):
    try:
        spec = read(*config)
    except StartupError as error:
        assert_is_clear(error)
        return
    (shard,) = plan_shards(spec.architecture)
    assert all(0 < length < 2**128 for module in shard.modules.values() for length in module.weight_shape)
    assert all(0 < divisor < math.inf for rope in spec.architecture.ropes for divisor in rope.divisors)
    with pytest.raises(StartupError) as refusal:
        Checkpoint(spec)
    assert_is_clear(refusal.value)


def test_the_configs_are_sound_until_they_are_damaged(read):
    for file, fields, _ in SOUND_CONFIGS:
        assert len(read(file, json.dumps(fields)).architecture.layers) == 2


@pytest.mark.parametrize(
    ("change", "limit"),
    [
        ({"num_hidden_layers": 10**9}, "num_hidden_layers=1000000000.* 1024"),
        ({"num_attention_heads": 10**9}, "num_attention_heads=1000000000.* 4096"),
        ({"head_dim": 10**9}, "1 to 2048"),
        ({"head_dim": None, "hidden_size": 10**10}, "1 to 2048"),
    ],
)
def test_a_refusal_names_the_limit(read, change, limit):
    with pytest.raises(StartupError, match=limit):
        read("config.json", json.dumps(DECODER | {"model_type": "llama"} | change))


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"weight_map": []}', '{"weight_map": {"a": 1, "b": []}}'])
def test_a_damaged_shard_index_is_named(tmp_path, text):
    (tmp_path / "config.json").write_text(json.dumps(DECODER | {"model_type": "llama", "tie_word_embeddings": True}))
    (tmp_path / "model.safetensors.index.json").write_text(text)
    with pytest.raises(StartupError, match=r"index\.json is not JSON with a weight_map"):
        Checkpoint(ModelSpec.from_pretrained(tmp_path))
