"""The names of the files that affect an adapter's output. Clients use them too, so this imports nothing."""

CONFIG = "adapter_config.json"
# Of WEIGHTS, and likewise of NEW_EMBEDDINGS, only the first file that exists is read.
WEIGHTS = (
    "adapter_model.safetensors",
    "adapter_model.bin",
    "adapter_model.pt",
    "adapter_model.tensors",
    "adapters.safetensors",
)
NEW_EMBEDDINGS = ("new_embeddings.safetensors", "new_embeddings.bin")
# These replace the base model's tokenizer, chat template or end tokens.
TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
)
ALL_FILES = (CONFIG, *WEIGHTS, *NEW_EMBEDDINGS, *TEXT_FILES)
