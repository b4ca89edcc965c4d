"""llama.cpp's adapters: one GGUF file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from lorakeet.common.errors import AdapterError, UnsupportedAdapterError, first_line, quoted
from lorakeet.loading.gguf_file.conversions import Conversion, conversions
from lorakeet.loading.gguf_file.header import Header, read_header
from lorakeet.loading.gguf_file.names import modules_by_gguf_name
from lorakeet.loading.gguf_file.tensors import read_floats
from lorakeet.lora.config import AdapterConfig
from lorakeet.lora.config.peft import TokenIds
from lorakeet.lora.config.trainer_config import NUMBER
from lorakeet.lora.formats.saved import SavedAdapter, deinterleave_heads
from lorakeet.models.architecture import Architecture
from lorakeet.models.families import FAMILIES
from lorakeet.models.family import Gguf
from lorakeet.models.modules import Module

ALPHA = "adapter.lora.alpha"
INVOCATION = "adapter.alora.invocation_tokens"
KNOWN_FIELDS = {"adapter.type", ALPHA, INVOCATION}
# What follows a module's name in the file, and what PEFT writes there.
LORA_A = ".weight.lora_a"
LORA_B = ".weight.lora_b"
WEIGHT = ".weight"
ENDINGS = {LORA_A: ".lora_A.weight", LORA_B: ".lora_B.weight", WEIGHT: ".weight", ".bias": ".bias"}


def read_gguf(path: Path, architecture: Architecture) -> SavedAdapter:
    try:
        header = read_header(path)
        _check_is_lora(header.fields)
        layout = _layout(header)
        config = _config(header.fields)
        tensors = _read_tensors(path, header, architecture)
    except AdapterError:
        raise
    except (ValueError, RuntimeError) as error:
        raise AdapterError(f"its GGUF file cannot be read: {first_line(error)}") from error
    if layout.interleaved:
        tensors = deinterleave_heads(tensors, architecture)
    return SavedAdapter(tensors, config)


def _check_is_lora(fields: Mapping[str, Any]) -> None:
    kind = fields.get("general.type", "model")
    if kind != "adapter":
        raise AdapterError(f"its GGUF file's general.type is {quoted(kind)}, so it is not an adapter")
    method = fields.get("adapter.type")
    if method != "lora":
        raise UnsupportedAdapterError(f"its adapter.type is {quoted(method)}, and only lora is served")


def _layout(header: Header) -> Gguf:
    layouts = [family.gguf for family in FAMILIES if family.gguf]
    stated = header.fields.get("general.architecture")
    for layout in layouts:
        if layout.architecture == stated:
            return layout
    supported = ", ".join(layout.architecture for layout in layouts)
    raise UnsupportedAdapterError(f"its GGUF architecture is {quoted(stated)}; supported: {supported}")


def _config(fields: Mapping[str, Any]) -> AdapterConfig:
    try:
        alpha = NUMBER.validate_python(fields.get(ALPHA, 0), strict=True)
        invocation = TypeAdapter(TokenIds).validate_python(fields.get(INVOCATION, []), strict=True)
    except ValidationError as error:
        raise AdapterError(f"its {ALPHA} must be a finite number, and its {INVOCATION} a list of ids") from error

    config = AdapterConfig(alpha=alpha, invocation_tokens=tuple(invocation))
    if alpha == 0:
        config.fixed_scaling = 1
        config.warnings.append(f"its {ALPHA} is 0 or absent, so its scale is 1, as in llama.cpp")
    unknown = [name for name in fields if name.startswith("adapter.") and name not in KNOWN_FIELDS]
    if unknown:
        config.warnings.append(f"its GGUF metadata has fields that are not applied: {quoted(unknown)}")
    return config


def _read_tensors(path: Path, header: Header, architecture: Architecture) -> dict[str, Tensor]:
    # Entries may overlap, and so claim far more memory than the file's size.
    if sum(entry.size for entry in header.entries.values()) > path.stat().st_size:
        raise AdapterError("its GGUF file is truncated, or its tensors overlap")
    owners = {
        f"{gguf_name}{ending}": (module_name, ending)
        for gguf_name, module_name in modules_by_gguf_name(header, architecture).items()
        for ending in ENDINGS
    }
    converted = conversions(architecture)

    tensors = {}
    for name, entry in header.entries.items():
        if name not in owners:
            raise AdapterError(f"it has the tensor {quoted(name)}, which belongs to no module of the model")
        module_name, ending = owners[name]
        tensor = read_floats(path, entry)
        if module_name in converted:
            tensor = _undone(tensor, ending, architecture.modules[module_name], converted[module_name])
        tensors[f"{module_name}{ENDINGS[ending]}"] = tensor

    embedding_a = f"{architecture.embedding.name}.lora_A.weight"
    if embedding_a in tensors and tensors[embedding_a].dim() == 2:  # llama.cpp looks its rows up by token.
        tensors[embedding_a] = tensors[embedding_a].T
    return tensors


def _undone(tensor: Tensor, ending: str, module: Module, conversion: Conversion) -> Tensor:
    """A tensor that does not fit its module is left as it is, for the checks to refuse."""
    if ending == LORA_A and tensor.shape[1:] == (module.inputs,):
        return conversion.ordered_columns(tensor)
    if ending == LORA_B and len(tensor) == module.outputs:
        return conversion.ordered_rows(tensor)
    if ending == WEIGHT and tensor.shape == module.weight_shape:
        return conversion.undo(tensor)
    return tensor
