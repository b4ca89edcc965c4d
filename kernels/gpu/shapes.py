"""The shapes at which steps run. There are few that replay, so that all of them can be captured at start-up."""

from lorakeet.kernels.gpu import lora
from lorakeet.kernels.sizes import next_power_of_two, round_up
from lorakeet.kernels.step import StepShape

DECODE_PADDING = 16  # A larger decoding batch is padded to a multiple of this, and a smaller one to a power of two.
PREFILL_QUERIES = 64  # that one program takes at a time


def step_shape(tokens: int, spans: int, rank: int, dense: bool, group: int, max_tokens: int) -> StepShape:
    adapters = lora.classify(rank, dense)
    if tokens > spans:  # Some row has several tokens.
        query_block = max(1, PREFILL_QUERIES // group)
        return StepShape(tokens, query_block, adapters.rank, adapters.dense, replayable=False)
    padded = min(_padded_batch(tokens), max_tokens)
    return StepShape(padded, 1, adapters.rank, adapters.dense, replayable=adapters in lora.REPLAYED_CLASSES)


def _padded_batch(tokens: int) -> int:
    if tokens <= DECODE_PADDING:
        return next_power_of_two(tokens)
    return round_up(tokens, DECODE_PADDING)
