"""What a tensor's key means, however the tool that saved it spelled it."""

from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from lorakeet.common.errors import AdapterError, quoted
from lorakeet.models.names import HEAD, WRAPPERS, module_name

MAX_KEY_LENGTH = 500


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


# The first segment of a key that is one of these ends the module's path, and gives the tensor's role.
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
TRANSPOSED_MARKERS = {"lora_a", "lora_b"}  # MLX's
OTHER_NAMES = {module_name("unembed_tokens"): HEAD}  # Tinker's
SKIPPED_SEGMENTS = {*WRAPPERS, "token_adapter"}


class Key(NamedTuple):
    module: str  # as the architecture names it
    role: Role
    parameter: str  # "weight" or "bias"
    path: str  # the module as PEFT's patterns saw it
    transposed: bool


@lru_cache(maxsize=1 << 14)  # Adapters of one model share their keys.
def parse_key(key: str) -> Key:
    """A key is a module's path, a marker, perhaps the adapter's name, and perhaps "weight" or "bias"."""
    segments = [segment for segment in key.split(".") if segment not in SKIPPED_SEGMENTS]
    marker_at = next((index for index, segment in enumerate(segments) if segment in MARKERS), None)
    if marker_at is None or len(key) > MAX_KEY_LENGTH:
        raise _not_lora(key)

    marker = segments[marker_at]
    parameter = "bias" if segments[-1] == "bias" else "weight"
    role = MARKERS[marker]
    if role is Role.B and parameter == "bias":
        role = Role.LORA_BIAS
    if not _has_valid_ending(role, parameter, segments[marker_at + 1 :]):
        raise _not_lora(key)

    path = ".".join(segments[:marker_at]).removeprefix("base_model.model.")
    module = module_name(path)
    return Key(OTHER_NAMES.get(module, module), role, parameter, path, transposed=marker in TRANSPOSED_MARKERS)


def _has_valid_ending(role: Role, parameter: str, ending: list[str]) -> bool:
    if role is Role.TRAINING:
        return True
    if parameter == "bias" and role in (Role.A, Role.MAGNITUDE, Role.TOKEN_ROWS):
        return False
    adapter_names = ending[:-1] if ending[-1:] == [parameter] else ending
    if role in (Role.BASE, Role.BARE):
        return not adapter_names
    return len(adapter_names) <= 1


def _not_lora(key: str) -> AdapterError:
    return AdapterError(f"the tensor {quoted(key)} is not part of any LoRA form")
