"""What a tensor's key means, however the tool that saved it spelled it."""

from collections.abc import Iterable
from enum import Enum
from functools import lru_cache
from typing import NamedTuple

from lorakeet.common.errors import AdapterError, quoted
from lorakeet.models.architecture import Architecture
from lorakeet.models.modules import Kind
from lorakeet.models.names import DECODER, EMBEDDING, HEAD, LAYERS, WRAPPERS, module_name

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


WHOLE_ROLES = (Role.BASE, Role.SAVED, Role.BARE)  # The tensor takes the place of one of the base model's.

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
BLOCK_MARKERS = {"modules_to_save", "original_module"}  # These may follow a block that has modules inside.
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


def regular_key(key: str, architecture: Architecture) -> str:
    """Respells the two kinds of key whose marker does not follow their module's path.

    A bare vector's key has no marker, and PEFT puts a saved block's marker before the names of the modules inside.
    """
    segments = key.split(".")
    if BLOCK_MARKERS.isdisjoint(segments):
        return f"{key}.weight" if _is_vector(module_name(key), architecture) else key

    marker_at = next(index for index, segment in enumerate(segments) if segment in BLOCK_MARKERS)
    block = segments[:marker_at]
    marker = segments[marker_at]
    readings = [segments[marker_at + 1 :]]
    if MARKERS[marker] is Role.SAVED:  # The adapter's name may come first.
        readings.append(segments[marker_at + 2 :])
    for inside in readings:
        name = module_name(".".join([*block, *inside]))
        if _is_vector(name, architecture):
            return ".".join([*block, *inside, marker])
        if name.rpartition(".")[0] in architecture.modules or architecture.never_runs(name):
            return ".".join([*block, *inside[:-1], marker, *inside[-1:]])
    return key


def decoder_path(keys: Iterable[Key]) -> str:
    """What an adapter's trainer called the decoder, such as "model" or "model.language_model". It may be empty."""
    for key in keys:
        if key.module.startswith((LAYERS, EMBEDDING)):
            first_inside = key.module.split(".")[1]
            return key.path.partition(first_inside)[0].removesuffix(".")
    return DECODER


def path_under(decoder: str, name: str) -> str:
    """The path of a module or a tensor where the decoder has that path. The head stays outside it."""
    if not name.startswith(f"{DECODER}."):
        return name
    return f"{decoder}{name.removeprefix(DECODER)}".removeprefix(".")


def _is_vector(name: str, architecture: Architecture) -> bool:
    module = architecture.modules.get(name)
    return module is not None and module.kind is Kind.VECTOR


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
