"""Native kernels: weights in their own type, packed in panels, and float32 arithmetic."""

import ctypes
from collections.abc import Callable
from ctypes import Structure, c_int64, c_void_p

import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.kernels.cpu import calls
from lorakeet.kernels.cpu.calls import DTYPES, Matrix
from lorakeet.kernels.cpu.memory import Slabs, Workspace
from lorakeet.kernels.interface import Draws, Kernels, Slices, Weight
from lorakeet.kernels.step import PAGE_TOKENS, Segments, Step, StepShape

PANEL = 16
QUERY_ROWS = 30  # query heads that attend together: their scores stay in the L2 cache


class NativeKernels(Kernels):
    """One thread at a time may call it. Raises OSError if the library was not built."""

    def __init__(self, dtype: torch.dtype, threads: int, build: str | None = None) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.activation_dtype = torch.float32
        self.name = build or calls.usable_builds()[-1]
        self._library = calls.open_build(self.name)
        self._library.start_threads(c_int64(threads))
        self._slabs = Slabs()
        self._workspace = Workspace()
        self._recording: list[tuple[str, Structure]] | None = None

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._slabs.take(shape, dtype)

    def pack(self, matrix: Tensor, bias: Tensor | None = None) -> Weight:
        # Widening is exact, so 16-bit weights stay 16-bit under float32.
        dtype = matrix.dtype if self.dtype == torch.float32 and matrix.dtype in DTYPES else self.dtype
        outputs, inputs = matrix.shape
        if outputs % PANEL:
            matrix = functional.pad(matrix, (0, 0, 0, -outputs % PANEL))
        panels = self.allocate((len(matrix) // PANEL, inputs, PANEL), dtype)
        panels.copy_(matrix.reshape(-1, PANEL, inputs).transpose(1, 2))
        return Weight(panels, None if bias is None else bias.float().contiguous(), outputs, inputs)

    def lookup(self, weight: Weight, ids: Tensor) -> Tensor:
        return weight.data[ids // PANEL, :, ids % PANEL].float()

    def kv_page_shape(self, kv_heads: int, head_dim: int) -> tuple[int, ...]:
        return kv_heads, 2, PAGE_TOKENS * -(-head_dim // PANEL) * PANEL

    def step_shape(self, tokens: int, spans: int, rank: int, group: int, max_tokens: int) -> StepShape:
        # These kernels read counts and ranks from memory, so one capture serves every step.
        return StepShape(max_tokens, query_block=max(1, QUERY_ROWS // group), rank=1, replayable=True)

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        recorded: list[tuple[str, Structure]] = []
        shared, private = self._workspace, Workspace()
        self._recording, self._workspace = recorded, private
        try:
            output = forward()
        finally:
            self._recording, self._workspace = None, shared
        tape = (c_void_p * (2 * len(recorded)))()
        tape[0::2] = [ctypes.cast(self._library[name], c_void_p) for name, _ in recorded]
        tape[1::2] = [ctypes.addressof(call) for _, call in recorded]

        def replay(_owners: object = (forward, private)) -> Tensor:
            self._library.replay(tape, c_int64(len(recorded)))
            return output

        return replay

    def linear(self, x: Tensor, weight: Weight, slices: Slices, segments: Segments) -> Tensor:
        y = self._workspace.take(len(x), weight.outputs)
        bias = None if weight.bias is None else weight.bias.data_ptr()
        base = weight.data.data_ptr(), DTYPES[weight.data.dtype], bias
        adapters = slices.first_part, slices.widths, calls.Segments.of(segments)
        self._call("linear", calls.LinearCall(Matrix.of(x), Matrix.of(y), *base, *adapters))
        return y

    def add_rms_norm(
        self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float, part: int, segments: Segments
    ) -> Tensor:
        y = self._workspace.take(*residual.shape)
        matrices = Matrix.of(residual), Matrix.of(update), Matrix.of(y)
        self._call("add_rms_norm", calls.NormCall(*matrices, weight.data_ptr(), eps, part, calls.Segments.of(segments)))
        return y

    def swiglu(self, gate_up: Tensor, segments: Segments) -> Tensor:
        y = self._workspace.take(len(gate_up), gate_up.shape[1] // 2)
        self._call("swiglu", calls.SwigluCall(Matrix.of(gate_up), Matrix.of(y), segments.token_count.data_ptr()))
        return y

    def attention(self, qkv: Tensor, cache: Tensor, rope: Tensor, heads: int, step: Step) -> Tensor:
        head_dim = rope.shape[1]
        y = self._workspace.take(len(qkv), heads * head_dim)
        layer = cache.data_ptr(), DTYPES[cache.dtype], rope.data_ptr(), heads, cache.shape[1], head_dim
        batch = step.blocks.data_ptr(), len(step.blocks), step.page_table.data_ptr(), step.page_table.shape[1]
        self._call("attention", calls.AttentionCall(Matrix.of(qkv), Matrix.of(y), *layer, *batch))
        return y

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        tokens = torch.empty(len(logits), dtype=torch.int32)
        pointers = draws.floats.data_ptr(), draws.integers.data_ptr(), tokens.data_ptr()
        self._call("sample", calls.SampleCall(Matrix.of(logits), len(logits), *pointers))
        return tokens

    def _call(self, name: str, call: Structure) -> None:
        if self._recording is None:
            getattr(self._library, name)(ctypes.byref(call))
        else:
            self._recording.append((name, call))
