"""How a model or an adapter expects a chat to be written. A format is only data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from lorakeet.common.errors import AdapterError

MAX_ADAPTER_TEMPLATE = 256 << 10  # characters


@dataclass(frozen=True)
class ChatFormat:
    template: str | None  # in Jinja. None if the model has none, and so takes no chats.
    special_tokens: Mapping[str, str]  # the template's variables, such as bos_token
    # The model's template is the operator's choice. An adapter's comes from a tenant, so it runs in the sandbox.
    is_trusted: bool = field(default=True, compare=False)
    replaced_template: str | None = field(default=None, compare=False)  # the model's, if an adapter has its own

    @property
    def templates(self) -> tuple[str, ...]:
        """The templates whose markup the model has learnt."""
        return tuple(template for template in (self.template, self.replaced_template) if template)

    def for_adapter(self, template: str | None, special_tokens: Mapping[str, str]) -> Self:
        """Returns the model's format, with whatever an adapter brings in place of the model's own."""
        adapted = replace(self, special_tokens={**self.special_tokens, **special_tokens})
        if not template or template == self.template:
            return adapted
        if len(template) > MAX_ADAPTER_TEMPLATE:
            raise AdapterError(
                f"its chat template has {len(template)} characters, past the limit of {MAX_ADAPTER_TEMPLATE}"
            )
        return replace(adapted, template=template, is_trusted=False, replaced_template=self.template)
