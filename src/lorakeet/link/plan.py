"""What the scheduler and an executor tell each other, as plain data.

An executor reports its `Capacity` once. From then on it gets a `Plan` for each step, and answers with a `Result`.
If a plan has masked rows, their `Masks` follow it, and are needed only once its forward pass has run.
If a plan has copies, each is answered on its own, with `Copied`.
A row is a running request's place in the executor's tables. A slot is an adapter's place in the executor's pool.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from lorakeet.link.chunks import Chunk

LEAST_CHUNK_PAGES = 4  # Beyond its window, any row has room for a chunk of this many pages.


@dataclass(frozen=True)
class Capacity:
    """The room that an executor has for requests, KV pages and adapters. The scheduler hands all of it out."""

    rows: int  # requests that can run at once
    max_context: int  # tokens in one request
    max_batch_tokens: int  # tokens in one step
    kv_pages: int
    kv_page_tokens: int
    adapter_slots: int  # Slots are numbered from 1, because 0 stands for the base model.
    adapter_pages: int
    adapter_page_bytes: int
    feature_pages: int = 0  # pages of image features, each with as many tokens as a KV page
    image_tokens: int = 0  # image tokens that one step may encode, unless a single tile has more
    recurrent: bool = False  # If so, a page can be shared only from the plan after the one that fills it.
    bidirectional: bool = False  # If so, a prompt runs in one step, even past the budget, and shares no pages.
    stages: int = 1  # stages in the executor's pipeline
    # A KV page serves one group of layers, and each group has a page table. The full groups are numbered first.
    full_groups: int = 1  # whose tokens read all earlier ones
    window_groups: int = 0  # whose tokens read at most `window` tokens, themselves included
    window: int = 0
    states: int = 0  # whole recurrent states, for rows and for snapshots. If there are any, each row needs one.
    # If set, all positions of a longer sequence are rotated differently, so one that grows past it starts again.
    restart_length: int = 0
    background_copies: bool = False  # If so, it can copy adapters beside its steps, and plans give it `copies`.

    @property
    def groups(self) -> int:
        return self.full_groups + self.window_groups

    def table_row(self, group: int, row: int) -> int:
        """The groups' page tables lie one below another, as a single table."""
        return group * self.rows + row

    def pages_for(self, tokens: int) -> int:
        """Counts the pages of one group that hold a row's first `tokens` tokens."""
        return math.ceil(tokens / self.kv_page_tokens)

    def window_start(self, index: int) -> int:
        """Returns the index of the first page that the tokens of a row's page `index` read in a windowed group."""
        return max(0, index - self.pages_for(self.window - 1))

    def window_span(self, chunk_tokens: int) -> int:
        """Counts the most pages that a row holds in a windowed group for a chunk, wherever in a page that starts."""
        return self.pages_for(self.window - 1) + self.pages_for(chunk_tokens) + 1

    def least_pages(self, tokens: int) -> int:
        """Counts the pages, of all groups, in which a row can reach a length of `tokens`."""
        pages = self.pages_for(tokens)
        window_pages = min(pages, self.window_span(LEAST_CHUNK_PAGES * self.kv_page_tokens))
        return self.full_groups * pages + self.window_groups * window_pages


@dataclass(frozen=True)
class Handle:
    """Names a tensor in the scheduler's shared memory."""

    offset: int  # in bytes
    dtype: str  # torch's name for it, such as "bfloat16"
    shape: tuple[int, ...]


@dataclass(frozen=True)
class AdapterHandles:
    """Where an executor finds its shard of a packed adapter: see lora/packing.py."""

    added_tokens: int  # tokens that the adapter adds to the vocabulary
    weights: Handle
    directory: Handle
    embedding_rows: Handle
    head_rows: Handle

    @property
    def tensors(self) -> tuple[Handle, ...]:
        return self.weights, self.directory, self.embedding_rows, self.head_rows


@dataclass(frozen=True)
class Install:
    """Copies an adapter into `pages` of the executor's pool, and gives it a slot."""

    slot: int
    pages: Sequence[int]
    handles: Sequence[AdapterHandles]  # one for each rank. A decoded plan has only the executor's own.


@dataclass(frozen=True)
class Copied:
    """Says that one of the plans' copies has ended, and that the executor no longer reads its tensors."""

    slot: int
    failure: str = ""  # the cause, if it failed. The slot then holds no adapter.


@dataclass(frozen=True)
class Sampling:
    """How a request's tokens are drawn. The defaults choose the likeliest token."""

    temperature: float = 0.0  # 0 is greedy.
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token.
    min_p: float = 0.0
    seed: int = 0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()  # never sampled before `min_tokens`
    logprobs: int | None = None  # alternatives for each token; None for no log-probabilities at all
    processed_logprobs: bool = False  # A sampled token's are those of the distribution that it was drawn from.


class Pooling(IntEnum):
    """How a prompt's final hidden states become one embedding."""

    NONE = 0  # The request wants tokens, not an embedding.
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
    pooling: int = Pooling.NONE  # With any other, the chunk that ends the prompt gives a vector.
    state: int = 0  # the row's recurrent state, if the model has such


@dataclass(frozen=True)
class Encoding:
    """Runs the vision tower on one tile of an image, and keeps the tile's `count` features in `pages`."""

    slot: int
    pixels: Handle
    count: int
    pages: Sequence[int]


@dataclass(frozen=True)
class Placement:
    """Puts some of a tile's features in place of the embeddings of a row's tokens."""

    row: int
    position: int  # the first of the row's tokens to be replaced
    count: int
    pages: Sequence[int]  # the pages that hold the tile's features
    offset: int  # the first of the tile's features to be used


@dataclass
class Plan:
    """One step, as a change to what the executor already holds."""

    epoch: int  # It differs for each replica that a scheduler forms, so a lost one's results are told apart.
    step: int  # It counts the replica's plans.
    installs: list[Install] = field(default_factory=list)
    admissions: list[Admission] = field(default_factory=list)
    page_writes: list[tuple[int, int, int]] = field(default_factory=list)  # table row, index, page
    chunks: Sequence[Chunk] = field(default_factory=list)  # sorted by slot
    encodings: list[Encoding] = field(default_factory=list)
    placements: list[Placement] = field(default_factory=list)
    token_writes: list[tuple[int, int, int]] = field(default_factory=list)  # row, position, token
    masked_rows: list[int] = field(default_factory=list)  # that sample under a mask
    proposals: dict[int, int] = field(default_factory=dict)  # by row: the most guesses wanted of the draft model
    # Copies of recurrent states, each from a source to a target. They are made in order.
    restores: list[tuple[int, int]] = field(default_factory=list)  # before the chunks
    snapshots: list[tuple[int, int]] = field(default_factory=list)  # after the chunks
    # Chunks of no tokens. Each samples once, from the hidden state that its row kept when its mask was late.
    late_draws: Sequence[Chunk] = field(default_factory=list)
    # Installs that the step only starts. No chunk may use such a slot until every rank has answered with `Copied`.
    copies: list[Install] = field(default_factory=list)


@dataclass(frozen=True)
class Masks:
    """Completes the newest plan. A masked row that is left out is late: it keeps its hidden state for a late draw."""

    by_row: Mapping[int, bytes]  # a bit for each token that the row may sample


class Score(NamedTuple):
    """One token's log-probability, and the likeliest tokens at its position, best first."""

    logprob: float
    top_ids: Sequence[int]
    top_logprobs: Sequence[float]


@dataclass
class Result:
    """An executor's answer to the plan of the same epoch and step.

    "By chunk" means by index in the plan's chunks, followed by its late draws. A late row's token means nothing.
    """

    epoch: int
    step: int
    tokens: list[list[int]]  # for each chunk; a negative one means that its logits were not numbers
    scores: dict[int, list[Score]]  # by chunk: its scored prompt tokens, then its sampled ones
    vectors: dict[int, bytes] = field(default_factory=dict)  # by chunk: its pooled hidden state, in float32
    proposals: dict[int, list[int]] = field(default_factory=dict)  # by chunk: the draft model's guesses
    idle_seconds: float = 0.0  # how long the device stood waiting for this plan and its masks
    busy_seconds: float = 0.0  # how long it worked on the plan
    late_compiles: int = 0  # kernels compiled and graphs captured for this step, which the warm-up had missed
