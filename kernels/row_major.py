"""The plain layout of weights, which the reference and the Triton kernels share.

A matrix stays [outputs, inputs]. Two neighbouring rows of 4-bit values share their bytes, the even row in the low half.
Scales and offsets are [outputs, groups], with those of one group side by side in memory, as a product reads them.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from lorakeet.kernels.interface import Kernels, Weight
from lorakeet.kernels.quantized import Quantized, join_nibbles, pick_nibbles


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
