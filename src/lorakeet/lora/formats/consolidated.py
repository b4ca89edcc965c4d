"""mistral-finetune's lora.safetensors, with its params.json."""

from typing import Any

from pydantic import ValidationError

from lorakeet.common.adapter_files import CONSOLIDATED_CONFIG, CONSOLIDATED_WEIGHTS
from lorakeet.common.errors import AdapterError, quoted
from lorakeet.loading import consolidated
from lorakeet.lora.config import AdapterConfig
from lorakeet.lora.config.trainer_config import NUMBER
from lorakeet.lora.files import Files, parse_json, read_tensors, read_text
from lorakeet.lora.formats.saved import SavedAdapter, deinterleave_heads
from lorakeet.models.architecture import Architecture

KNOWN_LORA_FIELDS = {"scaling", "rank", "dropout", "enable"}


def read_consolidated(files: Files, architecture: Architecture) -> SavedAdapter:
    config = _config(parse_json(CONSOLIDATED_CONFIG, read_text(files, CONSOLIDATED_CONFIG)))
    saved = read_tensors(files, (CONSOLIDATED_WEIGHTS,))
    tensors = {consolidated.tensor_name(name): tensor for name, tensor in saved.items()}
    if len(tensors) < len(saved):
        raise AdapterError(f"{CONSOLIDATED_WEIGHTS} has one tensor under two spellings")
    return SavedAdapter(deinterleave_heads(tensors, architecture), config)


def _config(params: dict[str, Any]) -> AdapterConfig:
    """The rest of the file describes the base model, which the tensors' shapes are checked against."""
    lora = params.get("lora")
    if not isinstance(lora, dict):
        raise AdapterError(f"{CONSOLIDATED_CONFIG} has no lora.scaling, so the adapter's scale is unknown")
    scaling = lora.get("scaling")
    try:
        config = AdapterConfig(fixed_scaling=NUMBER.validate_python(scaling, strict=True), scale_field="lora.scaling")
    except ValidationError as error:
        message = f"lora.scaling in {CONSOLIDATED_CONFIG} must be a finite number, not {quoted(scaling)}"
        raise AdapterError(message) from error
    unknown = sorted(lora.keys() - KNOWN_LORA_FIELDS)
    if unknown:
        config.warnings.append(f"{CONSOLIDATED_CONFIG}'s lora has fields that are not applied: {quoted(unknown)}")
    return config
