"""The executor without a server: replayed steps, and the fall-back."""

import pytest
import torch

from lorakeet.executor.process import device
from lorakeet.kernels.cpu import calls
from lorakeet.kernels.cpu.backend import NativeKernels
from lorakeet.kernels.cpu.recording import UnrecordedOperationError
from lorakeet.link.plan import Admission, Chunk, Plan, Sampling
from lorakeet.loading.spec import ModelSpec
from scripts.bench.steps import LocalExecutor
from tests.support import tiny
from tests.support.local import DEVICE, SMALL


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


def read_on_the_host(x):
    x[0, 0].item()
    return x


@pytest.mark.parametrize(
    "operation",
    [lambda x: x * 2, lambda x: x.mul_(2), lambda x: torch.cat([x], 1), read_on_the_host],
    ids=["new tensor", "in place", "copy", "host read"],
)
def test_a_torch_operation_that_replay_would_drop_is_refused(tied, monkeypatch, operation):
    add_norm = NativeKernels.add_norm
    monkeypatch.setattr(NativeKernels, "add_norm", lambda *arguments: operation(add_norm(*arguments)))
    with pytest.raises(UnrecordedOperationError, match=r"aten\.\w+.*replay"):
        LocalExecutor(ModelSpec.from_pretrained(tied), "native", "cpu", "float32", SMALL)


def test_missing_native_kernels_fall_back_loudly(monkeypatch, caplog):
    monkeypatch.setattr(calls.importlib.util, "find_spec", lambda _: None)
    assert device.open_kernels("auto", "cpu", torch.float32).name == "reference"
    assert "FALLING BACK" in caplog.text
