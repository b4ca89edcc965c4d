"""Reads a model's config from any format, and has the family that it names describe the model."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lorakeet.common.errors import LONGEST_QUOTE, quoted
from lorakeet.common.text_files import read_text_file
from lorakeet.loading import consolidated
from lorakeet.loading.source import Source
from lorakeet.models.architecture import Architecture
from lorakeet.models.config import NEUTRAL_OPTIONS
from lorakeet.models.families import FAMILIES
from lorakeet.models.family import Family
from lorakeet.models.options import Options

# Fields that are read apart from the architecture, and fields that only matter to training or to other programs.
STORAGE_FIELDS = {"model_type", "dtype", "torch_dtype", "quantization_config", "compression_config"}
TRAINING_FIELDS = {
    "use_cache",
    "cache_implementation",
    "_sliding_window_pattern",
    "initializer_range",
    "pretraining_tp",
    "id2label",
    "label2id",
    "auto_map",
}
HARMLESS_ENDINGS = ("_token_id", "_token_index", "_dropout", "_pdrop", "_version", "_name_or_path")


class Outline(Options):
    """The fields that are read before a config's family is known, or whichever it is."""

    architectures: tuple[str, ...] = ()
    text_config: "Outline | None" = None
    quantization_config: Mapping[str, Any] = {}
    compression_config: Mapping[str, Any] = {}


class UnknownFamilyError(ValueError):
    """Its message lists every family that is served."""


class Description(NamedTuple):
    family: Family[Any]
    architecture: Architecture
    unread_options: list[str]


def read_json(path: Path, required: bool = False) -> dict[str, Any]:
    if not required and not path.exists():
        return {}
    try:
        fields = json.loads(read_text_file(path))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path.name} is not a JSON object: {error}") from error
    if not isinstance(fields, dict):
        raise ValueError(f"{path.name} is not a JSON object")
    return fields


def read_config(source: Source) -> dict[str, Any]:
    """The config in the words of a config.json, whatever the format."""
    if source.format == "gguf":
        from lorakeet.loading import gguf_file  # The gguf package is slow to import.

        return gguf_file.as_config(source.path)
    if source.format == "mistral":
        config = consolidated.as_config(read_json(source.folder / "params.json", required=True), source)
        config["eos_token_id"] = read_json(source.folder / "config.json").get("eos_token_id")
        return config

    config = read_json(source.folder / "config.json", required=True)
    older_gptq = read_json(source.folder / "quantize_config.json")
    if older_gptq:
        newer = Outline.read(config).quantization_config
        config["quantization_config"] = {"quant_method": "gptq", **older_gptq, **newer}
    return config


def read_generation_config(source: Source) -> dict[str, Any]:
    """A generation_config.json beside a GGUF file wins over the file's own settings."""
    settings = read_json(source.folder / "generation_config.json")
    if source.format != "gguf":
        return settings
    from lorakeet.loading import gguf_file  # The gguf package is slow to import.

    return gguf_file.as_generation_config(source.path) | settings


def describe(fields: Mapping[str, Any], folder: Path) -> Description:
    class_names = Outline.read(fields).architectures
    family = _family_of(str(fields.get("model_type")), class_names)
    _check_classes(class_names)
    if family.reads_images:
        fields = {**fields, "image_processor": _read_image_processor(folder)}
    config = family.config.read(fields)
    return Description(family, family.describe(config), sorted(_unread_options(config)))


def _family_of(model_type: str, class_names: tuple[str, ...]) -> Family[Any]:
    for family in FAMILIES:
        if model_type in family.model_types:
            return family
    named = quoted(model_type)
    if class_names:
        named += f" ({', '.join(class_names)[:LONGEST_QUOTE]})"
    supported = ", ".join(name for family in FAMILIES for name in family.model_types)
    raise UnknownFamilyError(f"its model_type is {named}; supported: {supported}")


def _check_classes(class_names: tuple[str, ...]) -> None:
    """Any served family's class passes, because converted checkpoints often keep the name of their origin."""
    prefixes = tuple(prefix.lower() for family in FAMILIES for prefix in family.class_prefixes)
    for name in class_names:
        if not name.lower().startswith(prefixes):
            raise ValueError(f"its architecture, {name}, is not supported")


def _read_image_processor(folder: Path) -> dict[str, Any]:
    """Versions of transformers have kept the settings in three places. The newest place wins."""
    processor = read_json(folder / "processor_config.json")
    preprocessor = read_json(folder / "preprocessor_config.json")
    nested = processor.get("image_processor") or {}
    if not isinstance(nested, dict):
        raise ValueError("the image_processor in its processor_config.json is not a JSON object")
    return {**processor, **preprocessor, **nested}


def _unread_options(config: Options) -> Iterator[str]:
    known = STORAGE_FIELDS | TRAINING_FIELDS | NEUTRAL_OPTIONS.keys() | type(config).model_fields.keys()
    for name, value in (config.model_extra or {}).items():
        if value and name not in known and not name.endswith(HARMLESS_ENDINGS):
            yield name
    yield from (name for name in config.unread_fields if getattr(config, name, None))
    for name, value in config:
        if isinstance(value, Options):
            yield from (f"{name}.{inner}" for inner in _unread_options(value))
