"""Each family's GGUF files, and its GGUF adapters, give what transformers and PEFT give."""

import functools
import logging

import pytest
import torch

from lorakeet.common.errors import StartupError
from lorakeet.kernels.quantized import Quantized
from lorakeet.loading.checkpoint import Checkpoint
from lorakeet.loading.spec import ModelSpec
from tests.support import families, gguf_files, tiny, trainers
from tests.support.families import FULL, LINEAR, SLIDING
from tests.support.local import TOKENS, assert_serves, expected, score

FAMILIES = list(gguf_files.ARCHITECTURES)


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    return functools.cache(lambda family: gguf_files.save(family, tmp_path_factory.mktemp(family)))


def assert_matches(file, oracle, adapter=None, tokens=TOKENS):
    assert (score(file, adapter, tokens) - expected(oracle, tokens)).abs().max() < 2e-3


def described(contents, tmp_path):
    return ModelSpec.from_pretrained(contents.write(tmp_path / "model.gguf")).architecture


@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_alone_and_with_a_gguf_adapter(base_of, tmp_path, family):
    base = base_of(family)
    file = gguf_files.convert(base).write(tmp_path / "model.gguf")
    assert ModelSpec.from_pretrained(file).unread_options == []
    assert_matches(file, tiny.load_model(base))

    peft = tiny.save_adapter(
        base,
        tmp_path / "peft",
        target_modules=[*families.targets(family), "embed_tokens"],
        modules_to_save=["post_attention_layernorm"],
        save_options=trainers.ONLY_UPDATES,
    )
    (tmp_path / "adapter").mkdir()
    gguf_files.convert_adapter(base, peft).write(tmp_path / "adapter/adapter.gguf")
    oracle = tiny.load_peft(base, peft)
    for model in (file, base):
        assert_matches(model, oracle, tmp_path / "adapter")


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("qwen3_5_text", "Q4_0"),
        ("qwen3_5_text", "Q5_1"),
        ("gemma2", "Q8_0"),
        ("gemma3_text", "F16"),
        ("gemma4_text", "Q4_0"),
        ("phi3", "Q8_0"),
        ("granite", "Q4_0"),
    ],
)
def test_a_quantized_file_alone_and_with_a_peft_adapter(base_of, tmp_path, family, kind):
    file = gguf_files.convert(base_of(family)).write(tmp_path / "model.gguf", kind)
    oracle = gguf_files.rounded(base_of(family), tmp_path / "oracle", kind)
    assert_serves(file, oracle, tmp_path, families.targets(family))


def test_reordered_value_heads_stay_quantized_and_in_the_kernels_order(base_of, tmp_path):
    spec = ModelSpec.from_pretrained(gguf_files.convert(base_of("qwen3_5_text")).write(tmp_path / "model.gguf", "Q4_0"))
    checkpoint = Checkpoint(spec)
    for name in families.DELTA_PROJECTIONS:
        matrix = checkpoint.matrix(spec.architecture.modules[f"model.layers.0.linear_attn.{name}"])
        assert isinstance(matrix, Quantized)
        assert matrix.regular().order is None


def test_value_heads_that_share_a_block(tmp_path):
    base = gguf_files.save("qwen3_5_text", tmp_path / "base", linear_value_head_dim=16)
    contents = gguf_files.convert(base)
    quantized = contents.write(tmp_path / "model.gguf", "Q8_0")
    spec = ModelSpec.from_pretrained(quantized)
    module = spec.architecture.modules["model.layers.0.linear_attn.out_proj"]
    error = Checkpoint(spec).weight(module) - tiny.load_model(base).get_submodule(module.name).weight
    assert error.abs().max() < 5e-3


def test_an_older_qwen3_5_file_with_a_block_for_further_tokens(tmp_path):
    base = gguf_files.save("qwen3_5_text", tmp_path / "base", layer_types=[LINEAR, LINEAR, LINEAR, FULL])
    contents = gguf_files.convert(base)
    tensors = contents.tensors
    for block in (f"blk.{index}" for index in range(3)):
        qkv, gate = tensors.pop(f"{block}.attn_qkv_gate.weight").tensor_split([-contents.fields["ssm.inner_size"]])
        beta, alpha = tensors.pop(f"{block}.ssm_beta_alpha.weight").chunk(2)
        parts = {"attn_qkv": qkv, "attn_gate": gate, "ssm_beta": beta, "ssm_alpha": alpha}
        tensors |= {f"{block}.{name}.weight": part for name, part in parts.items()}
    tensors |= {name.replace("blk.3", "blk.4"): tensor for name, tensor in tensors.items() if "blk.3" in name}
    tensors["blk.4.nextn.eh_proj.weight"] = torch.ones(96, 192)
    contents.fields |= {"block_count": 5, "nextn_predict_layers": 1, "attention.recurrent_layers": None}
    assert_matches(contents.write(tmp_path / "model.gguf"), tiny.load_model(base))


@pytest.mark.parametrize("family", ["qwen3_5_text", "granite", "gemma4_text"])
def test_q_k_and_v_as_one_tensor(base_of, tmp_path, family):
    contents = gguf_files.convert(base_of(family))
    if family == "gemma4_text":  # Published files have keys and values for the layers that read another's, too.
        for block in (3, 5):
            for name in ("attn_k.weight", "attn_k.bias", "attn_k_norm.weight", "attn_v.weight", "attn_v.bias"):
                contents.tensors[f"blk.{block}.{name}"] = contents.tensors[f"blk.0.{name}"]
        del contents.tensors["blk.5.attn_v.weight"]
        del contents.tensors["blk.5.attn_v.bias"]
    contents.join("attn_qkv", "attn_q", "attn_k", "attn_v")
    assert_matches(contents.write(tmp_path / "model.gguf"), tiny.load_model(base_of(family)))


def test_longrope_before_its_threshold(base_of, tmp_path):
    file = gguf_files.convert(base_of("phi3")).write(tmp_path / "model.gguf")
    assert_matches(file, tiny.load_model(base_of("phi3")), tokens=TOKENS[:30])


DEFAULT_ROPE = {"rope_type": "default", "rope_theta": 500.0}
PLAIN_GEMMA_4 = {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "use_double_wide_mlp": False}
LOCAL_DEFAULT = {SLIDING: {"rope_type": "default", "rope_theta": 10_000.0}, FULL: DEFAULT_ROPE}


@pytest.mark.parametrize(
    ("family", "changes", "left_out"),
    [
        ("phi3", {"rope_parameters": DEFAULT_ROPE, "sliding_window": None}, []),
        ("ministral3", {}, ["attention.key_length"]),
        ("gemma3_text", {"rope_parameters": LOCAL_DEFAULT, "final_logit_softcapping": None}, ["rope.freq_base_swa"]),
        ("gemma4_text", PLAIN_GEMMA_4, []),
        ("gemma4_text", {"attention_k_eq_v": False}, []),
        ("smollm3", {"num_hidden_layers": 4, "no_rope_layers": None}, ["attention.rope_pattern"]),
        (
            "olmo3",
            {
                "num_hidden_layers": 4,
                "layer_types": None,
                "rope_parameters": {SLIDING: DEFAULT_ROPE, FULL: DEFAULT_ROPE},
            },
            ["rope.freq_base_swa", "attention.sliding_window_pattern"],
        ),
    ],
)
def test_other_options_and_keys_that_older_converters_left_out(tmp_path, family, changes, left_out):
    base = gguf_files.save(family, tmp_path / "base", **changes)
    contents = gguf_files.convert(base)
    contents.fields |= dict.fromkeys(left_out)
    assert_matches(contents.write(tmp_path / "model.gguf"), tiny.load_model(base))


def test_mistral_small_has_the_architecture_of_ministral_3(base_of, tmp_path):
    contents = gguf_files.convert(base_of("ministral3"))
    contents.fields = {key: value for key, value in contents.fields.items() if "scaling" not in key}
    del contents.fields["attention.temperature_scale"]
    as_mistral = {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
    rope = DEFAULT_ROPE | {"rope_theta": contents.fields["rope.freq_base"]}
    oracle = tiny.rewritten(base_of("ministral3"), tmp_path / "oracle", **as_mistral, rope_parameters=rope)
    assert_matches(contents.write(tmp_path / "model.gguf"), tiny.load_model(oracle))


@pytest.mark.parametrize(
    ("architecture", "layers", "hidden_size", "query_scalar"),
    [("gemma2", 46, 4608, 144), ("gemma2", 42, 3584, 128), ("gemma3", 62, 5376, 168), ("gemma3", 48, 3840, 128)],
)
def test_the_query_scalar_of_the_27b_models(tmp_path, architecture, layers, hidden_size, query_scalar):
    fields = {
        "block_count": layers,
        "embedding_length": hidden_size,
        "feed_forward_length": 8,
        "attention.head_count": 32,
        "attention.key_length": 128,
    }
    tensors = {f"blk.{index}.attn_norm.weight": torch.ones(1) for index in range(layers)}
    contents = gguf_files.Contents(architecture, fields, tensors | {"token_embd.weight": torch.ones(8, 1)})
    assert {attention.scale for attention in described(contents, tmp_path).attentions} == {query_scalar**-0.5}


def test_a_peft_adapter_on_a_file_whose_spare_rows_were_cut(base_of, tmp_path):
    """Gemma 3's converter may drop the embedding's rows past the tokenizer's end."""
    base = base_of("gemma3_text")
    contents = gguf_files.convert(base)
    kept = tiny.VOCAB - 8
    contents.tensors["token_embd.weight"] = contents.tensors["token_embd.weight"][:kept]
    peft = tiny.save_adapter(base, tmp_path / "peft")
    tokens = [token for token in TOKENS if token < kept]
    logprobs = tiny.logprobs(tiny.load_peft(base, peft), tokens)[:-1, :kept].log_softmax(-1)
    error = score(contents.write(tmp_path / "model.gguf"), peft, tokens) - logprobs[range(len(logprobs)), tokens[1:]]
    assert error.abs().max() < 2e-3


@pytest.mark.parametrize(
    ("family", "fields", "complaint"),
    [
        ("qwen3", {"attention.scale": 0.5}, "attention.scale.*not supported"),
        ("qwen3", {"rope.scaling.yarn_ext_factor": 0.0}, "rope.scaling.yarn_ext_factor=0"),
        ("qwen3", {"rope.scaling.attn_factor": 2.0}, "attn_factor is supported only with LongRoPE"),
        ("qwen3", {"rope.scaling.type": "longrope"}, "needs both rope_factors_short"),
        ("qwen3", {"nextn_predict_layers": 2}, "no other layers"),
        ("qwen3_5_text", {"ssm.state_size": None}, "lacks ssm.state_size"),
        ("qwen3_5_text", {"attention.recurrent_layers": [True]}, "1 values for 4 blocks"),
        ("qwen3_5_text", {"ssm.group_count": 3}, "attn_qkv_gate.weight has 512 rows, but the config needs 576"),
        ("gemma2", {"rope.freq_base_swa": 5.0}, "one table"),
        ("gemma3_text", {"attention.causal": False}, "is_causal=False"),
        ("gemma3_text", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping.*not supported"),
        ("gemma4_text", {"expert_count": 128}, "expert_count.*not supported"),
        ("gemma4_text", {"feed_forward_length": [1, 2, 3, 4, 5, 6]}, "only by doubling"),
        ("gemma4_text", {"rope.dimension_count_swa": 8}, "dimension_count_swa covers only part"),
        ("gemma4_text", {"attention.sliding_window_pattern": [True] * 6}, "last layer"),
        ("granite", {"rope.scaling.finetuned": False}, "rope.scaling.finetuned=False"),
        ("granite", {"rope.dimension_count": 12}, "rope.dimension_count is 12 for heads of 24"),
    ],
)
def test_a_key_that_cannot_be_served_is_refused_by_name(base_of, tmp_path, family, fields, complaint):
    contents = gguf_files.convert(base_of(family))
    contents.fields |= fields
    with pytest.raises(StartupError, match=complaint):
        Checkpoint(ModelSpec.from_pretrained(contents.write(tmp_path / "model.gguf")))


def test_rotated_weights_a_missing_table_and_a_growing_state_are_refused(base_of, tmp_path):
    contents = gguf_files.convert(base_of("qwen3_5_text"))
    contents.tensors["blk.0.ssm_a"] *= -1
    with pytest.raises(StartupError, match="ssm_a has a value above 0"):
        score(contents.write(tmp_path / "growing.gguf"))
    contents.other_fields["prism.hadamard.version"] = 1
    with pytest.raises(StartupError, match=r"prism\.hadamard\.version"):
        described(contents, tmp_path)

    contents = gguf_files.convert(base_of("gemma4_text"))
    del contents.tensors["per_layer_token_embd.weight"]
    with pytest.raises(StartupError, match="lacks the tensor per_layer_token_embd"):
        described(contents, tmp_path)


def test_only_the_model_counts_among_a_folders_files(base_of, tmp_path):
    model = gguf_files.convert(base_of("qwen3")).write(tmp_path / "model.gguf")
    projector = gguf_files.Contents("clip", {}, {"mm.0.weight": torch.ones(4)}).write(tmp_path / "a-projector.gguf")
    adapter = gguf_files.Contents("qwen3", {}, {}, {"general.type": "adapter"}).write(tmp_path / "adapter.gguf")
    assert ModelSpec.from_pretrained(tmp_path).source.file == model
    with pytest.raises(StartupError, match=r"general\.type is 'adapter'"):
        ModelSpec.from_pretrained(adapter)

    model.unlink()
    adapter.unlink()
    for given in (projector, tmp_path):
        with pytest.raises(StartupError, match="it is an mmproj file"):
            ModelSpec.from_pretrained(given)


def test_sampling_defaults_come_from_the_header_unless_a_file_beside_it_has_them(base_of, tmp_path, caplog):
    contents = gguf_files.convert(base_of("qwen3"))
    contents.other_fields = {
        "general.sampling.temp": 0.5,
        "general.sampling.top_k": 20,
        "general.sampling.mirostat": 2,
        "tokenizer.ggml.suppress_tokens": [7],
    }
    tiny.edit_json(tmp_path / "generation_config.json", top_k=3)
    with caplog.at_level(logging.WARNING):
        spec = ModelSpec.from_pretrained(contents.write(tmp_path / "model.gguf"))
    assert spec.generation_config == {"temperature": 0.5, "top_k": 3}
    assert "mirostat" in caplog.text
    assert "suppress_tokens" in caplog.text
