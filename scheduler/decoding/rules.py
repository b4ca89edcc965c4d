"""Turns a request's constraint into the rule that its output must match."""

from lorakeet.common.errors import InvalidArgumentError
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.decoding.messages import Rule
from lorakeet.scheduler.replies.form import ReplyForm

MAX_CHARACTERS = 256 << 10
ONLY_TOOLS = "grammar of the tools"


def needs_rule(message: pb.GenerateRequest, reply: ReplyForm | None) -> bool:
    return message.HasField("constraint") or bool(reply and reply.toolset.enforced)


def rule_of(
    message: pb.GenerateRequest, reply: ReplyForm | None, end_tokens: list[int], drops_first_space: bool
) -> Rule:
    field = message.WhichOneof("constraint")
    texts = []
    if field == "choices":
        texts = _options_of(message.choices)
    elif field:
        texts = [getattr(message, field)]

    size = sum(map(len, texts))
    if reply and reply.toolset.enforced:
        size += sum(map(len, message.prompt.chat.tools))
    _check_size(size)
    return Rule(field or ONLY_TOOLS, texts, end_tokens, drops_first_space, reply)


def _options_of(choices: pb.Choices) -> list[str]:
    options = choices.options
    _check_size(len(options))  # Too many are refused unread.
    _check_size(len(options) + sum(map(len, options)))
    if not options or not all(options):
        raise InvalidArgumentError("choices needs at least one option, and none may be empty")
    return list(options)


def _check_size(size: int) -> None:
    if size > MAX_CHARACTERS:
        raise InvalidArgumentError(f"the constraint has at least {size} characters, past the limit of {MAX_CHARACTERS}")
