"""Bounds how many characters the steps of a tokenizer.json can write for each one that they read."""

import base64
from typing import Any

Step = dict[str, Any]

# Steps that any tokenizer may have once, by their kind, and the most that a repetition can grow a text.
STANDARD_KINDS = {
    "NFC": "canonical",
    "NFD": "canonical",
    "NFKC": "compatible",
    "NFKD": "compatible",
    "Lowercase": "lowercase",
    "BertNormalizer": "bert",
    "ByteLevel": "bytes",
}
REPEATED_GROWTH = {"canonical": 4, "compatible": 18, "lowercase": 2, "bert": 4, "bytes": 8}

SPACING_STEPS = ("Metaspace", "WordPiece", "BPEDecoder", "CTC")  # They can put a space beside every character.
TRIE_SIZE_BYTES = 4  # at the start of a precompiled map, whose replacements follow its trie


def worst_growth(steps: list[Step]) -> float:
    """Steps multiply, except that a replacement builds on another only if it reads what that one wrote."""
    growth_of_any = 1.0
    growth_of: dict[str, float] = {}  # for the characters that replacements have written
    seen_kinds: set[str] = set()
    for step in steps:
        pattern = step.get("pattern", {}).get("String")
        if step["type"] == "Replace" and pattern:
            read = max(growth_of.get(character, growth_of_any) for character in set(pattern))
            written = read * len(step["content"]) / len(pattern)
            for character in set(step["content"]):
                growth_of[character] = max(written, growth_of.get(character, growth_of_any))
        else:
            growth_of_any = max([growth_of_any, *growth_of.values()]) * _growth_of_step(step, seen_kinds)
            growth_of.clear()
    return max([growth_of_any, *growth_of.values()])


def _growth_of_step(step: Step, seen_kinds: set[str]) -> int:
    step_type = step["type"]
    if step_type in STANDARD_KINDS:
        kind = STANDARD_KINDS[step_type]
        if kind in seen_kinds:
            return REPEATED_GROWTH[kind]
        seen_kinds.add(kind)
        return 1
    if step_type == "Replace":  # Its pattern may match between any two characters.
        return 1 + len(step["content"])
    if step_type == "Prepend":  # It acts after every added token.
        return 1 + len(step["prepend"])
    if step_type == "Precompiled":
        return _longest_replacement(base64.b64decode(step["precompiled_charsmap"]))
    if step_type in SPACING_STEPS:
        return 2
    return 1


def _longest_replacement(charsmap: bytes) -> int:
    trie_size = int.from_bytes(charsmap[:TRIE_SIZE_BYTES], "little")
    trie_end = TRIE_SIZE_BYTES + trie_size - trie_size % 4  # It is read in whole words.
    replacements = charsmap[trie_end:].decode(errors="replace").split("\0")
    return max(1, *map(len, replacements))
