"""What an adapter's text files say about its tokenizer, in the several places where trainers save it."""

from collections.abc import Mapping
from typing import Any

from lorakeet.common.adapter_files import CHAT_FORMAT, PROCESSOR_TEMPLATE
from lorakeet.common.errors import quoted
from lorakeet.lora.files import parse_json
from lorakeet.scheduler.text.added_tokens import AddedTokens

TOOL_TEMPLATE = "tool_use"  # transformers' name for the template of a chat that has tools
SPECIAL_TOKEN_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


class AdapterSettings:
    """Reads an adapter's text files, given by name. Any of them may be absent.

    A value of the wrong shape raises whichever built-in error it runs into, such as TypeError or KeyError.
    """

    def __init__(self, texts: Mapping[str, str]) -> None:
        self._texts = texts
        self._config = self._parse("tokenizer_config.json")
        special_tokens_map = self._parse("special_tokens_map.json")
        self._added_token_ids = self._parse("added_tokens.json")
        self.generation_config = self._parse("generation_config.json")
        self.chat_format = self._parse(CHAT_FORMAT)
        self.tokenizer_json = texts.get("tokenizer.json")

        # Both files name special tokens. The config wins, except where it has none.
        set_in_config = {name: value for name, value in self._config.items() if value}
        self._token_fields = special_tokens_map | set_in_config

    def special_tokens(self) -> dict[str, str]:
        """Returns the text of each special token that has a role, by that role."""
        special_tokens = {}
        for role in SPECIAL_TOKEN_ROLES:
            token = self._token_fields.get(role)
            if token:
                special_tokens[role] = _token_text(token)
        return special_tokens

    def added_tokens(self) -> AddedTokens:
        special_texts = self._all_special_texts()
        tokens = {}
        for text, id_ in self._added_token_ids.items():
            tokens[id_] = {"content": text, "special": text in special_texts}
        for id_, token in self._config.get("added_tokens_decoder", {}).items():
            tokens[int(id_)] = token
        return tokens

    def chat_template(self) -> str | None:
        template_file = self._texts.get("chat_template.jinja")
        if template_file:
            return template_file
        of_processor = self._parse(PROCESSOR_TEMPLATE).get("chat_template")
        return default_template(of_processor or self._config.get("chat_template"))

    def tool_template(self) -> str | None:
        if self._texts.get("chat_template.jinja"):
            return None
        return tool_template(self._config.get("chat_template"))

    def _parse(self, name: str) -> dict[str, Any]:
        return parse_json(name, self._texts.get(name, "{}"))

    def _all_special_texts(self) -> set[str]:
        texts = set(self.special_tokens().values())
        # Versions of transformers have two names for the special tokens without a role.
        others = self._token_fields.get("additional_special_tokens") or self._token_fields.get("extra_special_tokens")
        if isinstance(others, dict):  # Multimodal tokenizers give them names, such as image_token.
            others = others.values()
        for token in others or ():
            texts.add(_token_text(token))
        return texts


def default_template(saved: Any) -> str | None:
    return _as_template(_templates_by_name(saved)["default"])


def tool_template(saved: Any) -> str | None:
    return _as_template(_templates_by_name(saved).get(TOOL_TEMPLATE))


def _templates_by_name(saved: Any) -> dict[str, Any]:
    """A `chat_template` field holds one template, or several with names."""
    if isinstance(saved, list):
        return {entry["name"]: entry["template"] for entry in saved}
    return saved if isinstance(saved, dict) else {"default": saved}


def _as_template(template: Any) -> str | None:
    if not isinstance(template, str | None):
        raise TypeError("chat_template is not text")
    return template


def _token_text(token: Any) -> str:
    """A special token is saved as its text, or as an object that holds its text."""
    text = token["content"] if isinstance(token, dict) else token
    if not isinstance(text, str):
        raise TypeError(f"the special token {quoted(token)} is not text")
    return text
