"""Gives a tokenizer the tokens that an adapter's other files add to it."""

from typing import Any

import tokenizers

# Tokens by id, each as tokenizer_config.json describes one: its "content", and flags such as "special".
AddedTokens = dict[int, dict[str, Any]]

FLAGS = ("special", "lstrip", "rstrip", "single_word", "normalized")


def add_tokens(backend: tokenizers.Tokenizer, added_tokens: AddedTokens) -> dict[int, int]:
    """Adds the tokens that the backend lacks. Returns the model's id for each backend's id that differs from it."""
    in_order = sorted(added_tokens.items())
    missing: dict[str, tokenizers.AddedToken] = {}
    for _, token in in_order:
        text = token["content"]
        if backend.token_to_id(text) is None:
            flags = {flag: token[flag] for flag in FLAGS if flag in token}
            missing.setdefault(text, tokenizers.AddedToken(text, **flags))
    if missing:
        backend.add_tokens(list(missing.values()))  # at once, because each call rebuilds the matcher of them all

    model_ids = {}
    for model_id, token in in_order:
        backend_id = backend.token_to_id(token["content"])
        if backend_id is not None and backend_id != model_id:
            model_ids[backend_id] = model_id
    return model_ids
