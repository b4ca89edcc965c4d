"""The executor without a server: replayed steps, masks, and the fall-back."""

import pytest
import torch

from lorakeet.executor.process import device
from lorakeet.kernels.cpu import calls
from lorakeet.kernels.cpu.backend import NativeKernels
from lorakeet.kernels.cpu.recording import UnrecordedOperationError
from lorakeet.link.chunks import Chunk
from lorakeet.link.plan import Admission, Masks, Plan, Sampling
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


def test_a_late_row_draws_in_a_later_step_under_its_mask(untied, tmp_path):
    """The adapter changes the head, where a late draw comes after the other rows whatever its slot."""
    executor = LocalExecutor(ModelSpec.from_pretrained(untied), "auto", DEVICE, "float32", SMALL)
    adapter = tiny.save_adapter(untied, tmp_path / "head", target_modules=["q_proj", "lm_head"])
    slots = [0, 0, *[executor.install(adapter)] * 2]
    oracles = [tiny.load_peft(untied, None), tiny.load_peft(untied, adapter)]
    histories = [[row + 5] for row in range(4)]
    executor.admit([Admission(row, histories[row][:], 1, Sampling(logprobs=0)) for row in range(4)], 16)
    allowed = {0: range(0, 240, 7), 2: range(100, 103), 3: range(201, 240, 2)}  # Row 1 is free.

    def step(running, drawing=(), late=()):
        plan = Plan(0, 0)
        plan.chunks = [Chunk(slots[row], row, len(histories[row]) - 1, 1, 0, 1) for row in running]
        plan.late_draws = [Chunk(slots[row], row, len(histories[row]), 0, 0, 1) for row in drawing]
        rows = [*running, *drawing]
        plan.masked_rows = [row for row in rows if row in allowed]
        masks = Masks({row: mask_of(allowed[row]) for row in plan.masked_rows if row not in late})
        result = executor.runner.execute(plan, receive_masks=lambda: masks).result()
        for index, row in enumerate(rows):
            if row in late:
                continue
            expected = tiny.logprobs(oracles[slots[row]], histories[row])[-1].tolist()
            token = max(allowed.get(row, range(len(expected))), key=expected.__getitem__)
            assert result.tokens[index] == [token]
            assert result.scores[index][0].logprob == pytest.approx(expected[token], abs=2e-3)
            histories[row].append(token)

    step(running=[0, 1, 2, 3], late=[0, 2])
    step(running=[1, 3], drawing=[0, 2])
    step(running=[0, 1, 2, 3], late=[3])
    step(running=[], drawing=[3])
    step(running=[0, 1, 2, 3])


def mask_of(tokens):
    return sum(1 << token for token in tokens).to_bytes(max(tokens) // 8 + 1, "little")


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
