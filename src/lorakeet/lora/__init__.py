"""Reads LoRA adapters and checks them against a base model. The names below are public; the submodules are not."""

from lorakeet.errors import AdapterError
from lorakeet.lora.model import LoRAModel
from lorakeet.lora.weights import LoRALayerWeights, PackedLoRALayerWeights
from lorakeet.spec import ModelSpec

__all__ = ["AdapterError", "LoRALayerWeights", "LoRAModel", "ModelSpec", "PackedLoRALayerWeights"]
