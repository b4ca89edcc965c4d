"""Loads the base model's tokenizer and chat template, from whichever files its format has.

A tokenizer here is one of transformers', which is slow to import and so is imported only where it is used.
"""

import tempfile
from pathlib import Path
from typing import Any

from tokenizers import pre_tokenizers

from lorakeet.loading.config import read_json
from lorakeet.loading.spec import ModelSpec

TEMPLATE_FILE = "chat_template.jinja"

# A GGUF file names its tokenizer's rules for splitting. These are the ones that transformers leaves out.
SPLITS_DIGITS = ("smollm",)
WHOLE_WORDS_FIRST = ("llama3", "llama-v3", "llama-bpe", "tekken")
GGUF_SENTENCEPIECE = "llama"  # GGUF's name for that kind of tokenizer


def load_tokenizer(spec: ModelSpec) -> Any:
    from transformers import LlamaTokenizer

    folder = spec.folder
    if _has_any(folder, "tokenizer.json", "vocab.json"):
        return _from_transformers_files(folder)
    if spec.source.file:
        return _from_gguf(spec.source.file)
    if (folder / "tokenizer.model").exists() and (folder / "tokenizer_config.json").exists():
        return LlamaTokenizer.from_pretrained(folder)
    return _from_mistral_files(folder)


def load_chat_template(tokenizer: Any, spec: ModelSpec) -> str | None:
    if spec.architecture.vision and not (spec.folder / TEMPLATE_FILE).exists():
        # Older processors keep their template apart from the tokenizer's.
        for name in ("chat_template.json", "processor_config.json"):
            template = read_json(spec.folder / name).get("chat_template")
            if template:
                return str(template)
    if not tokenizer.chat_template:
        return None
    return str(tokenizer.get_chat_template())


def _has_any(folder: Path, *names: str) -> bool:
    return any((folder / name).exists() for name in names)


def _from_transformers_files(folder: Path) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if not _has_any(folder, "config.json", "tokenizer_config.json"):  # Nothing names the tokenizer's class.
        return PreTrainedTokenizerFast.from_pretrained(folder)
    # With a tekken.json beside it, transformers would prefer a wrapper that has no fast tokenizer.
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)


def _from_mistral_files(folder: Path) -> Any:
    tekken_file = folder / "tekken.json"
    sentencepiece_files = sorted(folder.glob("tokenizer.model*"))
    if tekken_file.exists():
        tokenizer = _from_tekken(tekken_file)
    elif sentencepiece_files:
        tokenizer = _from_sentencepiece(sentencepiece_files[-1])
    else:
        raise FileNotFoundError(f"there is no tokenizer.json, tokenizer.model or tekken.json in {folder}")
    tokenizer.add_bos_token = True
    return tokenizer


def _from_tekken(file: Path) -> Any:
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    return convert_tekken_tokenizer(str(file))


def _from_sentencepiece(file: Path) -> Any:
    from transformers import LlamaTokenizer

    # transformers does not know names such as tokenizer.model.v3, so it is shown a folder of links.
    with tempfile.TemporaryDirectory() as links:
        Path(links, "tokenizer.model").symlink_to(file)
        template_file = file.parent / TEMPLATE_FILE
        if template_file.exists():
            Path(links, TEMPLATE_FILE).symlink_to(template_file)
        return LlamaTokenizer.from_pretrained(links)


def _from_gguf(file: Path) -> Any:
    from transformers import PreTrainedTokenizerFast

    from lorakeet.loading.gguf_file import read_header

    fields = read_header(file).fields
    if "tokenizer.ggml.model" not in fields:
        raise FileNotFoundError(f"{file.name} holds no tokenizer; put a tokenizer.json beside it")
    tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(file.parent, gguf_file=file.name)
    splitting_rules = fields.get("tokenizer.ggml.pre")
    _apply_splitting_rules(tokenizer.backend_tokenizer, splitting_rules)

    is_sentencepiece = fields["tokenizer.ggml.model"] == GGUF_SENTENCEPIECE
    adds_bos_by_default = is_sentencepiece or splitting_rules in WHOLE_WORDS_FIRST
    tokenizer.add_bos_token = bool(fields.get("tokenizer.ggml.add_bos_token", adds_bos_by_default))
    return tokenizer


def _apply_splitting_rules(backend: Any, rules: str | None) -> None:
    if rules in SPLITS_DIGITS:
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    if rules in WHOLE_WORDS_FIRST:
        backend.model.ignore_merges = True
