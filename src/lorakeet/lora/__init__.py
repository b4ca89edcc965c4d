"""Reads LoRA adapters and checks them against a base model. The names below are public; the submodules are not."""

from lorakeet.common.errors import AdapterError
from lorakeet.loading.spec import ModelSpec
from lorakeet.lora.model import LoRAModel
from lorakeet.lora.weights import LoRALayerWeights, PackedLoRALayerWeights

__all__ = ["AdapterError", "LoRALayerWeights", "LoRAModel", "ModelSpec", "PackedLoRALayerWeights"]
