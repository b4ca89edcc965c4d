"""Loads the base model's tokenizer and chat template, from whichever files its format has."""

from pathlib import Path

from lorakeet.common.adapter_files import PROCESSOR_TEMPLATE
from lorakeet.loading.config import read_json
from lorakeet.loading.spec import ModelSpec
from lorakeet.scheduler.text.adapter_settings import default_template
from lorakeet.scheduler.text.formats import sentencepiece_file, tekken_file, transformers_files
from lorakeet.scheduler.text.formats.building import LoadedTokenizer
from lorakeet.scheduler.text.formats.settings import TEMPLATE_FILE


def load_tokenizer(spec: ModelSpec) -> LoadedTokenizer:
    folder = spec.folder
    if _has(folder, "tokenizer.json") or _has(folder, "vocab.json"):
        return transformers_files.load(folder)
    if spec.source.file:
        from lorakeet.scheduler.text.formats import gguf_tokenizer  # The gguf package is slow to import.

        return gguf_tokenizer.load(spec.source.file)
    if _has(folder, "tokenizer.model") and _has(folder, "tokenizer_config.json"):
        return sentencepiece_file.load(folder / "tokenizer.model")
    if _has(folder, "tekken.json"):
        return tekken_file.load(folder / "tekken.json")
    sentencepiece_files = sorted(folder.glob("tokenizer.model*"))
    if not sentencepiece_files:
        raise FileNotFoundError(f"there is no tokenizer.json, tokenizer.model or tekken.json in {folder}")
    return sentencepiece_file.load(sentencepiece_files[-1])


def load_chat_template(tokenizer: LoadedTokenizer, spec: ModelSpec) -> str | None:
    """Older processors keep their template apart from the tokenizer's, and a multimodal model's is the one in use."""
    has_processor = spec.architecture.vision or spec.architecture.unserved_inputs
    if has_processor and not _has(spec.folder, TEMPLATE_FILE):
        return _processor_template(spec.folder) or tokenizer.chat_template or None
    # A text half that was saved on its own may have kept the processor's files.
    return tokenizer.chat_template or _processor_template(spec.folder)


def _processor_template(folder: Path) -> str | None:
    for name in (PROCESSOR_TEMPLATE, "processor_config.json"):
        template = default_template(read_json(folder / name).get("chat_template"))
        if template:
            return template
    return None


def _has(folder: Path, name: str) -> bool:
    return (folder / name).exists()
