"""Adapters that were trained on a multimodal checkpoint, or on its text half alone, and are served on either."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from lorakeet.cli import peft_oracle
from lorakeet.common.errors import AdapterError
from lorakeet.loading.spec import ModelSpec
from lorakeet.lora.files import find_files
from tests.support import families, local, tiny, training
from tests.support.training import CONFIG, WEIGHTS, assert_served, train

TEXT_HALVES = {"qwen3_5": "qwen3_5_text", "gemma3": "gemma3_text", "gemma4": "gemma4_text", "mistral3": "ministral3"}
TODAYS_PATH = "model.language_model"
PATTERNS = {
    "rank_pattern": {"language_model.layers.1.mlp.up_proj": 7},
    "alpha_pattern": {"^model.language_model.layers.0.mlp.down_proj": 30, "^model.layers.1.mlp.down_proj": 50},
}
WHOLE_CHECKPOINT = PATTERNS | {
    "target_modules": "all-linear",
    "bias": "all",
    # The second matches nothing in a wrapper.
    "modules_to_save": ["input_layernorm", "model.norm"],
    "trainable_token_indices": {"language_model.embed_tokens": local.TOKENS[:3]},
}


def text_only(wrapper, family, folder):
    """A checkpoint of the text class, with the wrapper's weights."""
    whole = tiny.load_model(wrapper)
    families.save(TEXT_HALVES[family], folder, tie_word_embeddings=whole.config.tie_word_embeddings)
    text = tiny.load_model(folder)
    text.model.load_state_dict(whole.model.language_model.state_dict())
    text.lm_head.load_state_dict(whole.lm_head.state_dict())
    text.save_pretrained(folder)
    return folder


def load_for_check(base, folder):
    spec = ModelSpec.from_pretrained(base)
    files = find_files(folder)
    model = peft_oracle.load_base(spec, files, tiny.VOCAB)
    return peft_oracle.load_adapter(model, files, spec.architecture)


@pytest.mark.parametrize("family", TEXT_HALVES)
def test_an_adapter_of_the_whole_checkpoint(base_of, summarize, tmp_path, family):
    wrapper = base_of(family)
    folder = tmp_path / "adapter"
    oracle = train(tiny.load_model(wrapper), folder, **WHOLE_CHECKPOINT)
    assert_served(wrapper, folder, oracle)
    summary = summarize(wrapper, folder)
    (warning,) = summary.warnings
    assert "never run" in warning

    text = text_only(wrapper, family, tmp_path / "text")
    assert summarize(text, folder).digest == summary.digest
    torch.testing.assert_close(local.expected(load_for_check(wrapper, folder)), local.expected(oracle))


@pytest.mark.parametrize(
    ("path", "towers"), [("language_model.model", "base_model.model."), ("model", "base_model.model.model.")]
)
def test_the_other_spellings_read_alike(base_of, summarize, tmp_path, path, towers):
    base = base_of("gemma3")
    oracle = train(
        tiny.load_model(base),
        tmp_path,
        target_modules="all-linear",
        modules_to_save=[f"{TODAYS_PATH}.norm", "multi_modal_projector"],
        alpha_pattern={f"^{TODAYS_PATH}.layers.0.mlp.down_proj": 30},
        trainable_token_indices={f"{TODAYS_PATH}.embed_tokens": local.TOKENS[:3]},
    )
    expected = summarize(base, tmp_path).digest
    training.rename(tmp_path, f"model.{TODAYS_PATH}.", f"model.{path}.")
    training.rename(tmp_path, "base_model.model.model.vision_tower.", f"{towers}vision_tower.vision_model.")
    (tmp_path / CONFIG).write_text((tmp_path / CONFIG).read_text().replace(TODAYS_PATH, path))
    assert summarize(base, tmp_path).digest == expected
    torch.testing.assert_close(local.expected(load_for_check(base, tmp_path)), local.expected(oracle))

    training.edit_tensors(tmp_path, lambda saved: {key: saved[key] for key in saved if ".model.norm." not in key})
    with pytest.raises(AdapterError, match=r"modules_to_save names model.norm,"):
        summarize(base, tmp_path)


def test_an_adapter_of_the_text_class_is_served_on_the_wrapper(base_of, tmp_path):
    wrapper = base_of("qwen3_5")
    model = tiny.load_model(text_only(wrapper, "qwen3_5", tmp_path / "text"))
    folder = tmp_path / "adapter"
    oracle = train(model, folder, target_modules="all-linear", modules_to_save=["norm", "lm_head"], **PATTERNS)
    assert_served(wrapper, folder, oracle)
    torch.testing.assert_close(local.expected(load_for_check(wrapper, folder)), local.expected(oracle))


def test_a_regex_of_targets_as_unsloth_writes_it(base_of, tmp_path):
    base = base_of("gemma4")
    targets = r"(?:.*?(?:vision|language).*?(?:self_attn|mlp).*?(?:linear|q_proj|up_proj))"
    options = {"target_modules": targets, "exclude_modules": r".*tower.*_proj", "task_type": "CAUSAL_LM"}
    assert_served(base, tmp_path, train(tiny.load_model(base), tmp_path, **options))


def test_mlx_names_read_alike(base_of, summarize, tmp_path):
    base = base_of("qwen3_5")
    train(tiny.load_model(base), tmp_path, target_modules=families.targets("qwen3_5"))
    expected = summarize(base, tmp_path).digest
    tensors = {}
    for key, tensor in load_file(tmp_path / WEIGHTS).items():
        name = key.replace(f"base_model.model.{TODAYS_PATH}", "language_model.model").removesuffix(".weight")
        tensors[name.lower()] = tensor.T.contiguous()
    save_file(tensors, tmp_path / "adapters.safetensors")
    (tmp_path / WEIGHTS).unlink()
    (tmp_path / CONFIG).write_text(json.dumps({"fine_tune_type": "lora", "lora_parameters": {"rank": 4, "scale": 2}}))
    assert summarize(base, tmp_path).digest == expected


@pytest.mark.parametrize(
    ("family", "module"),
    [
        ("gemma4_text", "model.layers.5.self_attn.k_proj"),  # It reads another layer's keys.
        ("qwen3_5_text", "mtp.layers.0.mlp.up_proj"),
        ("qwen3_5_text", "model.visual.blocks.0.attn.qkv"),
    ],
)
def test_tensors_that_never_run(base_of, summarize, tmp_path, family, module):
    base = base_of(family)
    train(tiny.load_model(base), tmp_path)
    expected = summarize(base, tmp_path).digest
    idle = {f"base_model.model.{module}.lora_{half}.weight": torch.ones(4, 4) for half in "AB"}
    training.edit_tensors(tmp_path, lambda tensors: tensors | idle)
    summary = summarize(base, tmp_path)
    assert summary.digest == expected
    (warning,) = summary.warnings
    assert "never run" in warning
    assert module in warning

    training.edit_tensors(tmp_path, lambda _: idle)
    with pytest.raises(AdapterError, match=f"all of its tensors belong to modules that never run.*{module}"):
        summarize(base, tmp_path)


def test_added_tokens_whose_rows_peft_did_not_save(base_of, summarize, tmp_path):
    base = base_of("gemma3")
    train(tiny.load_model(base, added_tokens=1), tmp_path, target_modules=families.targets("gemma3"))
    tiny.edit_json(tmp_path / "added_tokens.json", **{"<new>": tiny.VOCAB})
    (warning,) = summarize(base, tmp_path).warnings
    assert "[300], which have no embedding" in warning


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
def test_the_check_runs_an_early_adapter_as_it_is_served(base_of, tmp_path):
    base = base_of("gemma3")
    train(tiny.load_model(base), tmp_path, target_modules=["embed_tokens"])
    training.without_peft_version(tmp_path)
    assert_served(base, tmp_path, load_for_check(base, tmp_path))


@pytest.mark.filterwarnings("ignore:Found .* adapter keys")
def test_the_check_does_not_compare_what_peft_would_leave_out(base_of, tmp_path):
    base = base_of("qwen3_5_text")
    train(training.qwen3_5_as_tinker_has_it(base), tmp_path, target_modules=["in_proj_k", "o_proj"])
    with pytest.raises(ValueError, match=r"leave out the update of .*in_proj_k"):
        load_for_check(base, tmp_path)
