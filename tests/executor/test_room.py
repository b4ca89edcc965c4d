"""The memory that weights are counted to need, against the tensors that a loaded model holds."""

import dataclasses
import gc
import math
import types

import pytest
import torch

from lorakeet.common.errors import StartupError
from lorakeet.executor.model.model import Model
from lorakeet.executor.model.parallel import Parallel
from lorakeet.executor.model.weights import Weights
from lorakeet.executor.process import room
from lorakeet.executor.process.device import open_kernels
from lorakeet.executor.step.states import paged_states, recurrent_states, size_of
from lorakeet.kernels import interface
from lorakeet.kernels.step import PAGE_TOKENS
from lorakeet.loading.checkpoint import Checkpoint
from lorakeet.loading.eagle import read_draft
from lorakeet.loading.spec import ModelSpec
from lorakeet.models.sharding import plan_shards
from tests.loading.test_draft_layers import IDS, save_draft
from tests.support import exports, families, quantize, tiny, vision
from tests.support.local import score

# They fill whole blocks and panels, which leaves no padding.
SIZES = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
GROUPS = {"num_bits": 4, "strategy": "group", "group_size": 16}


def gguf(kind_of):
    def write(base, root):
        exports.to_gguf(base, root / "model.gguf", kind_of)
        return root / "model.gguf"

    return write


def saved_as(dtype):
    def write(base, root):
        tiny.load_model(base, dtype=dtype).save_pretrained(root)
        tiny.edit_json(root / "config.json", remove=["dtype"])
        return root

    return write


FORMATS = {
    "float32": lambda base, _: base,
    "bfloat16": saved_as(torch.bfloat16),
    "gptq": lambda base, root: quantize.gptq(base, root, bits=2, shuffled=True, skip=["up_proj"])[0],
    "int4": lambda base, root: quantize.compressed(base, root, GROUPS | {"symmetric": False})[0],
    "fp8": lambda base, root: quantize.compressed(base, root, {"type": "float", "strategy": "tensor"})[0],
    "gguf small": gguf(lambda name: "Q4_0" if "mlp" in name else "Q8_0"),
    "gguf with minimums": gguf(lambda _: "Q5_1"),
    "gguf with a table": gguf(lambda _: "MXFP4"),
    "gguf widened": gguf(lambda _: "TQ2_0"),
    "gguf mixed": gguf(lambda name: "Q4_1" if "up_proj" in name else "F16"),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("base"), mlp_bias=True, **SIZES)


def held_bytes(model):
    """Finds every weight that the model refers to."""
    size = 0
    seen = set()
    waiting = [model]
    while waiting:
        value = waiting.pop()
        if id(value) in seen or isinstance(value, type | types.ModuleType | types.FunctionType):
            continue
        seen.add(id(value))
        if isinstance(value, interface.Weight | interface.Norm | interface.Convolution):
            size += tensor_bytes(value)
        else:
            waiting += gc.get_referents(value)
    return size


def tensor_bytes(value):
    if dataclasses.is_dataclass(value):
        return sum(tensor_bytes(field) for field in vars(value).values())
    return value.nbytes if isinstance(value, torch.Tensor) else 0


def counted_over_held(path, kernels="reference", dtype=torch.float32, int8=False, parallel=(1, 1), rank=0, draft=None):
    spec = ModelSpec.from_pretrained(path)
    checkpoint = Checkpoint(spec, "int8" if int8 else "")
    back_end = open_kernels(kernels, "cpu", dtype)
    torch.set_num_threads(1)
    shards = plan_shards(spec.architecture, *parallel)
    sizes = room.WeightSizes(checkpoint, back_end)
    counted = sizes.of_shard(shards[rank])
    if draft:
        draft = read_draft(draft, spec)
        counted += sizes.of_draft(draft, shards[rank])
    model = Model(Weights(checkpoint, back_end, Parallel(shards, rank)), draft)
    return counted / held_bytes(model)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_counted_as_it_is_held(base, tmp_path, name):
    path = FORMATS[name](base, tmp_path)
    for options in ({}, {"dtype": torch.bfloat16}, {"int8": True}, {"kernels": "auto"}):
        assert counted_over_held(path, **options) == pytest.approx(1, abs=0.03), options


@pytest.mark.parametrize("name", ["gguf small", "gguf with minimums", "gguf mixed"])
def test_gguf_is_counted_as_the_integer_products_hold_it(base, tmp_path, name):
    path = FORMATS[name](base, tmp_path)
    assert counted_over_held(path, kernels="native", dtype=torch.bfloat16) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("rank", [0, 7])
def test_a_rank_counts_its_share_with_repeated_kv_heads(tied, rank):
    assert counted_over_held(tied, parallel=(4, 2), rank=rank) == pytest.approx(1, abs=0.01)


def test_every_rank_counts_the_whole_tower(tmp_path):
    assert counted_over_held(vision.save_lfm2_vl(tmp_path), parallel=(2, 1)) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(("parallel", "rank"), [((1, 1), 0), ((1, 2), 1)])
def test_a_draft_is_counted(base, tmp_path, parallel, rank):
    draft = save_draft(base, tmp_path, 2, mlp_bias=False, **{IDS: [0, 1]})
    assert counted_over_held(base, parallel=parallel, rank=rank, draft=draft) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "gemma4_text", "qwen3_5_text", "lfm2"])
@pytest.mark.parametrize("parallel", [(1, 1), (2, 1), (1, 2)])
def test_a_requests_cache_is_counted_as_the_layers_declare_it(tmp_path, family, parallel):
    path = vision.save_lfm2_vl(tmp_path) if family == "lfm2" else families.save(family, tmp_path)
    spec = ModelSpec.from_pretrained(path)
    kernels = open_kernels("reference", "cpu", torch.float16)
    torch.set_num_threads(1)
    shards = plan_shards(spec.architecture, *parallel)
    model = Model(Weights(Checkpoint(spec), kernels, Parallel(shards, len(shards) - 1)), None)

    tokens = 10 * PAGE_TOKENS
    declared = sum(map(size_of, recurrent_states(model).values()))
    for state in paged_states(model).values():
        declared += size_of(state) * math.ceil(min(tokens, state.window or tokens) / PAGE_TOKENS)
    assert room.request_size(shards[-1], kernels, torch.float16, tokens) == declared


def test_a_file_that_fits_only_until_it_is_widened_is_refused(base, tmp_path, monkeypatch):
    file = FORMATS["gguf widened"](base, tmp_path)
    free = 5 * file.stat().st_size  # A weight takes 2 bits in the file, 8 in int8, and 32 when widened.
    monkeypatch.setattr(room, "available_host_memory", lambda: free)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free, free))
    with pytest.raises(StartupError, match="too large for memory"):
        score(file)
    assert score(file, quantize="int8").isfinite().all()
