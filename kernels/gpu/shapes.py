"""The shapes at which steps run. There are few that replay, so that all of them can be captured at start-up."""

from bisect import bisect_left

from lorakeet.kernels.gpu import lora
from lorakeet.kernels.step import StepShape

# A step is padded to the next of these token counts. A longer one keeps the device busy while the host launches it.
DECODE_BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 448, 512)
MIXED_BUCKETS = (4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512)
PREFILL_QUERIES = 64  # that one program takes at a time


def step_shape(tokens: int, spans: int, rank: int, dense: bool, group: int, max_tokens: int) -> StepShape:
    """The shape's `query_block` is 1 exactly if each row has one token."""
    adapters = lora.classify(rank, dense)
    buckets: tuple[int, ...]
    if tokens == spans:
        buckets = DECODE_BUCKETS
        query_block = 1
    else:
        buckets = MIXED_BUCKETS
        query_block = max(2, PREFILL_QUERIES // group)

    replayable = tokens <= buckets[-1] and adapters in lora.REPLAYED_CLASSES
    if replayable:
        tokens = min(buckets[bisect_left(buckets, tokens)], max_tokens)
    return StepShape(tokens, query_block, adapters.rank, adapters.dense, replayable, splits_keys=True)
