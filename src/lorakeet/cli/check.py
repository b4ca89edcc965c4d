"""`lorakeet adapters check`: reads an adapter as a server would, and says what it found."""

import re
from collections import Counter
from collections.abc import Iterator

from lorakeet.cli.peft_comparison import compare_with_peft
from lorakeet.common.errors import AdapterError, quoted
from lorakeet.common.sizes import exact_size
from lorakeet.loading.spec import ModelSpec
from lorakeet.lora import LoRALayerWeights, LoRAModel
from lorakeet.lora.files import find_files
from lorakeet.models.architecture import Architecture
from lorakeet.models.parts.experts import EXPERTS
from lorakeet.models.sharding import plan_shards
from lorakeet.scheduler.adapters.adapter_dirs import operator_folder
from lorakeet.scheduler.adapters.reader import AdapterReader
from lorakeet.scheduler.text.tokenizer import Tokenizers


def check_adapter(source: str, model: str, dtype: str, against_peft: bool) -> Iterator[str]:
    spec = ModelSpec.from_pretrained(model)
    serving_dtype = spec.serving_dtype(dtype)
    reader = AdapterReader(spec, plan_shards(spec.architecture), serving_dtype, Tokenizers(spec))
    folder = operator_folder(source)
    try:
        parsed = reader.parse(find_files(folder))
        profile, _ = reader.pack(parsed)
    except (AdapterError, OSError) as error:
        raise AdapterError(f"a server would refuse {source}: {error}") from error

    summary = profile.summary
    yield from _describe(parsed.model, spec.architecture)
    yield f"largest rank: {summary.rank}"
    yield f"size: {exact_size(summary.size)} as {serving_dtype}"
    yield f"digest: {summary.digest}"
    for warning in summary.warnings:
        yield f"warning: {warning}"
    if against_peft and parsed.model.classifier:
        raise AdapterError("--against-peft compares the scores of tokens, and a classifier has none")
    if against_peft:
        yield compare_with_peft(spec, folder, parsed, "float32" if dtype == "auto" else dtype)


def _describe(model: LoRAModel, architecture: Architecture) -> Iterator[str]:
    yield "modules:"
    # Modules that differ only in their layer or their expert share a line.
    counts = Counter((re.sub(r"\b\d+\b", "*", name), change) for name, change in _changes(model))
    for (name, change), count in sorted(counts.items()):
        if f".{EXPERTS}." in name:
            all_experts = sum(part.count for part, _ in architecture.mixtures.values())
            yield f"  {name}: {change} ({count} of {all_experts} experts)"
        elif "*" in name:
            yield f"  {name}: {change} ({count} of {len(architecture.layers)} layers)"
        else:
            yield f"  {name}: {change}"
    added_tokens = model.overrides.vocab_size - architecture.vocab_size
    if added_tokens > 0:
        yield f"added tokens: {added_tokens}"
    if added_tokens < 0:
        yield f"dropped token ids: {-added_tokens}"
    if model.classifier:
        yield f"classification head: {quoted(list(model.classifier.labels))}"
    if model.invocation_tokens:
        yield f"aLoRA invocation: {list(model.invocation_tokens)}"


def _changes(model: LoRAModel) -> Iterator[tuple[str, str]]:
    """Each module's name, with each thing that the adapter does to it."""
    for name, lora in model.loras.items():
        yield name, _describe_lora(lora)
    for parameter in model.overrides.parameters:
        yield parameter.module, f"saved {parameter.name or 'vector'}"
    for table, rows in model.overrides.rows.items():
        yield table, f"{len(rows)} token rows"


def _describe_lora(lora: LoRALayerWeights) -> str:
    facts = [f"rank {lora.rank}", f"scale {lora.scaling:.4g}"]
    if lora.magnitude is not None:
        facts.append("DoRA")
    if lora.bias is not None:
        facts.append("bias")
    return ", ".join(facts)
