"""One module's low-rank update. Tensors keep PEFT's orientation: A is [rank, in] and B is [out, rank]."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from lorakeet.lora.config import parse_config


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
    norm_factor: float = 1  # Internal. DoRA's norm takes the update times this.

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
        scale = parse_config(config).scales({module_name: rank})[module_name]
        return cls(module_name, rank, scale.alpha, lora_a, lora_b, scale.scaling, bias, embeddings_tensor)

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
        lora_b = torch.zeros(output_dim, rank, dtype=dtype, device=device)
        return cls(module_name, rank, lora_alpha=rank, lora_a=lora_a, lora_b=lora_b, scaling=1.0)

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
        if self.scaling == 1:
            return self
        self.lora_b = self.lora_b * self.scaling
        if self.bias is not None:
            self.bias = self.bias * self.scaling
        self.scaling = 1.0
        return self


@dataclass(eq=False)
class PackedLoRALayerWeights:
    """The parts of a fused layer, such as q, k and v. A part may be absent, and ranks may differ."""

    parts: tuple[LoRALayerWeights | None, ...]

    @classmethod
    def pack(cls, loras: Sequence[LoRALayerWeights | None]) -> Self:
        """The parts are copies that share their tensors, so `optimize` leaves `loras` as they are."""
        input_sizes = {lora.input_dim for lora in loras if lora}
        if len(input_sizes) != 1:
            raise ValueError(f"the parts of a fused layer need one input size, and these have {sorted(input_sizes)}")
        return cls(tuple(replace(lora) if lora else None for lora in loras))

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
