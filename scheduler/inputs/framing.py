"""The last step from a prompt to its ids: it is cut if the caller allows that, and gets the tokenizer's own tokens."""

from lorakeet.common.errors import InvalidArgumentError
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.text.vocabulary import Vocabulary


def check_framing(prompt: pb.Prompt) -> None:
    kind = prompt.WhichOneof("input")
    if prompt.add_special_tokens and kind in ("tokens", "embeddings"):
        raise InvalidArgumentError(f"prompt.add_special_tokens goes with text or a chat, and not with {kind}")
    if not prompt.HasField("truncation"):
        return
    if prompt.truncation.max_tokens == 0:
        raise InvalidArgumentError("prompt.truncation.max_tokens must be at least 1")
    if kind == "embeddings":
        raise InvalidArgumentError("a prompt that is given as embeddings cannot be truncated")


def framed(ids: list[int], prompt: pb.Prompt, vocabulary: Vocabulary) -> list[int]:
    """As in transformers, a cut spares the tokens that the tokenizer adds, since a model relies on them."""
    before, after = vocabulary.frame if _adds_special_tokens(prompt) else ([], [])
    if not prompt.HasField("truncation"):
        return before + ids + after

    room = prompt.truncation.max_tokens - len(before) - len(after)
    if room < 0:
        raise InvalidArgumentError(
            f"prompt.truncation.max_tokens is {prompt.truncation.max_tokens}, "
            f"but the tokenizer adds {len(before) + len(after)} tokens of its own"
        )
    if prompt.truncation.keep_start:
        return before + ids[:room] + after
    excess = max(0, len(ids) - room)
    return before + ids[excess:] + after


def _adds_special_tokens(prompt: pb.Prompt) -> bool:
    if prompt.HasField("add_special_tokens"):
        return prompt.add_special_tokens
    # A chat template writes BOS itself. With images, transformers' processor adds nothing.
    return prompt.HasField("text") and not prompt.images
