"""The tile sizes with which the kernels are launched."""

from dataclasses import dataclass, field

from lorakeet.kernels.gpu.attention import TileSizes as AttentionSizes
from lorakeet.kernels.gpu.lora import TileSizes as LoraSizes
from lorakeet.kernels.gpu.quantized import TileSizes as QuantizedSizes


@dataclass(frozen=True)
class Tuning:
    lora: LoraSizes = field(default_factory=LoraSizes)
    attention: AttentionSizes = field(default_factory=AttentionSizes)
    quantized: QuantizedSizes = field(default_factory=QuantizedSizes)
