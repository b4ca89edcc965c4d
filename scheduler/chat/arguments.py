"""A chat's own variables for its template, which transformers takes as keyword arguments."""

from typing import Any

from lorakeet.common.errors import InvalidArgumentError
from lorakeet.scheduler.chat.json_fields import parse_object

# transformers reads these itself, so they would change the rendering or the encoding and never reach the template.
RESERVED_NAMES = frozenset(
    {
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "conversation",
        "conversations",
        "max_length",
        "messages",
        "padding",
        "return_assistant_tokens_mask",
        "return_dict",
        "return_tensors",
        "sanitize_control_tokens",
        "tokenize",
        "tokenizer_kwargs",
        "truncation",
    }
)


def parse_arguments(text: str) -> dict[str, Any]:
    if not text:
        return {}
    arguments = parse_object(text, "chat.template_arguments")
    reserved = arguments.keys() & RESERVED_NAMES
    if reserved:
        raise InvalidArgumentError(f"chat.template_arguments may not set {min(reserved)}, which the server sets")
    return arguments
