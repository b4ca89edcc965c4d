"""A request as the planner sees it: what was asked, its progress, its guidance and its seat."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count

from lorakeet.link.chunks import Chunk
from lorakeet.link.plan import AdapterHandles, Handle, Pooling, Sampling, Score

BASE_SLOT = 0  # The adapter slot of tokens that run on the base model alone.


@dataclass(frozen=True, eq=False)
class Adapter:
    """A packed adapter in shared memory, ready to be copied into an executor's pool."""

    digest: str
    size: int  # bytes in the pool
    handles: Sequence[AdapterHandles]  # by rank
    visual_digest: str = ""  # of its changes to the image encoder, if it has any


@dataclass(frozen=True)
class ImageTile:
    """A piece of an image, whose features stand in for `count` tokens of a prompt."""

    start: int
    count: int
    digest: bytes
    pixels: Handle

    @property
    def end(self) -> int:
        return self.start + self.count


class End(Enum):
    """Why a request ended."""

    STOP = auto()
    LENGTH = auto()
    CANCELLED = auto()
    NOT_A_NUMBER = auto()
    NO_ROOM = auto()  # Pins have left too little of the pool for its adapter.


@dataclass(slots=True)
class Progress:
    """What a request has achieved so far. All of it survives a preemption, and the loss of an executor."""

    tokens: list[int]  # the prompt, then the output
    end: End | None = None
    inherited: int = 0  # output tokens that another server generated
    scored: int = 0  # prompt positions for which the next token's score has come back
    page_hashes: list[bytes] = field(default_factory=list)  # of its full KV pages, as far as they have been needed
    hashed_as_long: bool = False  # Those hashes are for a sequence that is past the model's restart length.
    cached_tokens: int | None = None  # that the prefix cache supplied at its first admission
    encoded_tiles: int = 0


@dataclass(slots=True)
class Guidance:
    """What a decoding guide wants of a request's next step. The guide sets it between steps."""

    synchronous: bool = False  # The request joins no plan until its last sampled token has come back.
    draft: Sequence[int] = ()  # guesses at the tokens that follow the last one
    is_masked: bool = False  # Each of its tokens is sampled under a mask. Such a request has no drafts.
    mask: bytes = b""  # a bit for each token that may follow the last one; empty until the guide has it
    proposal_length: int = 0  # how many guesses the step should get from the draft model


@dataclass(slots=True)
class PageTable:
    """The pages that a row holds in one group. Only a windowed group's start anywhere but at 0."""

    start: int = 0  # the index in the row of the first page
    pages: list[int] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.start + len(self.pages)


@dataclass(slots=True)
class Cruise:
    """A stretch in which a request only gains one token in each step, so that the planner has nothing to decide.

    Most of a busy replica's tokens are such. They need only what is here and in the seat, which saves fetching the
    rest of every request from memory in every step.
    """

    tokens: list[int]  # the request's own list
    until: int  # Up to this length, the request has pages and reaches no limit.
    stop_token_ids: Container[int]
    watched_ids: Container[int]
    unsent: list[int] | None  # the tokens of its last output, while more may join them

    def take(self, token: int) -> bool:
        """Appends a token to the request's, unless it is one that ends the cruise."""
        if token < 0 or len(self.tokens) >= self.until:
            return False
        if token in self.stop_token_ids or token in self.watched_ids:
            return False
        self.tokens.append(token)
        return True


@dataclass(slots=True)
class Seat:
    """What a running request holds in an executor, and how far the plans made so far will take it."""

    row: int
    slot: int  # of its adapter
    tables: list[PageTable] = field(default_factory=list)  # by group
    room: int = 0  # the length up to which it has pages in every group
    page_writes: list[tuple[int, int, int]] = field(default_factory=list)  # that go out with its next chunk
    published_pages: int = 0  # the length, in pages, up to which it has offered them to the prefix cache
    landmarks: Sequence[int] = ()  # the page boundaries from which later requests are likely to start, in order
    state: int = 0  # its recurrent state, if the model has such
    last_snapshot: int = 0  # the page boundary at which that was last copied or restored
    restart_at: int = 0  # if set, the first position that it may not run, and for which it needs a new seat
    computed: int = 0  # positions whose keys and values exist, or will once the pending plans have run
    placeholders: int = 0  # the most tokens that the pending plans will sample
    awaits_result: bool = False  # The request joins no plan until those tokens have come back.
    awaits_adapter: bool = False  # It joins no plan until its adapter's copy has ended.
    owes_draw: bool = False  # Its last token has run, but the mask came too late to sample the next.
    pending_plans: int = 0  # that include the request
    cruise: Cruise | None = None


@dataclass(slots=True)
class Crashes:
    """The executor crashes that a request was part of. The rules are in isolation.py."""

    total: int = 0
    solo: int = 0  # in steps that it had to itself
    steps_until_cleared: int = 0


@dataclass(eq=False, slots=True)
class Request:
    """One sequence to generate, score or embed. The fields that the constructor takes say what was asked."""

    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling
    adapter: Adapter | None = None
    adapter_from: int = 0  # Earlier positions run on the base model (aLoRA).
    score_prompt: bool = False
    tiles: Sequence[ImageTile] = ()
    embeddings: Handle | None = None
    pooling: Pooling = Pooling.NONE
    salt: bytes = b""  # Only requests with the same salt share KV pages.
    owner: bytes = b""  # Only requests with the same owner share KV pages and image features.
    tenant: str = ""
    weight: float = 1  # of its tenant, in fair sharing
    may_cruise: bool = False  # If so, it has no guidance, and its last output can grow until it is sealed.
    watched_ids: Container[int] = ()  # tokens that end a cruise, and so get an output of their own

    arrival: int = field(init=False, default_factory=count().__next__)
    prompt_length: int = field(init=False)
    progress: Progress = field(init=False)
    guidance: Guidance = field(init=False, default_factory=Guidance)
    crashes: Crashes = field(init=False, default_factory=Crashes)
    seat: Seat | None = field(init=False, default=None)  # None while it waits

    def __post_init__(self) -> None:
        self.prompt_length = len(self.prompt)
        self.progress = Progress(tokens=list(self.prompt))

    @property
    def generated(self) -> int:
        return len(self.progress.tokens) - self.prompt_length

    @property
    def computed(self) -> int:
        return self.seat.computed if self.seat else 0

    @property
    def has_prompt_to_score(self) -> bool:
        # The last position has no next token to score.
        return self.score_prompt and self.progress.scored < self.prompt_length - 1

    def runnable_tokens(self) -> int:
        """Counts the tokens that the next plan could run: those by which its computed length lags its length."""
        seat = self.seat
        if seat is None:
            return self.adapter_from or len(self.progress.tokens)
        if seat.awaits_adapter:
            return 0
        length = len(self.progress.tokens) + seat.placeholders
        if seat.placeholders:
            if self.guidance.synchronous or seat.awaits_result:
                return 0
            if length - self.prompt_length >= self.max_tokens:
                return 0
            if seat.computed == seat.restart_at:
                return 0
        if seat.computed < self.adapter_from:
            # A chunk has one adapter, so it stops where the adapter starts.
            return self.adapter_from - seat.computed
        return length - seat.computed

    def advance(self, chunk: Chunk, sampled: Sequence[int], scores: Sequence[Score]) -> "StepOutput":
        """Takes in the tokens and scores that one of its chunks gave, and returns what is new."""
        output = StepOutput(self)
        if chunk.scored:
            # After a preemption, the start of the prompt may be scored for a second time.
            already_scored = self.progress.scored - chunk.start
            output.prompt_scores = scores[already_scored : chunk.scored]
            self.progress.scored += len(output.prompt_scores)
        if not self.max_tokens and chunk.start + chunk.count == self.prompt_length:
            output.end = End.LENGTH
        self._accept(sampled, output)
        if output.tokens:
            self.guidance.mask = b""
        if scores:
            output.scores = scores[chunk.scored : chunk.scored + len(output.tokens)]

        seat = self.seat
        if sampled and seat and seat.awaits_result:
            output.drafted = len(sampled) - 1
            seat.computed = len(self.progress.tokens) - 1  # The positions of rejected guesses must run again.
            seat.awaits_result = False
            self.guidance.draft = ()
        return output

    def advance_by_one(self, token: int) -> "StepOutput":
        """Does as `advance` for a chunk that gave one token and no score, and that the request did not wait for."""
        end = self._append(token)
        if end is End.NOT_A_NUMBER:
            return StepOutput(self, end=end)
        self.guidance.mask = b""
        return StepOutput(self, [token], end)

    def start_cruise(self, seat: Seat, last_output: "StepOutput") -> None:
        last_position = self.prompt_length + self.max_tokens - 1
        until = min(seat.room, seat.restart_at or last_position, last_position)
        unsent = list(last_output.tokens)
        last_output.tokens = unsent
        seat.cruise = Cruise(self.progress.tokens, until, self.sampling.stop_token_ids, self.watched_ids, unsent)

    def seal_output(self) -> None:
        """Lets no more tokens join the request's last output."""
        if self.seat and self.seat.cruise:
            self.seat.cruise.unsent = None

    def _accept(self, sampled: Sequence[int], output: "StepOutput") -> None:
        """Appends sampled tokens until the request ends, or until one differs from the draft's guess at it."""
        tokens = self.progress.tokens
        old_length = len(tokens)
        for index, token in enumerate(sampled):
            output.end = self._append(token)
            if output.end:
                break
            if index + 1 < len(sampled) and token != self.guidance.draft[index]:
                break  # The later tokens were sampled after a wrong guess.
        output.tokens = tokens[old_length:]

    def _append(self, token: int) -> End | None:
        """Appends a token unless its draw failed, and returns the end that it brings."""
        if token < 0:
            return End.NOT_A_NUMBER
        tokens = self.progress.tokens
        tokens.append(token)
        if token in self.sampling.stop_token_ids:
            return End.STOP
        if len(tokens) == self.prompt_length + self.max_tokens:
            return End.LENGTH
        return None


@dataclass(slots=True)
class StepOutput:
    """What one step added to a request. A request's last output has an `end`, unless the request is cancelled."""

    request: Request
    tokens: Sequence[int] = ()
    end: End | None = None
    scores: Sequence[Score] = ()
    prompt_scores: Sequence[Score] = ()
    vector: bytes = b""  # the pooled hidden state, for an embedding
    drafted: int = 0  # guesses that the step checked
    proposal: Sequence[int] = ()  # the draft model's guesses at what follows

    @property
    def accepted(self) -> int:
        """How many of the drafted guesses were right. A step gives one token more than that."""
        return len(self.tokens) - 1
