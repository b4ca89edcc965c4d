"""One module's low-rank update. Tensors keep PEFT's orientation: A is [rank, in] and B is [out, rank]."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from lorakeet.lora.config import AdapterConfig


@dataclass(eq=False)
class LoRALayerWeights:
    """Adds scaling * (B A x + bias) to a module's output."""

    module_name: str
    rank: int
    lora_alpha: float
    lora_a: Tensor
    lora_b: Tensor
    scaling: float
    bias: Tensor | None = None  # [out]
    embeddings_tensor: Tensor | None = None  # [added tokens, hidden]
    magnitude: Tensor | None = None  # [out], for DoRA

    @classmethod
    def from_config(
        cls,
        module_name: str,
        config: Mapping[str, Any],
        lora_a: Tensor,
        lora_b: Tensor,
        *,
        bias: Tensor | None = None,
        embeddings_tensor: Tensor | None = None,
    ) -> Self:
        """Takes alpha and the scaling from the contents of an adapter_config.json."""
        rank = len(lora_a)
        alpha, scaling = AdapterConfig.parse(config).scalings({module_name: rank})[module_name]
        return cls(module_name, rank, alpha, lora_a, lora_b, scaling, bias, embeddings_tensor)

    @classmethod
    def create_dummy_lora_weights(
        cls,
        module_name: str,
        input_dim: int,
        output_dim: int,
        rank: int,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str = "cpu",
    ) -> Self:
        """Zeros, which change no output: for warming up."""
        lora_a = torch.zeros(rank, input_dim, dtype=dtype, device=device)
        return cls(module_name, rank, rank, lora_a, lora_a.new_zeros(output_dim, rank), 1.0)

    @property
    def input_dim(self) -> int:
        return self.lora_a.shape[1]

    @property
    def output_dim(self) -> int:
        return self.lora_b.shape[0]

    @property
    def extra_vocab_size(self) -> int:
        return 0 if self.embeddings_tensor is None else len(self.embeddings_tensor)

    @property
    def is_packed(self) -> bool:
        return False

    def optimize(self) -> Self:
        """Folds the scaling into B and the bias. It makes new tensors, because a clone may share the old ones."""
        if self.scaling != 1:
            self.lora_b = self.lora_b * self.scaling
            self.bias = None if self.bias is None else self.bias * self.scaling
            self.scaling = 1.0
        return self


@dataclass(eq=False)
class PackedLoRALayerWeights:
    """The parts of a fused layer, such as q, k and v. A part may be absent, and ranks may differ."""

    parts: tuple[LoRALayerWeights | None, ...]

    @classmethod
    def pack(cls, loras: Sequence[LoRALayerWeights | None]) -> Self:
        present = [lora for lora in loras if lora]
        if len(widths := {lora.input_dim for lora in present}) != 1:
            raise ValueError(f"the parts of a fused layer need one input size, and these have {sorted(widths)}")
        return cls(tuple(lora and replace(lora) for lora in loras))

    @property
    def rank(self) -> int:
        return max(part.rank for part in self.parts if part)

    @property
    def input_dim(self) -> int:
        return next(part.input_dim for part in self.parts if part)

    @property
    def is_packed(self) -> bool:
        return True

    def optimize(self) -> Self:
        for part in filter(None, self.parts):
            part.optimize()
        return self
