"""What a reply shows besides its text."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Display:
    """The fields of a body that shape its reply, and that the gateway applies itself."""

    logprobs: int | None = None  # how many alternatives each generated token has
    prompt_logprobs: int | None = None  # the same for the prompt's tokens
    echo: bool = False
    reasoning: bool = True
    token_ids: bool = False
    tokens_as_ids: bool = False
    continuous_usage: bool = False
    has_stop_strings: bool = False

    @property
    def alternatives(self) -> int | None:
        """The server takes one number for the prompt and the output, so it is asked for the larger."""
        if not self.prompt_logprobs:
            return self.logprobs
        return max(self.prompt_logprobs, self.logprobs or 0)


class ShownPrompt(NamedTuple):
    """What a reply shows of a prompt. It has only the parts that the display needs."""

    token_ids: tuple[int, ...] = ()
    echo: str = ""
    first_token: bytes = b""  # The server's scores leave it out, because nothing comes before it.
