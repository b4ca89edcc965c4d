"""adapter_config.json, from PEFT or MLX. Each field is applied, known to be redundant, refused, or warned of."""

from collections.abc import Mapping
from typing import Any

from lorakeet.lora.config.adapter_config import AdapterConfig
from lorakeet.lora.config.mlx import MlxConfig
from lorakeet.lora.config.peft import PeftConfig

__all__ = ["AdapterConfig", "parse_config"]


def parse_config(fields: Mapping[str, Any]) -> AdapterConfig:
    is_mlx = "peft_type" not in fields and ("lora_parameters" in fields or "fine_tune_type" in fields)
    if is_mlx:
        return MlxConfig.parse(fields)
    return PeftConfig.parse(fields)
