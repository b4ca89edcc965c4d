"""vLLM's fields that cut a prompt which has too many tokens."""

from typing import Annotated, Literal

from pydantic import Field
from starlette.exceptions import HTTPException

from lorakeet.clients.gateway.errors import BadRequestError
from lorakeet.clients.gateway.fields import Body
from lorakeet.protos import inference_pb2 as pb

PARAM = "truncate_prompt_tokens"
ALL_THAT_FITS = -1

Side = Literal["left", "right"]
"""The end of a prompt that loses tokens."""


class Truncated(Body):
    """A body whose prompts may be cut."""

    truncate_prompt_tokens: Annotated[int, Field(ge=ALL_THAT_FITS, lt=2**32, strict=True)] | None = None
    truncation_side: Side | None = None

    def truncate(self, prompts: list[pb.Prompt], context: int, output_tokens: int, default_side: Side) -> None:
        """Sets each prompt's truncation. `output_tokens` is the room that -1 leaves in the context."""
        if self.truncate_prompt_tokens is None:
            return
        max_tokens = _max_tokens(self.truncate_prompt_tokens, context, output_tokens)
        side = self.truncation_side or default_side
        for prompt in prompts:
            prompt.truncation.max_tokens = max_tokens
            prompt.truncation.keep_start = side == "right"


def _max_tokens(asked: int, context: int, output_tokens: int) -> int:
    if asked == 0:
        raise BadRequestError(PARAM, f"{PARAM} must be at least 1, or -1 for all that fits")
    if not context:
        raise HTTPException(503, f"{PARAM} depends on the context, which is not known until a replica is ready")
    if asked > context:
        raise BadRequestError(PARAM, f"{PARAM} is {asked}, past the context of {context} tokens")
    if asked != ALL_THAT_FITS:
        return asked
    if output_tokens >= context:
        raise BadRequestError(PARAM, f"{PARAM} is -1, but max_tokens leaves no room in the context of {context} tokens")
    return context - output_tokens
