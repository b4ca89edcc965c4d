"""The native kernels. Weights keep their own size, and activations are float32.

Unless the dtype is float32, a base product may round its inputs, token by token, to use the processor's dot products.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from lorakeet.kernels.cpu import adjusting, blocks, calls, pairs, panels
from lorakeet.kernels.cpu.arguments import Struct, struct_taken_by
from lorakeet.kernels.cpu.memory import Slabs, Workspace
from lorakeet.kernels.cpu.recording import Recording
from lorakeet.kernels.cpu.stacks import NativeStack
from lorakeet.kernels.interface import (
    Activation,
    Adjustments,
    Convolution,
    DeltaRule,
    Draws,
    Heads,
    Kernels,
    Norm,
    Slices,
    TokenMasks,
    Unpacked,
    Weight,
)
from lorakeet.kernels.mixture import Mixture, Stack
from lorakeet.kernels.pool import PagedPool
from lorakeet.kernels.quantized import Quantized
from lorakeet.kernels.sizes import round_up
from lorakeet.kernels.step import PAGE_TOKENS, Segments, Step, StepShape, make_segments

QUERY_ROWS = 30  # query heads that attend together: their scores stay in the L2 cache
NO_EXPERT: int = calls.constants.NO_EXPERT
HALF_DTYPES = (torch.float16, torch.bfloat16)


class NativeKernels(Kernels):
    """One thread at a time may call these kernels. Making them raises OSError if the library was not built."""

    def __init__(
        self, dtype: torch.dtype, threads: int, build: str | None = None, processors: Sequence[int] = ()
    ) -> None:
        """`processors` has one for each thread to stay on. Without it, the system places the threads."""
        super().__init__(torch.device("cpu"), dtype)
        self.activation_dtype = torch.float32
        self.keeps_scales_compact = dtype != torch.float32  # Only the integer products do, and they round.
        self.skips_padding = True
        self.name = build or calls.usable_builds()[-1]
        self._pair_dtype = pairs.DTYPE_OF_BUILD.get(self.name) if dtype == torch.bfloat16 else None
        self._library = calls.open_build(self.name)
        self._library.start_threads(threads, list(processors) or calls.ffi.NULL)
        self._structs: dict[str, Struct] = {}  # by the name of the kernel that takes each
        self._slabs = Slabs()
        self._workspace = Workspace()
        self._recording: Recording | None = None
        self._empty_pool = PagedPool.empty()

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._slabs.take(shape, dtype)

    def pack(self, matrix: Tensor | Quantized, bias: Tensor | None = None) -> Weight:
        if bias is not None:
            bias = bias.to(torch.float32, copy=True)
        if isinstance(matrix, Quantized):
            return self._pack_quantized(matrix, bias)
        if self._pair_dtype is not None:
            return pairs.pack_pairs(matrix, bias, self._pair_dtype, self.allocate)
        dtype = self.dtype
        if dtype == torch.float32 and matrix.dtype in HALF_DTYPES:
            dtype = matrix.dtype  # The kernels widen exactly, so a float32 copy would only take room.
        return panels.pack_floats(matrix, bias, dtype, self.allocate)

    def pack_table(self, matrix: Tensor | Quantized) -> Weight:
        if isinstance(matrix, Tensor) and self._pair_dtype is torch.int16:
            return panels.pack_floats(matrix, bias=None, dtype=self.dtype, allocate=self.allocate)
        return self.pack(matrix)

    def pack_exactly(self, matrix: Tensor | Quantized, bias: Tensor | None = None) -> Weight:
        if isinstance(matrix, Quantized):
            matrix = matrix.widen()
        if bias is not None:
            bias = bias.to(torch.float32, copy=True)
        return panels.pack_floats(matrix, bias, matrix.dtype, self.allocate)

    def pack_stack(self, experts: Iterable[Unpacked], module: int) -> Stack:
        weights = [self.pack(*expert) for expert in experts]
        first = weights[0]
        slices = Slices(module, widths=(first.outputs,))
        struct = struct_taken_by(self._library.linear)
        products = [
            struct.convert(
                {"x": None, "y": None, **_product_fields(weight, slices), "expert": expert, "segments": None}
            )
            for expert, weight in enumerate(weights)
        ]
        return NativeStack(
            count=len(weights),
            outputs=first.outputs,
            inputs=first.inputs,
            module=module,
            weights=weights,
            products=calls.ffi.new("LinearCall[]", products),
        )

    def lookup(self, weight: Weight, ids: Tensor) -> Tensor:
        if isinstance(weight, pairs.PairWeight):
            return pairs.read_rows(weight, ids)
        if not isinstance(weight, blocks.BlockWeight):
            return panels.read_rows(weight, ids)
        rows = torch.empty(len(ids), weight.inputs)
        ids = ids.int().contiguous()
        self._call("look_up_rows", blocks=weight, ids=ids, count=len(ids), y=rows)
        return rows

    def multiply(self, x: Tensor, matrix: Tensor) -> Tensor:
        # Torch's product would not do: it sums in an order that depends on the number of rows.
        weight = panels.pack_floats(matrix, bias=None, dtype=torch.float32, allocate=_temporary_zeros)
        no_adapters = make_segments(self._empty_pool, slots=[0] * len(x), rank=0)
        return self.linear(x.contiguous(), weight, Slices(first_module=0, widths=(weight.outputs,)), no_adapters)

    def kv_page_shape(self, kv_heads: int, head_dim: int) -> tuple[int, ...]:
        # See native/kv_cache.h.
        return kv_heads, 2, PAGE_TOKENS * round_up(head_dim, panels.PANEL)

    def delta_state_shape(self, rule: DeltaRule) -> tuple[int, ...]:
        # See native/delta_rule.cpp. Each head starts on a cache line.
        matrix_size = rule.key_dim * round_up(rule.value_dim, calls.constants.WIDEST_STRIP)
        return rule.value_heads, matrix_size + round_up(rule.draft_tokens * rule.guess_size, panels.PANEL)

    def step_shape(
        self, tokens: int, spans: int, rank: int, group: int, max_tokens: int, dense: bool = True
    ) -> StepShape:
        # These kernels read counts and ranks from memory, so one recording, at the largest size, serves every step.
        return StepShape(
            tokens=max_tokens if self.records else tokens,
            query_block=max(1, QUERY_ROWS // group),
            rank=1,
            dense=True,
            replayable=self.records,
        )

    def capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        self._recording = Recording(self._library, forward)
        try:
            return self._recording.record()
        finally:
            self._recording = None

    def linear(self, x: Tensor, weight: Weight, slices: Slices, segments: Segments) -> Tensor:
        y = self._output_for(x, weight.outputs)
        self._call("linear", x=x, y=y, **_product_fields(weight, slices), expert=NO_EXPERT, segments=segments)
        return y

    def mix_experts(self, x: Tensor, logits: Tensor, mixture: Mixture, segments: Segments) -> Tensor:
        y = self._output_for(x, mixture.down.outputs)
        routing = mixture.routing
        clamp = mixture.clamp
        self._call(
            "mix_experts",
            x=x,
            logits=logits,
            y=y,
            gate=mixture.gate,
            up=mixture.up,
            down=mixture.down,
            first_expert=mixture.first_expert,
            chosen=routing.chosen,
            by_sigmoid=routing.by_sigmoid,
            normalises=routing.normalises,
            eps=routing.eps,
            scale=routing.scale,
            choice_bias=mixture.choice_bias,
            limit=clamp.limit if clamp else 0,
            sharpness=clamp.sharpness if clamp else 0,
            segments=segments,
        )
        return y

    def add_norm(self, residual: Tensor, update: Tensor | None, norm: Norm, segments: Segments) -> Tensor:
        y = self._output_for(residual, residual.shape[1])
        self._norm(norm, segments, residual=residual, update=update, y=y)
        return y

    def norm_heads(self, x: Tensor, norm: Norm, segments: Segments) -> None:
        self._norm(norm, segments, residual=x, update=None, y=x)

    def scale(self, x: Tensor, factor: float | Tensor, segments: Segments) -> None:
        if isinstance(factor, Tensor):
            self._call("scale", x=x, factors=factor, factor=1, token_count=segments.token_count)
        else:
            self._call("scale", x=x, factors=None, factor=factor, token_count=segments.token_count)

    def add(self, x: Tensor, update: Tensor, segments: Segments) -> None:
        self._call("add", source=update, target=x, token_count=segments.token_count)

    def join(self, parts: Sequence[Tensor], segments: Segments) -> Tensor:
        widths = [part.shape[1] for part in parts]
        y = self._output_for(parts[0], sum(widths))
        for part, columns in zip(parts, y.split(widths, dim=1), strict=True):
            self._call("copy", source=part, target=columns, token_count=segments.token_count)
        return y

    def activate(self, x: Tensor, activation: Activation, segments: Segments) -> Tensor:
        self._call("activate", x=x, multiplier=None, y=x, activation=activation, token_count=segments.token_count)
        return x

    def gate(self, x: Tensor, gate: Tensor, activation: Activation, segments: Segments) -> Tensor:
        y = self._output_for(x, x.shape[1])
        self._call("activate", x=gate, multiplier=x, y=y, activation=activation, token_count=segments.token_count)
        return y

    def short_conv(self, bcx: Tensor, state: Tensor, convolution: Convolution, step: Step) -> Tensor:
        _, kept, channels = state.shape
        y = self._output_for(bcx, channels)
        self._call(
            "short_conv",
            bcx=bcx,
            y=y,
            state=state,
            page_stride=state.stride(0),
            kept=kept,
            weight=convolution.weight,
            bias=convolution.bias,
            conv_width=convolution.weight.shape[0],
            module=convolution.module,
            rows=step.rows,
            positions=step.positions,
            page_table=step.page_table,
            row_pages=step.page_table.shape[1],
            segments=step.segments,
        )
        return y

    def causal_conv(self, x: Tensor, state: Tensor, convolution: Convolution, step: Step) -> Tensor:
        y = self._output_for(x, x.shape[1])
        self._call(
            "causal_conv",
            x=x,
            y=y,
            **_state_fields(state, step),
            kept=state.shape[1],
            weight=convolution.weight,
            conv_width=convolution.weight.shape[0],
            module=convolution.module,
            segments=step.segments,
        )
        return y

    def delta_rule(self, qkv: Tensor, gates: Tensor, state: Tensor, rule: DeltaRule, step: Step) -> Tensor:
        y = self._output_for(qkv, rule.value_heads * rule.value_dim)
        self._call(
            "delta_rule",
            qkv=qkv,
            gates=gates,
            y=y,
            **_state_fields(state, step),
            head_stride=state.shape[2],
            guess_size=rule.guess_size,
            key_heads=rule.key_heads,
            value_heads=rule.value_heads,
            key_dim=rule.key_dim,
            value_dim=rule.value_dim,
            decay_log=rule.decay_log,
            decay_module=rule.decay_module,
            step_bias=rule.step_bias,
            step_bias_module=rule.step_bias_module,
            segments=step.segments,
        )
        return y

    def attention(self, qkv: Tensor, cache: Tensor, heads: Heads, step: Step) -> Tensor:
        y = self._output_for(qkv, heads.count * heads.dim)
        self._call(
            "attention",
            qkv=qkv,
            y=y,
            cache=cache,
            page_stride=cache.stride(0),
            stores=heads.stores,
            dtype=cache.dtype,
            kv_scales=heads.kv_scales,
            rope=None if heads.rope is None else step.ropes[heads.rope],
            heads=heads.count,
            kv_heads=cache.shape[1],
            head_dim=heads.dim,
            scale=heads.scale,
            softcap=0 if heads.softcap is None else heads.softcap,
            sinks=heads.sinks,
            behind=heads.behind,
            ahead=heads.ahead,
            blocks=step.blocks,
            max_blocks=step.blocks.shape[0],
            page_table=step.page_table,
            row_pages=step.page_table.shape[1],
        )
        return y

    def adjust(self, logits: Tensor, adjustments: Adjustments) -> None:
        adjusting.adjust(logits, adjustments)

    def mask(self, logits: Tensor, masks: TokenMasks) -> Tensor:
        return adjusting.mask(logits, masks)

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        count = logits.shape[0]
        tokens = torch.empty(count, dtype=torch.int32)
        self._call("sample", logits=logits, count=count, floats=draws.floats, integers=draws.integers, tokens=tokens)
        return tokens

    def _pack_quantized(self, matrix: Quantized, bias: Tensor | None) -> Weight:
        regular = matrix.regular()
        inputs = len(matrix.groups)
        if self.keeps_scales_compact and blocks.has_block_form(regular):
            return blocks.pack_blocks(regular, inputs, bias, self.allocate)
        return panels.pack_quantized(regular, inputs, bias, self.allocate)

    def _norm(self, norm: Norm, segments: Segments, *, residual: Tensor, update: Tensor | None, y: Tensor) -> None:
        self._call(
            "add_norm",
            residual=residual,
            update=update,
            y=y,
            weight=norm.weight,
            bias=norm.bias,
            eps=norm.eps,
            width=norm.weight.shape[0],
            module=calls.constants.NO_MODULE if norm.module is None else norm.module,
            segments=segments,
        )

    def _output_for(self, x: Tensor, width: int) -> Tensor:
        """Returns a matrix with one row for each of x's."""
        workspace = self._workspace if self._recording is None else self._recording.workspace
        return workspace.take(x.shape[0], width)

    def _call(self, name: str, /, **fields: Any) -> None:
        """Runs or records a kernel of native/calls.h, given every field of its struct."""
        kernel = getattr(self._library, name)
        if name not in self._structs:
            self._structs[name] = struct_taken_by(kernel)
        call = self._structs[name].new(fields)
        if self._recording is None:
            kernel(call)
        else:
            self._recording.add(kernel, call)


def _product_fields(weight: Weight, slices: Slices) -> dict[str, Any]:
    """Returns the fields of a LinearCall that are the same in every step."""
    return _weight_fields(weight) | {"bias": weight.bias, "first_module": slices.first_module, "widths": slices.widths}


def _weight_fields(weight: Weight) -> dict[str, Any]:
    """Returns the fields of a LinearCall that describe its matrix."""
    absent = dict.fromkeys(("blocks", "weight", "scaling", "steps"))
    if isinstance(weight, blocks.BlockWeight):
        return absent | {"blocks": weight, "dtype": weight.code}
    if isinstance(weight, pairs.PairWeight):
        return absent | {"weight": weight.data, "dtype": pairs.PairWeight, "steps": weight.steps}
    if weight.scaling is not None:
        return absent | {"weight": weight.data, "dtype": weight.scaling.code, "scaling": weight.scaling}
    return absent | {"weight": weight.data, "dtype": weight.data.dtype}


def _state_fields(state: Tensor, step: Step) -> dict[str, Any]:
    """Returns the fields of a recurrent layer's call that native/spans.h reads."""
    return {
        "state": state,
        "state_stride": state.stride(0),
        "spans": step.spans,
        "max_spans": step.spans.shape[0],
        "page_table": step.page_table,
        "row_pages": step.page_table.shape[1],
    }


def _temporary_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.zeros(shape, dtype=dtype)
