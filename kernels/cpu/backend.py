"""Native kernels: weights in their own type, packed in panels, and float32 arithmetic."""

import ctypes
from collections.abc import Callable
from ctypes import Structure, c_int64, c_void_p
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.kernels.cpu import calls
from lorakeet.kernels.cpu.calls import DTYPES, Matrix, address
from lorakeet.kernels.cpu.memory import Slabs, Workspace
from lorakeet.kernels.cpu.recording import OnlyViews
from lorakeet.kernels.interface import Activation, Convolution, Draws, Heads, Kernels, Norm, Slices, Weight
from lorakeet.kernels.quantized import Code, Quantized, join_nibbles, pick_nibbles
from lorakeet.kernels.step import PAGE_TOKENS, Segments, Step, StepShape

PANEL, HALF = 16, 8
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

    def pack(self, matrix: Tensor | Quantized, bias: Tensor | None = None) -> Weight:
        bias = None if bias is None else bias.to(torch.float32, copy=True)
        if isinstance(matrix, Tensor):
            # Widening is exact, so 16-bit weights stay 16-bit under float32.
            dtype = matrix.dtype if self.dtype == torch.float32 and matrix.dtype in DTYPES else self.dtype
            return Weight(self._panels(matrix, dtype), bias, matrix.shape[0], matrix.shape[1])
        values, scaling = matrix.regular()
        if scaling.code is Code.INT4:
            low, high = functional.pad(values, (0, 0, 0, -len(values) % PANEL)).unflatten(0, (-1, 2, HALF)).unbind(1)
            data = self._panels(join_nibbles(low, high).flatten(0, 1), torch.int8, HALF)
        else:
            data = self._panels(values, torch.int8)
        zeros = None if scaling.zeros is None else self._panels(scaling.zeros, torch.float32)
        scaling = replace(scaling, scales=self._panels(scaling.scales, torch.float32), zeros=zeros)
        return Weight(data, bias, len(matrix), len(matrix.groups), scaling)

    def lookup(self, weight: Weight, ids: Tensor) -> Tensor:
        panels, columns = ids // PANEL, ids % PANEL
        if (scaling := weight.scaling) is None:
            return weight.data[panels, :, columns].float()
        values = weight.data[panels, :, columns % weight.data.shape[2]]
        values = pick_nibbles(values, columns[:, None] >= HALF) if scaling.code is Code.INT4 else values
        zeros = None if scaling.zeros is None else scaling.zeros[panels, :, columns]
        return scaling.apply(values, scaling.scales[panels, :, columns], zeros)

    def multiply(self, x: Tensor, matrix: Tensor) -> Tensor:
        # Torch sums in an order that depends on the number of rows.
        padded = functional.pad(matrix, (0, 0, 0, -len(matrix) % PANEL))
        panels = padded.unflatten(0, (-1, PANEL)).transpose(1, 2).contiguous()
        x, y = x.contiguous(), self._workspace.take(len(x), len(matrix))
        token_count = torch.tensor([len(x)], dtype=torch.int32)
        no_adapters = calls.Segments(token_count=token_count.data_ptr())
        call = calls.LinearCall(Matrix.of(x), Matrix.of(y), panels.data_ptr(), segments=no_adapters)
        self._call("linear", call)
        return y

    def kv_page_shape(self, kv_heads: int, head_dim: int) -> tuple[int, ...]:
        return kv_heads, 2, PAGE_TOKENS * -(-head_dim // PANEL) * PANEL

    def step_shape(self, tokens: int, spans: int, rank: int, group: int, max_tokens: int) -> StepShape:
        # These kernels read counts and ranks from memory, so one capture serves every step. It cannot record torch.
        return StepShape(max_tokens if self.records else tokens, max(1, QUERY_ROWS // group), 1, self.records)

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        recorded: list[tuple[str, Structure]] = []
        shared, private = self._workspace, Workspace()
        self._recording, self._workspace = recorded, private
        try:
            with OnlyViews():  # type: ignore[no-untyped-call]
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
        y, dtype, scaled = self._workspace.take(len(x), weight.outputs), DTYPES.get(weight.data.dtype), calls.Scaling()
        if scaling := weight.scaling:
            tensors = map(address, (scaling.scales, scaling.zeros, scaling.order))
            dtype, scaled = scaling.code, calls.Scaling(scaling.columns, scaling.group, *tensors)
        base = weight.data.data_ptr(), dtype, address(weight.bias), scaled
        adapters = slices.first_part, slices.widths, calls.Segments.of(segments)
        self._call("linear", calls.LinearCall(Matrix.of(x), Matrix.of(y), *base, *adapters))
        return y

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm, segments: Segments) -> Tensor:
        return self._norm(residual, update, self._workspace.take(*residual.shape), norm, segments)

    def norm_heads(self, x: Tensor, norm: Norm, segments: Segments) -> None:
        self._norm(x, None, x, norm, segments)

    def gated_activation(self, gate_up: Tensor, activation: Activation, segments: Segments) -> Tensor:
        y = self._workspace.take(len(gate_up), gate_up.shape[1] // 2)
        call = calls.ActivationCall(Matrix.of(gate_up), Matrix.of(y), activation.value, address(segments.token_count))
        self._call("gated_activation", call)
        return y

    def activate(self, x: Tensor, activation: Activation, segments: Segments) -> Tensor:
        call = calls.ActivationCall(Matrix.of(x), Matrix.of(x), activation.value, address(segments.token_count))
        self._call("activate", call)
        return x

    def short_conv(self, bcx: Tensor, state: Tensor, convolution: Convolution, step: Step) -> Tensor:
        y = self._workspace.take(len(bcx), state.shape[2])
        layer = (
            *map(address, (state, convolution.weight, convolution.bias)),
            state.shape[1],
            len(convolution.weight),
            convolution.part,
        )
        batch = *map(address, (step.rows, step.positions, step.page_table)), step.page_table.shape[1]
        segments = calls.Segments.of(step.segments)
        self._call("short_conv", calls.ConvCall(Matrix.of(bcx), Matrix.of(y), *layer, *batch, segments))
        return y

    def attention(self, qkv: Tensor, cache: Tensor, heads: Heads, step: Step) -> Tensor:
        y = self._workspace.take(len(qkv), heads.count * heads.dim)
        rope = None if heads.rope is None else step.ropes[heads.rope]
        layer = cache.data_ptr(), calls.CACHE_DTYPES[cache.dtype], Matrix.of(rope), address(heads.kv_scales)
        sizes = heads.count, cache.shape[1], heads.dim, heads.behind, heads.ahead, heads.scale, heads.softcap or 0
        batch = step.blocks.data_ptr(), len(step.blocks), step.page_table.data_ptr(), step.page_table.shape[1]
        self._call("attention", calls.AttentionCall(Matrix.of(qkv), Matrix.of(y), *layer, *sizes, *batch))
        return y

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        tokens = torch.empty(len(logits), dtype=torch.int32)
        pointers = draws.floats.data_ptr(), draws.integers.data_ptr(), tokens.data_ptr()
        self._call("sample", calls.SampleCall(Matrix.of(logits), len(logits), *pointers))
        return tokens

    def _norm(self, residual: Tensor, update: Tensor | None, y: Tensor, norm: Norm, segments: Segments) -> Tensor:
        layer = address(norm.weight), address(norm.bias), norm.eps, len(norm.weight), norm.part
        matrices = map(Matrix.of, (residual, update, y))
        self._call("add_norm", calls.NormCall(*matrices, *layer, calls.Segments.of(segments)))
        return y

    def _panels(self, matrix: Tensor, dtype: torch.dtype, width: int = PANEL) -> Tensor:
        """[panels, columns, width], with no other copy of the matrix on the way."""
        whole, rest = divmod(len(matrix), width)
        panels = self.allocate((whole + bool(rest), matrix.shape[1], width), dtype)
        panels[:whole] = matrix[: whole * width].unflatten(0, (whole, width)).transpose(1, 2)
        if rest:
            panels[whole, :, :rest] = matrix[whole * width :].T
        return panels

    def _call(self, name: str, call: Structure) -> None:
        if self._recording is None:
            getattr(self._library, name)(ctypes.byref(call))
        else:
            self._recording.append((name, call))
