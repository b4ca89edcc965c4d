"""How a model or an adapter expects a chat to be written, and how it writes its replies. A format is only data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from lorakeet.common.errors import AdapterError
from lorakeet.scheduler.chat.messages import Conversation
from lorakeet.scheduler.chat.overrides import AUTO, Overrides
from lorakeet.scheduler.chat.thinking import Thinking, recognise_thinking

MAX_ADAPTER_TEMPLATE = 256 << 10  # characters


@dataclass(frozen=True)
class ChatFormat:
    template: str | None  # in Jinja. None if the model has none, and so takes no chats.
    special_tokens: Mapping[str, str]  # the template's variables, such as bos_token
    tool_template: str | None = None  # one that is named tool_use, and takes the other's place if there are tools
    overrides: Overrides = field(default_factory=Overrides)
    # The model's template is the operator's choice. An adapter's comes from a tenant, so it runs in the sandbox.
    is_trusted: bool = field(default=True, compare=False)
    replaced_template: str | None = field(default=None, compare=False)  # the model's, if an adapter has its own

    @property
    def templates(self) -> tuple[str, ...]:
        """The templates whose markup the model has learnt."""
        return tuple(template for template in (self.template, self.tool_template, self.replaced_template) if template)

    @cached_property
    def thinking(self) -> Thinking | None:
        if self.overrides.thinking == AUTO:
            return recognise_thinking(self.template or "")
        return self.overrides.thinking

    def of(self, conversation: Conversation) -> Self:
        """Returns the format with the one template that writes this chat."""
        if conversation.tools and self.tool_template:
            return replace(self, template=self.tool_template, tool_template=None)
        return self

    def for_adapter(
        self,
        template: str | None,
        special_tokens: Mapping[str, str],
        tool_template: str | None = None,
        format_file: dict[str, Any] | None = None,
    ) -> Self:
        """Returns the model's format, with whatever an adapter brings in place of the model's own."""
        adapted = replace(self, special_tokens={**self.special_tokens, **special_tokens})
        has_own_template = template not in (None, "", self.template) or tool_template not in (None, self.tool_template)
        if has_own_template:
            _check_length(template)
            _check_length(tool_template)
            adapted = replace(
                adapted,
                template=template,
                tool_template=tool_template,
                overrides=Overrides(),  # The operator's are about the model's template.
                is_trusted=False,
                replaced_template=self.template,
            )
        return replace(adapted, overrides=adapted.overrides.with_file(format_file or {}))


def _check_length(template: str | None) -> None:
    if template and len(template) > MAX_ADAPTER_TEMPLATE:
        raise AdapterError(
            f"its chat template has {len(template)} characters, past the limit of {MAX_ADAPTER_TEMPLATE}"
        )
