"""A tokenizer in transformers' files. That library is slow to import, and so is imported only where it is used."""

import tempfile
from pathlib import Path
from typing import Any

from lorakeet.scheduler.text.adapter_settings import tool_template
from lorakeet.scheduler.text.formats.building import LoadedTokenizer
from lorakeet.scheduler.text.formats.settings import SETTINGS_FILES, read_tokenizer_file

TEXT_FILES = (
    *SETTINGS_FILES,
    "additional_chat_templates/*.jinja",
    "config.json",
    "merges.txt",
    "tokenizer.json",
    "tokenizer.*.json",
    "vocab.json",
)


def load(folder: Path) -> LoadedTokenizer:
    # transformers reads only plain UTF-8, so it is shown copies in that.
    with tempfile.TemporaryDirectory() as copies:
        _copy_as_utf8(folder, Path(copies))
        tokenizer = _from_pretrained(Path(copies))
    special_tokens = {role: token for role, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    template = str(tokenizer.get_chat_template()) if tokenizer.chat_template else None
    return LoadedTokenizer(
        tokenizer.backend_tokenizer, special_tokens, template, tool_template(tokenizer.chat_template)
    )


def _copy_as_utf8(folder: Path, destination: Path) -> None:
    for pattern in TEXT_FILES:
        for file in folder.glob(pattern):
            copy = destination / file.relative_to(folder)
            copy.parent.mkdir(exist_ok=True)
            copy.write_bytes(read_tokenizer_file(file).encode())


def _from_pretrained(folder: Path) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    names_its_class = (folder / "config.json").exists() or (folder / "tokenizer_config.json").exists()
    if not names_its_class:
        return PreTrainedTokenizerFast.from_pretrained(folder)
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
