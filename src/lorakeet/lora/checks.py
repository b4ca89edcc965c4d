"""What an adapter as a whole is refused for, or served with a warning about."""

from collections.abc import Collection, Iterator, Mapping

from lorakeet.common.errors import AdapterError, UnsupportedAdapterError, quoted
from lorakeet.loading.spec import ModelSpec
from lorakeet.lora.config import AdapterConfig
from lorakeet.lora.overrides import Overrides
from lorakeet.lora.weights import LoRALayerWeights
from lorakeet.models.architecture import Architecture

FOUR_BIT_MARKS = ("4bit", "4-bit", "nf4", "gptq", "awq")


def check_invocation(
    config: AdapterConfig, adapted: Collection[str], overrides: Overrides, architecture: Architecture
) -> None:
    """An aLoRA must leave every token before its invocation as the base model computes it."""
    if not config.invocation_tokens:
        return
    outside = [token for token in config.invocation_tokens if token >= overrides.vocab_size]
    if outside:
        raise AdapterError(f"alora_invocation_tokens has {quoted(outside)}, outside the vocabulary")
    if config.use_dora or architecture.embedding.name in adapted:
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
        yield f"{len(idle_tensors)} tensors belong to modules that never run, such as {quoted(min(idle_tensors))}"
    head = spec.architecture.head
    missing = overrides.missing_rows(head, spec.architecture.vocab_size)
    if missing:
        yield f"added ids {quoted(missing)} have no row in {head.name}, so they are never sampled"


def _base_model_warnings(trained_on: str, spec: ModelSpec) -> Iterator[str]:
    """Only the last part of a name is compared, since one model has many owners and folders."""
    trained_name = trained_on.rstrip("/").rpartition("/")[2].lower()
    # The Hub's cache writes a slash in a folder's name as two dashes.
    served_paths = f"/{spec.name}/{spec.folder}/".lower().replace("--", "/")
    if trained_name and f"/{trained_name}/" not in served_paths:
        yield f"it was trained on the base model {quoted(trained_on)}, and is served on {spec.name}"
    if any(mark in trained_name and mark not in served_paths for mark in FOUR_BIT_MARKS):
        yield "it was trained on a 4-bit base (QLoRA), so its output may differ a little from training"
