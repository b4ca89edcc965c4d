"""The tags in which models think before they answer."""

from typing import NamedTuple

from lorakeet.scheduler.chat import harmony


class Thinking(NamedTuple):
    opener: str
    closer: str
    opener_tail: str = ""  # plain text that follows the opener

    @property
    def start(self) -> str:
        return self.opener + self.opener_tail


THINKING_FORMATS = {
    "think": Thinking("<think>", "</think>"),
    "mistral": Thinking("[THINK]", "[/THINK]"),
    "gemma4": Thinking("<|channel>", "<channel|>", opener_tail="thought"),
    "harmony": Thinking(harmony.CHANNEL, harmony.NEXT_MESSAGE, opener_tail=harmony.ANALYSIS + harmony.MESSAGE),
}


def recognise_thinking(template: str) -> Thinking | None:
    for thinking in THINKING_FORMATS.values():
        if thinking.opener in template or thinking.closer in template:
            return thinking
    return None
