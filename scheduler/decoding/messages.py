"""What crosses between the scheduler and the process that matches one request's output, and that process's limits."""

from typing import NamedTuple

from lorakeet.scheduler.replies.form import ReplyForm

COMPILE_SECONDS = 3  # of processor time, with the first mask
MASK_SECONDS = 1  # for each later mask
MATCHER_MEMORY = 512 << 20  # bytes


class Rule(NamedTuple):
    """What a request's output must match."""

    field: str  # of the request: json_schema, regex, choices or grammar. Without any, it says that tools are enforced.
    texts: list[str]  # the choices, or else the one schema, regex or grammar, if there is one
    end_tokens: list[int]  # allowed wherever the text is complete
    drops_first_space: bool  # A space at the start of the output is not part of its text.
    reply: ReplyForm | None = None  # the thought and the calls that may come too


class Mask(NamedTuple):
    bits: bytes  # one for each token that may come next
    is_final: bool  # Nothing can follow.
    memory: int  # bytes by which the matcher's process has grown


class Refusal(NamedTuple):
    cause: str
