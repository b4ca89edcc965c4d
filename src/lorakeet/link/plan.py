"""What the scheduler and an executor tell each other, as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple


@dataclass(frozen=True)
class Capacity:
    """What an executor has. The scheduler hands all of it out."""

    rows: int
    max_context: int
    max_batch_tokens: int
    kv_pages: int
    kv_page_tokens: int
    adapter_slots: int  # numbered from 1
    adapter_pages: int
    adapter_page_bytes: int
    feature_pages: int = 0  # of image features, with as many tokens as a KV page
    image_tokens: int = 0  # that a step may encode, unless one tile has more
    recurrent: bool = False  # A page can be shared only from the plan after the one that fills it.
    bidirectional: bool = False  # A prompt runs in one step, even past the budget, and shares no pages.
    stages: int = 1  # of its pipeline


@dataclass(frozen=True)
class Handle:
    """A tensor in the scheduler's shared memory."""

    offset: int
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class AdapterHandles:
    """Where an executor finds its shard of a packed adapter: see lora/packing.py."""

    added_tokens: int
    weights: Handle
    directory: Handle
    embedding_rows: Handle
    head_rows: Handle


@dataclass(frozen=True)
class Install:
    slot: int
    pages: Sequence[int]
    images: Sequence[AdapterHandles]  # by rank. An executor is sent only its own.


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()  # never sampled before `min_tokens`
    logprobs: int | None = None  # alternatives for each token; None for no log-probabilities at all


class Pooling(IntEnum):
    NONE = 0
    LAST = 1
    MEAN = 2


@dataclass(frozen=True)
class Admission:
    """Gives a row to a request, whether new or preempted."""

    row: int
    tokens: Sequence[int]  # the prompt, and any output so far
    prompt_length: int
    sampling: Sampling
    embeddings: Handle | None = None  # [prompt length, hidden], in place of the prompt's tokens
    pooling: int = Pooling.NONE  # The chunk that ends the prompt then gives a vector.


@dataclass(frozen=True)
class Encoding:
    """Runs the tower on one tile, and keeps its `count` features in `pages`."""

    slot: int
    pixels: Handle
    count: int
    pages: Sequence[int]


@dataclass(frozen=True)
class Placement:
    """Puts `count` features of a tile, from its `offset` on, in place of a row's tokens from `position` on."""

    row: int
    position: int
    count: int
    pages: Sequence[int]
    offset: int


class Chunk(NamedTuple):
    """Runs `count` tokens of a row from position `start`."""

    slot: int  # the adapter, or 0 for none
    row: int
    start: int
    count: int  # type: ignore[assignment]  # It hides tuple.count, which nothing needs.
    scored: int  # how many of the first tokens score the prompt token that follows them
    samples: int  # how many of the last tokens sample the next: more than 1 if they end with a draft


@dataclass
class Plan:
    """One step, as a change to what the executor already holds."""

    epoch: int
    step: int
    installs: list[Install] = field(default_factory=list)
    admissions: list[Admission] = field(default_factory=list)
    page_writes: list[tuple[int, int, int]] = field(default_factory=list)  # row, index, page
    chunks: list[Chunk] = field(default_factory=list)  # sorted by slot
    encodings: list[Encoding] = field(default_factory=list)
    placements: list[Placement] = field(default_factory=list)
    token_writes: list[tuple[int, int, int]] = field(default_factory=list)  # row, position, token
    masks: dict[int, bytes] = field(default_factory=dict)  # by row: a bit for each token that it may sample
    proposals: dict[int, int] = field(default_factory=dict)  # by row: the most guesses wanted of the draft model


class Score(NamedTuple):
    logprob: float
    top_ids: Sequence[int]
    top_logprobs: Sequence[float]


@dataclass
class Result:
    epoch: int
    step: int
    tokens: list[list[int]]  # for each chunk; a negative one means that its logits were not numbers
    scores: dict[int, list[Score]]  # by chunk: its scored prompt tokens, then its sampled ones
    vectors: dict[int, bytes] = field(default_factory=dict)  # by chunk: its pooled hidden state, in float32
    proposals: dict[int, list[int]] = field(default_factory=dict)  # by chunk
    idle_seconds: float = 0.0  # that the executor waited for this plan
    busy_seconds: float = 0.0
