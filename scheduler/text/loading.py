"""The base model's tokenizer and chat template, from whichever files its format has."""

import tempfile
from pathlib import Path
from typing import Any

from tokenizers import pre_tokenizers

from lorakeet.loading.config import read_json
from lorakeet.loading.spec import ModelSpec

# GGUF names a tokenizer's rules for splitting. These are the ones that transformers leaves out.
SPLITS_DIGITS = ("smollm",)
WHOLE_WORDS_FIRST = ("llama3", "llama-v3", "llama-bpe", "tekken")


def load_tokenizer(spec: ModelSpec) -> Any:
    from transformers import AutoTokenizer, LlamaTokenizer, PreTrainedTokenizerFast

    folder = spec.folder
    if any((folder / name).exists() for name in ("tokenizer.json", "vocab.json")):
        if not (folder / "config.json").exists() and not (folder / "tokenizer_config.json").exists():
            return PreTrainedTokenizerFast.from_pretrained(folder)
        # With a tekken.json beside it, transformers would prefer a wrapper that has no fast tokenizer.
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, mistral_format=False)
    if spec.source.file:
        return _from_gguf(spec.source.file)
    if (folder / "tokenizer.model").exists() and (folder / "tokenizer_config.json").exists():
        return LlamaTokenizer.from_pretrained(folder)
    tokenizer = _from_mistral_files(folder)
    tokenizer.add_bos_token = True
    return tokenizer


def chat_template(tokenizer: Any, spec: ModelSpec) -> str | None:
    """Older processors keep theirs apart from the tokenizer's."""
    if spec.vision and not (spec.folder / "chat_template.jinja").exists():
        for name in ("chat_template.json", "processor_config.json"):
            if template := read_json(spec.folder / name).get("chat_template"):
                return str(template)
    return tokenizer.get_chat_template() if tokenizer.chat_template else None


def _from_mistral_files(folder: Path) -> Any:
    from transformers import LlamaTokenizer

    if (tekken := folder / "tekken.json").exists():
        from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

        return convert_tekken_tokenizer(str(tekken))
    if not (models := sorted(folder.glob("tokenizer.model*"))):
        raise FileNotFoundError(f"there is no tokenizer.json, tokenizer.model or tekken.json in {folder}")
    with tempfile.TemporaryDirectory() as plain:  # transformers does not know names such as tokenizer.model.v3.
        Path(plain, "tokenizer.model").symlink_to(models[-1])
        for template in folder.glob("chat_template.jinja"):
            Path(plain, template.name).symlink_to(template)
        return LlamaTokenizer.from_pretrained(plain)


def _from_gguf(file: Path) -> Any:
    from transformers import PreTrainedTokenizerFast

    from lorakeet.loading.gguf_file import read_header

    fields = read_header(file).fields
    if "tokenizer.ggml.model" not in fields:
        raise FileNotFoundError(f"{file.name} holds no tokenizer; put a tokenizer.json beside it")
    tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(file.parent, gguf_file=file.name)
    backend, rules = tokenizer.backend_tokenizer, fields.get("tokenizer.ggml.pre")
    if rules in SPLITS_DIGITS:
        digits = pre_tokenizers.Digits(individual_digits=True)
        backend.pre_tokenizer = pre_tokenizers.Sequence([digits, pre_tokenizers.ByteLevel(add_prefix_space=False)])
    if rules in WHOLE_WORDS_FIRST:
        backend.model.ignore_merges = True
    spm = fields["tokenizer.ggml.model"] == "llama"
    tokenizer.add_bos_token = bool(fields.get("tokenizer.ggml.add_bos_token", spm or rules in WHOLE_WORDS_FIRST))
    return tokenizer
