"""The executor without a server: model options, replayed steps, and the fall-back."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from lorakeet.checkpoint import Checkpoint
from lorakeet.errors import StartupError
from lorakeet.executor import device
from lorakeet.executor.caches import Wishes
from lorakeet.kernels.cpu import calls
from lorakeet.plan import Admission, Chunk, Plan, Sampling
from lorakeet.spec import ModelSpec
from scripts.bench.steps import LocalExecutor
from tests.support import tiny

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
SMALL = Wishes(max_context=64, max_batch_tokens=64, kv_memory=1 << 20, adapter_memory=1 << 20)


def score(folder, tokens):
    runner = LocalExecutor(ModelSpec.from_pretrained(folder), "auto", DEVICE, "float32", SMALL).runner
    plan = Plan(0, 0, [], [Admission(0, tokens, len(tokens), Sampling())], [(0, page, page) for page in range(4)])
    plan.chunks = [Chunk(0, 0, 0, len(tokens), len(tokens) - 1, 0)]
    return torch.tensor([entry.logprob for entry in runner.execute(plan).result().scores[0]])


@pytest.mark.parametrize("rope", [{"rope_type": "linear", "factor": 3.0}, {"rope_type": "llama3", **LLAMA3}])
def test_rope_scaling_in_both_spellings(tmp_path, rope):
    tokens = tiny.prompt(50)
    tiny.save_model(tmp_path, rope_parameters=rope | {"rope_theta": 500.0})
    expected = tiny.logprobs(tiny.load_model(tmp_path), tokens)[range(49), tokens[1:]]
    assert (score(tmp_path, tokens) - expected).abs().max() < 2e-3
    tiny.edit_json(tmp_path / "config.json", ["rope_parameters"], rope_theta=500.0, rope_scaling=rope)
    assert (score(tmp_path, tokens) - expected).abs().max() < 2e-3
    tiny.edit_json(tmp_path / "config.json", rope_scaling=None)
    assert (score(tmp_path, tokens) - expected).abs().max() > 0.1


def test_sharded_weights(untied, tmp_path):
    tiny.load_model(untied).save_pretrained(tmp_path, max_shard_size="300KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert score(tmp_path, tiny.prompt(9)).equal(score(untied, tiny.prompt(9)))


@pytest.mark.parametrize(
    "option",
    [
        {"model_type": "gpt2"},
        {"hidden_act": "gelu"},
        {"sliding_window": 8},
        {"logit_scale": 2},
        {"rope_parameters": {"rope_type": "yarn"}},
    ],
)
def test_options_that_are_not_served_stop_start_up(tied, tmp_path, option):
    shutil.copy(tied / "config.json", tmp_path)
    tiny.edit_json(tmp_path / "config.json", **option)
    with pytest.raises(StartupError, match="yarn" if "rope_parameters" in option else next(iter(option))):
        ModelSpec.from_pretrained(tmp_path)


def test_stray_and_missing_tensors_stop_start_up(tied, tmp_path):
    shutil.copy(tied / "config.json", tmp_path)
    tensors = load_file(tied / "model.safetensors")
    norm = tensors.pop("model.norm.weight")
    for more, cause in (({}, "lacks the tensor model.norm"), ({"model.stray": norm}, "model.stray")):
        save_file(tensors | more, tmp_path / "model.safetensors")
        with pytest.raises(StartupError, match=cause):
            Checkpoint(ModelSpec.from_pretrained(tmp_path))


@pytest.mark.parametrize("kernels", ["auto", "triton"])
def test_replayed_steps_follow_their_buffers(tied, plain_adapters, kernels):
    """Shapes recur with other rows, adapters and counts. The first has no adapter, which must not stick."""
    spec = ModelSpec.from_pretrained(tied)
    executor = LocalExecutor(spec, kernels, DEVICE, "float32", SMALL)
    names = [None, None, None, "r4", "qv"]
    slots = [executor.install(plain_adapters / name) if name else 0 for name in names]
    oracles = [tiny.load_peft(tied, name and plain_adapters / name) for name in names]
    histories = [[row + 5] for row in range(5)]
    admissions = [Admission(row, history[:], 1, Sampling(logprobs=0)) for row, history in enumerate(histories)]
    executor.runner.execute(Plan(0, 0, [], admissions, [(row, 0, row) for row in range(5)]))
    for rows in ([0, 1, 2], [0, 1, 2, 3], [2, 3, 4], [0, 1, 2], [4], [3]):
        chunks = [Chunk(slots[row], row, len(histories[row]) - 1, 1, 0, 1) for row in rows]
        result = executor.runner.execute(Plan(0, 0, chunks=chunks)).result()
        for index, row in enumerate(rows):
            expected = tiny.logprobs(oracles[row], histories[row])[-1]
            histories[row] += result.tokens[index]
            assert result.scores[index][0].logprob == pytest.approx(expected.max().item(), abs=2e-3)


def test_missing_native_kernels_fall_back_loudly(monkeypatch, caplog):
    monkeypatch.setattr(calls.importlib.util, "find_spec", lambda _: None)
    assert device.open_kernels("auto", "cpu", torch.float32).name == "reference"
    assert "FALLING BACK" in caplog.text


def test_shards_of_base_and_adapter_add_up(tied):
    for name in ("model.layers.0.mlp.up_proj", "model.layers.0.mlp.down_proj"):
        module = ModelSpec.from_pretrained(tied).modules[name]
        w, a, b, x = map(torch.randn, [module.weight_shape, (3, module.inputs), (module.outputs, 3), (module.inputs,)])
        total = torch.zeros(module.outputs)
        for outputs, inputs in (module.shard(rank, 3) for rank in range(3)):
            total[outputs] += (w[outputs, inputs] + b[outputs] @ a[:, inputs]) @ x[inputs]
        torch.testing.assert_close(total, (w + b @ a) @ x, atol=1e-3, rtol=0)
