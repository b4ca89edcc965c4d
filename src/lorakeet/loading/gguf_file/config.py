"""A GGUF file's metadata, in the words of a config.json."""

import logging
from pathlib import Path
from typing import Any

from gguf import GGMLQuantizationType as Type

from lorakeet.common.errors import quoted
from lorakeet.loading.gguf_file.header import Header, read_header
from lorakeet.loading.gguf_file.names import block_of
from lorakeet.loading.gguf_file.split import read_model_header
from lorakeet.loading.gguf_file.tensors import read_floats
from lorakeet.loading.gguf_file.tokens import Tokens
from lorakeet.models.families import FAMILIES
from lorakeet.models.gguf_metadata import ARCHITECTURES, ROPE_TENSORS, Metadata
from lorakeet.models.options import MAX_HEAD_DIM

log = logging.getLogger(__name__)

MODEL = "model"
PROJECTOR = "mmproj"
PROJECTOR_ARCHITECTURE = "clip"  # Older projectors have no general.type.
ROTATED_WEIGHTS = "prism.hadamard."  # Such a file's activations would have to be rotated too.

SAMPLING = "general.sampling."
SAMPLING_FIELDS = {
    f"{SAMPLING}temp": "temperature",
    f"{SAMPLING}top_k": "top_k",
    f"{SAMPLING}top_p": "top_p",
    f"{SAMPLING}min_p": "min_p",
    f"{SAMPLING}penalty_repeat": "repetition_penalty",
}
SUPPRESSED_TOKENS = "tokenizer.ggml.suppress_tokens"


def is_model(path: Path) -> bool:
    """Whether it is not a projector, an adapter or the like. A damaged file passes, so that loading it says why."""
    try:
        return _kind(read_header(path)) == MODEL
    except (OSError, ValueError):
        return True


def as_config(path: Path) -> dict[str, Any]:
    header = read_model_header(path)
    _check_is_model(header)
    model_type = _model_type(header)
    metadata = _read_metadata(header)
    shapes = {name: entry.shape for name, entry in header.entries.items()}
    return {
        "model_type": model_type,
        **metadata.as_config(shapes),
        "dtype": _dtype(header),
        "eos_token_id": sorted(Tokens(path).end_ids()),
    }


def as_generation_config(path: Path) -> dict[str, Any]:
    """The sampling defaults that the converter copies from a generation_config.json."""
    header = read_header(path)
    stated = [name for name in (*header.fields, *header.long_lists) if name.startswith((SAMPLING, SUPPRESSED_TOKENS))]
    unapplied = [name for name in stated if name not in SAMPLING_FIELDS]
    if unapplied:
        log.warning("The GGUF file has sampling settings that are not applied: %s.", quoted(unapplied))
    return {field: header.fields[name] for name, field in SAMPLING_FIELDS.items() if name in header.fields}


def _kind(header: Header) -> str:
    if header.fields.get("general.architecture") == PROJECTOR_ARCHITECTURE:
        return PROJECTOR
    return str(header.fields.get("general.type", MODEL))


def _check_is_model(header: Header) -> None:
    kind = _kind(header)
    if kind == PROJECTOR:
        raise ValueError("it is an mmproj file, with only the encoders of images and audio; give the model's own GGUF")
    if kind != MODEL:
        raise ValueError(f"its general.type is {quoted(kind)}, so it is not a model")


def _model_type(header: Header) -> str:
    """That of the architecture's first family. The metadata may name a later one."""
    model_types: dict[str, str] = {}
    for family in FAMILIES:
        if family.gguf:
            model_types.setdefault(family.gguf.architecture, family.model_types[0])
    if header.architecture not in model_types:
        raise ValueError(f"its GGUF architecture is {quoted(header.architecture)}; supported: {', '.join(model_types)}")
    return model_types[header.architecture]


def _read_metadata(header: Header) -> Metadata:
    """Reads the fields under the architecture's name."""
    prefix = f"{header.architecture}."
    unsupported = [name for name in header.long_lists if name.startswith(prefix)]
    unsupported += [name for name in header.fields if name.startswith(ROTATED_WEIGHTS)]
    if unsupported:
        raise ValueError(f"its GGUF metadata has {quoted(unsupported)}, which are not supported")

    fields = {name.removeprefix(prefix): value for name, value in header.fields.items() if name.startswith(prefix)}
    fields |= {name: _read_rope_tensor(header, name) for name in ROPE_TENSORS if name in header.entries}
    metadata = ARCHITECTURES.get(header.architecture, Metadata).read(fields)
    _check_layer_count(header, metadata)
    return metadata


def _check_layer_count(header: Header, metadata: Metadata) -> None:
    """The count decides how much work it is to describe the model."""
    blocks_held = {block_of(name) for name in header.entries} - {None}
    if metadata.layer_count > len(blocks_held):
        raise ValueError(f"its block_count is {metadata.block_count}, but it has tensors for {len(blocks_held)}")
    if metadata.layer_count < 1:
        raise ValueError("its nextn_predict_layers leaves it no other layers")


def _read_rope_tensor(header: Header, name: str) -> list[float]:
    entry = header.entries[name]
    if len(entry.shape) != 1 or entry.shape[0] > MAX_HEAD_DIM:
        raise ValueError(f"its {name} has the shape {list(entry.shape)}, which fits no head")
    return read_floats(header.file_of(entry), entry).tolist()


def _dtype(header: Header) -> str:
    types = {entry.type for entry in header.entries.values()}
    if types == {Type.F32}:
        return "float32"
    if Type.F16 in types:
        return "float16"
    return "bfloat16"
