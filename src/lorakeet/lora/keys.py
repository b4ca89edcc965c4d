"""What a tensor's key means, however the tool that saved it spelled it."""

from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from lorakeet.common.errors import AdapterError, UnsupportedAdapterError, quoted
from lorakeet.loading.spec import WRAPPERS, module_name

CLASSIFIERS = {"score", "classifier", "qa_outputs", "v_head"}


class Role(Enum):
    A = "lora_A"
    B = "lora_B"
    LORA_BIAS = "lora_B.bias"
    MAGNITUDE = "lora_magnitude_vector"
    TOKEN_ROWS = "trainable_tokens_delta"
    BASE = "base_layer"  # a copy of the base model's parameter, perhaps changed
    SAVED = "modules_to_save"  # the adapter's own version of a parameter
    BARE = "parameter"  # one of those two: the config says which
    TRAINING = "training"  # state that inference never reads


MARKERS = {
    "lora_A": Role.A,
    "lora_embedding_A": Role.A,
    "lora_a": Role.A,
    "lora_B": Role.B,
    "lora_embedding_B": Role.B,
    "lora_b": Role.B,
    "lora_magnitude_vector": Role.MAGNITUDE,
    "m": Role.MAGNITUDE,
    "trainable_tokens_delta": Role.TOKEN_ROWS,
    "base_layer": Role.BASE,
    "original_module": Role.BASE,
    "modules_to_save": Role.SAVED,
    "weight": Role.BARE,
    "bias": Role.BARE,
    "lora_velora_embed": Role.TRAINING,
    "lora_monteclora_sampler": Role.TRAINING,
}


class Key(NamedTuple):
    module: str  # as the spec names it
    role: Role
    parameter: str  # "weight" or "bias"
    path: str  # the module as PEFT's patterns saw it
    transposed: bool  # as MLX stores A and B


@lru_cache(maxsize=1 << 14)  # Adapters of one model share their keys.
def parse_key(key: str) -> Key:
    segments = [segment for segment in key.split(".") if segment not in WRAPPERS and segment != "token_adapter"]
    at = next((index for index, segment in enumerate(segments) if segment in MARKERS), None)
    if at is None or len(key) > 500:
        raise AdapterError(f"the tensor {quoted(key)} is not part of any LoRA form")
    marker, rest = segments[at], segments[at + 1 :]
    role, parameter = MARKERS[marker], "bias" if segments[-1] == "bias" else "weight"
    # What follows the marker can only be the adapter's name, and then the parameter's.
    names = rest[:-1] if rest[-1:] == [parameter] else rest
    if role is Role.B and parameter == "bias":
        role = Role.LORA_BIAS
    stray_bias = parameter == "bias" and role in (Role.A, Role.MAGNITUDE, Role.TOKEN_ROWS)
    if role is not Role.TRAINING and (stray_bias or len(names) > (role not in (Role.BASE, Role.BARE))):
        raise AdapterError(f"the tensor {quoted(key)} is not part of any LoRA form")
    if CLASSIFIERS.intersection(segments[:at]):
        raise UnsupportedAdapterError(f"{quoted(key)} belongs to a classification head, which is not served")
    if "experts" in segments[:at]:
        raise UnsupportedAdapterError(f"{quoted(key)} adapts expert weights, and this model is dense")
    path = ".".join(segments[:at]).removeprefix("base_model.model.")
    return Key(module_name(path), role, parameter, path, marker in ("lora_a", "lora_b"))
