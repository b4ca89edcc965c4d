"""Turns a request's constraint into the rule that its output must match."""

from lorakeet.common.errors import InvalidArgumentError
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.decoding.messages import Rule

MAX_CHARACTERS = 256 << 10


def rule_of(message: pb.GenerateRequest, end_tokens: list[int], drops_first_space: bool) -> Rule:
    field = message.WhichOneof("constraint")
    assert field is not None
    if field != "choices":
        text = getattr(message, field)
        _check_size(len(text))
        return Rule(field, [text], end_tokens, drops_first_space)

    options = message.choices.options
    _check_size(len(options))  # Too many are refused unread.
    _check_size(len(options) + sum(map(len, options)))
    if not options or not all(options):
        raise InvalidArgumentError("choices needs at least one option, and none may be empty")
    return Rule(field, list(options), end_tokens, drops_first_space)


def _check_size(size: int) -> None:
    if size > MAX_CHARACTERS:
        raise InvalidArgumentError(f"the constraint has at least {size} characters, past the limit of {MAX_CHARACTERS}")
