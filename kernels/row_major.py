"""The plain layout of weights, which the reference and the Triton kernels share.

A matrix stays [outputs, inputs]. Two neighbouring rows of 4-bit values share their bytes, the even row in the low half.
Scales and offsets are [outputs, groups], with those of one group side by side in memory, as a product reads them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.kernels.interface import Kernels, Unpacked, Weight
from lorakeet.kernels.mixture import Stack
from lorakeet.kernels.quantized import Quantized, Scaling, join_nibbles, pick_nibbles


@dataclass(frozen=True, kw_only=True)
class RowMajorStack(Stack):
    weight: Weight  # Each of its tensors but a table has one more axis, the first, for the experts.

    def expert(self, index: int) -> Weight:
        def own(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor[index]

        scaling = self.weight.scaling
        if scaling is not None:
            scaling = replace(
                scaling, scales=scaling.scales[index], offsets=own(scaling.offsets), order=own(scaling.order)
            )
        return replace(self.weight, data=self.weight.data[index], bias=own(self.weight.bias), scaling=scaling)


class RowMajorKernels(Kernels):
    """A back end whose weights have the plain layout."""

    def pack(self, matrix: Tensor | Quantized, bias: Tensor | None = None) -> Weight:
        if bias is not None:
            bias = bias.to(self.device, self.dtype, copy=True)
        if isinstance(matrix, Quantized):
            return self._pack_quantized(matrix, bias)
        outputs, inputs = matrix.shape
        data = matrix.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)
        return Weight(data=data, bias=bias, outputs=outputs, inputs=inputs)

    def pack_stack(self, experts: Iterable[Unpacked], module: int) -> Stack:
        weights = [self.pack(*expert) for expert in experts]
        first = weights[0]
        if len({_form(weight.scaling) for weight in weights}) > 1:
            raise ValueError(
                "they are quantized in different ways, or ranks cut their groups, which --expert-parallel avoids"
            )
        biases = [weight.bias for weight in weights if weight.bias is not None]
        scalings = [weight.scaling for weight in weights if weight.scaling]
        stacked = replace(
            first,
            data=torch.stack([weight.data for weight in weights]),
            bias=torch.stack(biases) if biases else None,
            scaling=_stack_scalings(scalings) if scalings else None,
        )
        return RowMajorStack(
            count=len(weights), outputs=first.outputs, inputs=first.inputs, module=module, weight=stacked
        )

    def lookup(self, weight: Weight, ids: Tensor) -> Tensor:
        scaling = weight.scaling
        if scaling is None:
            return weight.data[ids].to(self.activation_dtype)
        if scaling.code.is_nibble:
            is_odd = ids[:, None] % 2 == 1
            values = pick_nibbles(weight.data[ids // 2], high=is_odd)
        else:
            values = weight.data[ids]
        offsets = None if scaling.offsets is None else scaling.offsets[ids]
        return scaling.apply(values, scaling.scales[ids], offsets).to(self.activation_dtype)

    def _pack_quantized(self, matrix: Quantized, bias: Tensor | None) -> Weight:
        regular = matrix.regular()
        values = regular.matrix.values
        scaling = regular.scaling()
        if scaling.code.is_nibble:
            in_pairs = functional.pad(values, (0, 0, 0, len(values) % 2))
            values = join_nibbles(low=in_pairs[0::2], high=in_pairs[1::2])
        data = values.to(self.device, copy=True).contiguous()
        scaling = replace(
            scaling,
            scales=self._by_group(scaling.scales),
            offsets=None if scaling.offsets is None else self._by_group(scaling.offsets),
            order=self._to_device(scaling.order),
            table=self._to_device(scaling.table),
        )
        return Weight(data=data, bias=bias, outputs=len(matrix), inputs=len(matrix.groups), scaling=scaling)

    def _by_group(self, factors: Tensor) -> Tensor:
        return factors.to(self.device).T.contiguous().T

    def _to_device(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.to(self.device).contiguous()


def _form(scaling: Scaling | None) -> object:
    """Returns what the matrices of one stack must share."""
    if scaling is None:
        return None
    table = None if scaling.table is None else tuple(scaling.table.tolist())
    return scaling.code, scaling.columns, scaling.group, table


def _stack_scalings(scalings: Sequence[Scaling]) -> Scaling:
    """If any has offsets or an order, the others get ones that change nothing."""
    first = scalings[0]
    stacked = replace(first, scales=_stack_by_group([scaling.scales for scaling in scalings]))
    if any(scaling.offsets is not None for scaling in scalings):
        zeros = torch.zeros_like(first.scales)
        offsets = [zeros if scaling.offsets is None else scaling.offsets for scaling in scalings]
        stacked = replace(stacked, offsets=_stack_by_group(offsets))
    if any(scaling.order is not None for scaling in scalings):
        in_order = torch.arange(first.columns, dtype=torch.int32, device=first.scales.device)
        orders = [in_order if scaling.order is None else scaling.order for scaling in scalings]
        stacked = replace(stacked, order=torch.stack(orders))
    return stacked


def _stack_by_group(factors: Sequence[Tensor]) -> Tensor:
    return torch.stack([matrix.T for matrix in factors]).mT
