"""Once it is warm, an executor compiles nothing, captures nothing, and waits for the device once in a step."""

import json
import math
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file

from lorakeet.executor.process.options import RunnerOptions
from lorakeet.loading.spec import ModelSpec
from scripts.bench.steps import LocalExecutor
from tests.gpu.workload import MOST_GUESSES, Workload
from tests.support import families, forms, mixtures, quantize, tiny, vision
from tests.support.eagle import save_eagle
from tests.support.pretend_gpu.install import pretend_gpu

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
# Wide enough that a quantized product's sum is split.
WIDE = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 64, "num_hidden_layers": 1}
FP8 = {"type": "float", "strategy": "channel"}
QUANTIZED = {
    "fp8": (lambda base, root: quantize.compressed(base, root, FP8, ignore=[])[0], {"fp8_cache": True}),
    "gptq": (lambda base, root: quantize.gptq(base, root, shuffled=True)[0], {}),
    "nf4": (lambda base, root: base, {"quantize": "nf4"}),
}
RANKS = [1, 8, 16, 24, 64, 128, 256]
DEFAULT_STEPS = RunnerOptions(max_context=8192, kv_memory=64 << 20, adapter_memory=256 << 20)
SMALL_STEPS = RunnerOptions(max_context=1024, max_batch_tokens=80, kv_memory=64 << 20, adapter_memory=64 << 20)


def save_blank_layer(folder):
    """One layer of Llama 3.1 8B, with a small vocabulary. Its weights are a hole in their file."""
    config = transformers.LlamaConfig(**LLAMA_8B, num_hidden_layers=1, vocab_size=1024, max_position_embeddings=8192)
    with torch.device("meta"):
        weights = transformers.LlamaForCausalLM(config).state_dict()
    entries = {}
    end = 0
    for name, weight in weights.items():
        start = end
        end += weight.numel() * torch.bfloat16.itemsize
        entries[name] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header = header.ljust(8 * math.ceil(len(header) / 8))
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + end)
    return folder


def save_adapters(base, root, projections=tiny.PROJECTIONS):
    """Returns an adapter of each rank, and some with a dense difference or a head. PEFT would load the model."""
    with safe_open(base / "model.safetensors", "pt") as file:
        shapes = {name.removesuffix(".weight"): file.get_slice(name).get_shape() for name in file.offset_keys()}
    linear = [name for name in shapes if name.rpartition(".")[2] in projections and len(shapes[name]) == 2]
    smallest = min(linear, key=lambda name: math.prod(shapes[name]))
    others = [name for name in linear if name != smallest]

    def save(name, rank, targets, saved=()):
        tensors = {f"{module}.weight": torch.ones(shapes[module]) for module in saved}
        for module in targets:
            outputs, inputs = shapes[module]
            tensors[f"{module}.lora_A.weight"] = torch.ones(rank, inputs)
            tensors[f"{module}.lora_B.weight"] = torch.ones(outputs, rank)
        folder = root / name
        folder.mkdir(parents=True)
        prefixed = {f"base_model.model.{key}": tensor for key, tensor in tensors.items()}
        save_file(prefixed, folder / "adapter_model.safetensors")
        config = {"r": rank, "lora_alpha": rank, "target_modules": targets, "modules_to_save": list(saved)}
        tiny.edit_json(folder / "adapter_config.json", peft_type="LORA", **config)
        return folder

    adapters = [save(f"rank {rank}", rank, linear if rank <= 16 else [smallest]) for rank in RANKS]
    adapters.append(save("dense", 4, others, saved=[smallest]))
    if "lm_head" in shapes:
        adapters += [save(f"head {rank}", rank, ["lm_head"]) for rank in (8, 128)]
        adapters.append(save("dense head", 4, [smallest], saved=["lm_head"]))
    return adapters


def assert_steady(base, adapters, options, rounds=60):
    spec = ModelSpec.from_pretrained(base)
    with pretend_gpu(counting=True, memory=8 << 30) as gpu:
        executor = LocalExecutor(spec, "auto", "cuda:0", "bfloat16", options)
        assert gpu.variants
        assert gpu.captures
        assert [variant for variant in gpu.variants if variant.in_capture] == []
        gpu.forget()
        workload = Workload(executor.runner, slots=[executor.install(adapter) for adapter in adapters])
        gpu.waits.clear()
        for outcome in workload.run(rounds):
            assert gpu.waits == [], "the thread that launches steps has waited"
            outcome.result()
            assert len(gpu.waits) <= 1
            gpu.waits.clear()
    assert gpu.variants == []
    assert gpu.captures == []
    assert gpu.replays > rounds / 2


def test_a_layer_of_an_8b_model_at_the_default_limits(tmp_path):
    base = save_blank_layer(tmp_path / "base")
    assert_steady(base, save_adapters(base, tmp_path), DEFAULT_STEPS, rounds=200)


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantized_base(tmp_path, name):
    plain = tiny.save_model(tmp_path / "plain", **WIDE)
    write, options = QUANTIZED[name]
    base = write(plain, tmp_path)
    assert_steady(base, save_adapters(plain, tmp_path), replace(SMALL_STEPS, max_batch_tokens=640, **options))


@pytest.mark.parametrize("name", ["qwen3_5_text", "gemma3_text", "gemma4_text", "phi3", "ministral3", "olmo3"])
def test_a_family(tmp_path, name):
    base = families.save(name, tmp_path / "base")
    adapters = save_adapters(base, tmp_path, families.targets(name))
    assert_steady(base, adapters, replace(SMALL_STEPS, draft_tokens=MOST_GUESSES))


@pytest.mark.parametrize("name", ["qwen3_5_moe_text", "gpt_oss"])
def test_a_mixture(tmp_path, name):
    base = mixtures.save(name, tmp_path / "base")
    adapters = [mixtures.save_with_peft(base, tmp_path / f"rank {rank}", r=rank) for rank in (1, 24)]
    assert_steady(base, adapters, replace(SMALL_STEPS, draft_tokens=MOST_GUESSES))


def test_images_and_convolutions(tmp_path):
    base = vision.save_lfm2_vl(tmp_path / "base")
    adapters = save_adapters(base, tmp_path, [*vision.LANGUAGE_TARGETS, "fc1", "linear_1"])
    assert_steady(base, adapters, replace(SMALL_STEPS, draft_tokens=MOST_GUESSES))


def test_an_embedding_model(tmp_path):
    base = families.save("gemma3_text", tmp_path / "base", use_bidirectional_attention=True)
    assert_steady(base, save_adapters(base, tmp_path), SMALL_STEPS)


def test_a_draft_model(tied, tmp_path):
    save_eagle(tied, tmp_path / "draft", list(range(0, 300, 5)), eagle_aux_hidden_state_layer_ids=[0, 1])
    options = replace(SMALL_STEPS, draft_model=str(tmp_path / "draft"), draft_tokens=MOST_GUESSES)
    assert_steady(tied, save_adapters(tied, tmp_path), options, rounds=120)


def test_every_form_of_adapter(untied, tmp_path):
    names = [name for name, options in forms.OPTIONS.items() if options.get("r", 0) <= max(RANKS)]
    adapters = [tiny.save_adapter(untied, tmp_path / name, **forms.OPTIONS[name]) for name in names]
    assert_steady(untied, adapters, SMALL_STEPS, rounds=150)
