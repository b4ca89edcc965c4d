"""The files beside a model's vocabulary that name its special tokens and hold its chat template."""

from pathlib import Path

from lorakeet.common.text_files import read_text_file
from lorakeet.scheduler.text.adapter_settings import AdapterSettings

TEMPLATE_FILE = "chat_template.jinja"
SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", TEMPLATE_FILE)


def read_settings(folder: Path) -> AdapterSettings:
    """A model keeps these settings in the same files as an adapter does."""
    files = [folder / name for name in SETTINGS_FILES]
    return AdapterSettings({file.name: read_tokenizer_file(file) for file in files if file.exists()})


def read_tokenizer_file(file: Path) -> str:
    try:
        return read_text_file(file)
    except UnicodeDecodeError as error:
        raise ValueError(f"{file.name} is not Unicode text: {error}") from error
