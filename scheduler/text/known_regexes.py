"""The regexes with which published tokenizers split words, as their tokenizer.json spells them. All are safe to run.

An adapter may have one that its model lacks. Versions of transformers replace Qwen3.5's by Qwen2's as they load it, or
correct Mistral's, and the trainer saves the result. A GGUF model has llama.cpp's spelling of its own.
"""

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
WORD_START = r"[^\r\n\p{L}\p{N}]?"
WORD = WORD_START + r"\p{L}+"
MARKED_WORD = WORD_START + r"[\p{L}\p{M}]+"
CAPITAL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
SMALL = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED_WORDS = (f"{WORD_START}{CAPITAL}*{SMALL}+", f"{WORD_START}{CAPITAL}+{SMALL}*")
DIGIT = r"\p{N}"
THREE_DIGITS = r"\p{N}{1,3}"
SYMBOLS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
UNMARKED_SYMBOLS = r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
SYMBOLS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

ALTERNATIVES = (
    (CONTRACTION, WORD, THREE_DIGITS, SYMBOLS, SPACES),  # Llama 3
    (CONTRACTION, WORD, DIGIT, SYMBOLS, SPACES),  # Qwen2
    (CONTRACTION, MARKED_WORD, DIGIT, UNMARKED_SYMBOLS, SPACES),  # Qwen3.5
    (*CASED_WORDS, DIGIT, SYMBOLS_AND_SLASHES, SPACES),  # Tekken
    (*(f"{word}{CONTRACTION}?" for word in CASED_WORDS), THREE_DIGITS, SYMBOLS_AND_SLASHES, SPACES),  # GPT-4o
)

KNOWN_REGEXES = frozenset("|".join(alternatives) for alternatives in ALTERNATIVES)
