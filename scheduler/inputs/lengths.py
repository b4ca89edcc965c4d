"""Refuses prompts that do not fit the context, at a cost that depends on the context and not on the prompt."""

from functools import partial

from lorakeet.common.errors import ContextOverflowError, InvalidArgumentError
from lorakeet.scheduler.text.vocabulary import Vocabulary
from lorakeet.scheduler.workers.prompts import Prompts

SLICE = 16 << 10  # characters
USUAL_TOKEN = 4  # characters
# Cutting a text changes only the tokens of the word that it cuts. A margin of this many covers them.
CUT_MARGIN = 256


def check_length(tokens: int, context: float, output: int = 0) -> None:
    """Refuses a prompt that is empty, or that leaves no room in the context for `output` more tokens."""
    if tokens == 0:
        raise InvalidArgumentError("the prompt is empty: it has no tokens")
    if tokens + output > context:
        raise ContextOverflowError(
            f"the prompt is too long: it has {tokens} tokens, and the context holds {context}, output included"
        )


async def check_text_can_fit(text: str, vocabulary: Vocabulary, context: float, prompts: Prompts) -> None:
    """Refuses a long text as soon as its beginning is certain to pass the context. Any other may still not fit.

    Counting in slices finds a beginning that is long enough. Each cut can add tokens, so that count proves nothing,
    and the beginning is then counted in one piece.
    """
    if len(text) <= max(SLICE, USUAL_TOKEN * context):
        return
    estimate = 0
    suspect_from = context + CUT_MARGIN
    for end in range(SLICE, len(text), SLICE):
        estimate += await prompts.off_loop(SLICE, partial(_count, text[end - SLICE : end], vocabulary))
        if estimate <= suspect_from:
            continue
        tokens = await prompts.off_loop(end, partial(_count_at_least, text[:end], vocabulary))
        if tokens > context:
            raise ContextOverflowError(
                f"the prompt is too long: it has at least {tokens} tokens, and the context holds {context}, "
                "output included"
            )
        suspect_from = 2 * estimate


def _count(text: str, vocabulary: Vocabulary) -> int:
    return len(vocabulary.encode(text, special=False))


def _count_at_least(beginning: str, vocabulary: Vocabulary) -> int:
    """Returns a number of tokens that every text with this beginning reaches."""
    added_tokens = vocabulary.backend.get_added_tokens_decoder().values()
    # The cut may fall inside an added token, and that token may swallow all the white space before it.
    longest = max((len(token.content) for token in added_tokens), default=0)
    beginning = beginning[: max(0, len(beginning) - longest)]
    if any(token.lstrip for token in added_tokens):
        beginning = beginning.rstrip()
    return _count(beginning, vocabulary) - CUT_MARGIN - longest
