"""Which of a folder's files affect an adapter's output. Clients use this too, so it imports nothing slow."""

from collections.abc import Collection
from pathlib import Path

from lorakeet.common.errors import AdapterError, quoted

# PEFT's format and MLX's. Of each group of alternatives, the first that exists is read.
CONFIG = "adapter_config.json"
WEIGHTS = (
    "adapter_model.safetensors",
    "adapter_model.bin",
    "adapter_model.pt",
    "adapter_model.tensors",
    "adapters.safetensors",
)
NEW_EMBEDDINGS = ("new_embeddings.safetensors", "new_embeddings.bin")
FULLY_TRAINED = ("non_lora_trainables.safetensors", "non_lora_trainables.bin")
MODEL_CONFIG = "config.json"  # Only a classifier's is read, for its labels.

# mistral-finetune's format.
CONSOLIDATED_WEIGHTS = "lora.safetensors"
CONSOLIDATED_CONFIG = "params.json"

# llama.cpp's format is one file of any name, which is stored under this one.
GGUF = "adapter.gguf"

PROCESSOR_TEMPLATE = "chat_template.json"  # where older multimodal processors keep theirs
CHAT_FORMAT = "chat_format.json"  # Lorakeet's own, which names the formats of tool calls and reasoning
TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    PROCESSOR_TEMPLATE,
    "generation_config.json",
    CHAT_FORMAT,
)

# sentence-transformers' files. A stored adapter has no subfolders, so one of them is renamed.
MODULES = "modules.json"
POOLING_CONFIG = "1_Pooling/config.json"
STORED_POOLING_CONFIG = "1_Pooling.config.json"

FIXED_NAMES = (
    CONFIG,
    *WEIGHTS,
    *NEW_EMBEDDINGS,
    *FULLY_TRAINED,
    MODEL_CONFIG,
    CONSOLIDATED_WEIGHTS,
    CONSOLIDATED_CONFIG,
    *TEXT_FILES,
    MODULES,
    POOLING_CONFIG,
)


def list_names(folder: Path) -> set[str]:
    """The folder's entries, with the one file that is looked for in a subfolder."""
    names = {entry.name for entry in folder.iterdir()}
    if (folder / POOLING_CONFIG).exists():
        names.add(POOLING_CONFIG)
    return names


def select_files(names: Collection[str]) -> dict[str, str]:
    """Picks the files that are read. It maps the name that each is stored under to the name that it was given.

    The stored names are all from this module, so a caller's name never becomes a path.
    """
    selected = _weights_and_config(names)
    selected |= {name: name for name in (*TEXT_FILES, MODULES) if name in names}
    for name in (STORED_POOLING_CONFIG, POOLING_CONFIG):
        if name in names:
            selected[STORED_POOLING_CONFIG] = name
    return selected


def _weights_and_config(names: Collection[str]) -> dict[str, str]:
    """A trainer may leave a merged GGUF model beside its adapter, so that format comes last."""
    if not any(name in names for name in WEIGHTS):
        if CONSOLIDATED_WEIGHTS in names:
            return _first_of_each(names, (CONSOLIDATED_WEIGHTS,), (CONSOLIDATED_CONFIG,))
        gguf_files = sorted(name for name in names if name.lower().endswith(".gguf") and not name.startswith("."))
        if len(gguf_files) > 1:
            raise AdapterError(
                f"it has several GGUF files, {quoted(gguf_files)}; put the adapter in a folder of its own"
            )
        if gguf_files:
            return {GGUF: gguf_files[0]}
    selected = _first_of_each(names, (CONFIG,), WEIGHTS, NEW_EMBEDDINGS, FULLY_TRAINED)
    if CONFIG in selected:
        selected |= _first_of_each(names, (MODEL_CONFIG,))
    return selected


def _first_of_each(names: Collection[str], *groups: tuple[str, ...]) -> dict[str, str]:
    selected = {}
    for alternatives in groups:
        present = [name for name in alternatives if name in names]
        if present:
            selected[present[0]] = present[0]
    return selected
