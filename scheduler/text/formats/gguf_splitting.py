"""How each pre-tokenizer that a GGUF file can name splits a text into words, as llama.cpp has it."""

from typing import NamedTuple

from lorakeet.scheduler.text.known_regexes import (
    DIGIT,
    MARKED_WORD,
    SPACES,
    SYMBOLS,
    SYMBOLS_AND_SLASHES,
    THREE_DIGITS,
    UNMARKED_SYMBOLS,
    WORD,
    WORD_START,
)


class Rules(NamedTuple):
    patterns: tuple[str, ...]  # Each further splits the words that those before it left.
    whole_words_first: bool = False  # A word that is a token is taken without merging.
    adds_bos: bool = False  # where the file does not say


GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"

CONTRACTION = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
NUMBER = r"\p{N}+"
LLAMA_3 = "|".join((CONTRACTION, WORD, THREE_DIGITS, SYMBOLS, SPACES))
QWEN_2 = "|".join((CONTRACTION, WORD, DIGIT, SYMBOLS, SPACES))
QWEN_35 = "|".join((CONTRACTION, MARKED_WORD, DIGIT, UNMARKED_SYMBOLS, SPACES))
SEED_CODER = "|".join((CONTRACTION, WORD, DIGIT, r" ?[^\s\p{L}\p{N}]+", SPACES))
MINICPM_5 = "|".join((CONTRACTION, WORD, NUMBER, SYMBOLS, SPACES))

# llama.cpp tells capitals from small letters only in ASCII.
CAPITAL = r"[\p{L}\p{M}&&[^a-z]]"
SMALL = r"[\p{L}\p{M}&&[^A-Z]]"
CASED_WORD = f"(?:{WORD_START}{CAPITAL}*{SMALL}+|{WORD_START}{CAPITAL}+{SMALL}*)"
TEKKEN = "|".join((CASED_WORD, DIGIT, SYMBOLS_AND_SLASHES, SPACES))
GPT_4O = "|".join((f"{CASED_WORD}{CONTRACTION}?", THREE_DIGITS, SYMBOLS_AND_SLASHES, SPACES))

BLOOM = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"

# In llama.cpp, a range of characters never matches the white space in it.
DEEPSEEK_CJK = "[\u0800-\u9fa5\uac00-\ud7ff&&\\S]+"
DEEPSEEK_PUNCTUATION = "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3001\u3002]+"
DEEPSEEK_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556"
    "\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
LINE_END = r"[\r\n]"
LAST_SPACES = r"(?<!\s)\s+\z"
DEEPSEEK_CODER = (LINE_END, r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_CJK, DIGIT)
DEEPSEEK_LLM = (LINE_END, rf"\s?[{DEEPSEEK_LETTERS}]+", DEEPSEEK_PUNCTUATION, LAST_SPACES, DEEPSEEK_CJK, NUMBER)
DEEPSEEK_3 = (
    THREE_DIGITS,
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES,
)

NAMES_OF_RULES = {
    Rules((r"[\p{P}$+<=>^~|]+", GPT_2, NUMBER, "[0-9]{3}")): ["default"],
    Rules((r"[\p{P}$+<=>^~|`]+", GPT_2, "[0-9]{3}")): ["falcon"],
    Rules((GPT_2,)): [
        *("gpt-2", "phi-2", "mpt", "olmo", "jais", "gigachat", "a.x-4.0"),
        *("mellum", "exaone4", "trillion", "granite-docling"),
    ],
    Rules((DIGIT, GPT_2)): [
        *("starcoder", "refact", "command-r", "smollm"),
        *("codeshell", "exaone", "minerva-7b", "mellum2"),
    ],
    Rules((LLAMA_3,), whole_words_first=True, adds_bos=True): [
        *("llama3", "llama-v3", "llama-bpe", "falcon3"),
        *("falcon-h1", "midm-2.0", "jina-v5-nano", "lfm2"),
    ],
    Rules((LLAMA_3,)): ["dbrx", "smaug-bpe"],
    Rules((QWEN_2,)): [
        *("qwen2", "deepseek-r1-qwen", "kormo", "f2llmv2", "domyn-edge"),
        *("megrez", "stablelm2", "hunyuan", "solar-open", "grok-2"),
    ],
    Rules((QWEN_35,)): ["qwen35"],
    Rules((SEED_CODER,)): ["seed-coder"],
    Rules((THREE_DIGITS, MINICPM_5), whole_words_first=True): ["minicpm5"],
    Rules((TEKKEN,), whole_words_first=True, adds_bos=True): ["tekken", "pixtral"],
    Rules((GPT_4O,)): ["gpt-4o", "llama4", "kanana2", "talkie", "minimax-m2"],
    Rules((BLOOM,)): ["bloom", "poro-chat", "gpt3-finnish"],
    Rules((BLOOM, DIGIT)): ["viking"],
    Rules(DEEPSEEK_CODER): ["deepseek-coder"],
    Rules(DEEPSEEK_LLM): ["deepseek-llm"],
    Rules(DEEPSEEK_3): ["deepseek-v3", "hunyuan-dense", "joyai-llm"],
}
RULES = {name: rules for rules, names in NAMES_OF_RULES.items() for name in names}

# This names a kind of tokenizer too, which merges whole lines of characters, with SentencePiece's space mark and bytes.
BY_LINES = "gemma4"
LINE_ENDS = r"\n+"
