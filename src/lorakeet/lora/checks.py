"""What an adapter as a whole is refused for, or served with a warning about."""

from collections.abc import Collection, Iterator, Mapping

from lorakeet.common.errors import AdapterError, UnsupportedAdapterError, quoted
from lorakeet.loading.schemes import quantization_method
from lorakeet.loading.spec import ModelSpec
from lorakeet.lora.config import AdapterConfig
from lorakeet.lora.overrides import Overrides
from lorakeet.lora.weights import LoRALayerWeights
from lorakeet.models.architecture import Architecture

FOUR_BIT_MARKS = ("4bit", "4-bit", "nf4")
# What the name of a checkpoint in bitsandbytes' form adds to that of the model that it was rounded from.
BITSANDBYTES_ENDINGS = ("-nf4", "-4bit", "-4-bit", "-bnb", "-unsloth")  # from the last one back

TRAINED_ON_FOUR_BITS = "it was trained on a 4-bit base (QLoRA), so its output may differ a little from training"
TRAINED_ON_NF4 = (
    f"{TRAINED_ON_FOUR_BITS}; serve that checkpoint, or the 16-bit one with --quantize nf4 "
    "(or nf4-double, if it was trained with double quantization)"
)


def check_invocation(
    config: AdapterConfig, adapted: Collection[str], overrides: Overrides, architecture: Architecture
) -> None:
    """An aLoRA must leave every token before its invocation as the base model computes it."""
    if not config.invocation_tokens:
        return
    outside = [token for token in config.invocation_tokens if token >= overrides.vocab_size]
    if outside:
        raise AdapterError(f"alora_invocation_tokens has {quoted(outside)}, outside the vocabulary")
    if config.use_dora or any(table.name in adapted for table in architecture.embeddings):
        raise UnsupportedAdapterError("alora_invocation_tokens cannot go with use_dora or with LoRA on the embedding")
    if not architecture.causal or any(name in architecture.visual_modules for name in adapted):
        raise UnsupportedAdapterError("alora_invocation_tokens needs a causal model, and no LoRA on the image encoder")


def warnings(
    config: AdapterConfig,
    loras: Mapping[str, LoRALayerWeights],
    idle_tensors: Collection[str],
    overrides: Overrides,
    spec: ModelSpec,
) -> Iterator[str]:
    yield from _base_model_warnings(config.base_model, spec)
    without_effect = [name for name, lora in loras.items() if lora.scaling == 0]
    if without_effect:
        yield (
            f"{config.scale_field} gives {len(without_effect)} of its {len(loras)} updates a scale of 0, "
            f"so they change nothing, such as {without_effect[0]}"
        )
    if idle_tensors:
        yield (
            f"{len(idle_tensors)} tensors are not applied, because they belong to modules that never run here, "
            f"such as {quoted(min(idle_tensors))}"
        )
    head = spec.architecture.head
    missing = overrides.missing_rows(head, spec.architecture.vocab_size)
    if missing:
        yield f"added ids {quoted(missing)} have no row in {head.name}, so they are never sampled"


def _base_model_warnings(trained_on: str, spec: ModelSpec) -> Iterator[str]:
    """Only the last part of a name is compared, since one model has many owners and folders."""
    trained_name = trained_on.rstrip("/").rpartition("/")[2].lower()
    # The Hub's cache writes a slash in a folder's name as two dashes.
    served_paths = f"/{spec.name}/{spec.folder}/".lower().replace("--", "/")
    if not trained_name or f"/{trained_name}/" in served_paths:
        return
    scheme = _scheme_in_name(trained_on)
    is_rounded_copy = scheme == "bitsandbytes" and f"/{_unrounded_name(trained_name)}/" in served_paths
    if not is_rounded_copy:
        yield f"it was trained on the base model {quoted(trained_on)}, and is served on {spec.name}"
    if scheme and scheme != quantization_method(spec.quantization):
        yield TRAINED_ON_NF4 if scheme == "bitsandbytes" else TRAINED_ON_FOUR_BITS


def _scheme_in_name(base_model: str) -> str | None:
    owner, _, name = base_model.lower().rstrip("/").rpartition("/")
    for scheme in ("gptq", "awq"):
        if scheme in name:
            return scheme
    if not any(mark in name for mark in FOUR_BIT_MARKS):
        return None
    is_mlx = "mlx" in name or owner == "mlx-community"
    return "mlx" if is_mlx else "bitsandbytes"


def _unrounded_name(name: str) -> str:
    for ending in BITSANDBYTES_ENDINGS:
        name = name.removesuffix(ending)
    return name
