"""A request, as the planner sees it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count

from lorakeet.link.plan import AdapterHandles, Chunk, Handle, Pooling, Sampling, Score


@dataclass(frozen=True, eq=False)
class Adapter:
    digest: str
    size: int  # bytes in the pool
    images: Sequence[AdapterHandles]  # by rank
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
    STOP = auto()
    LENGTH = auto()
    CANCELLED = auto()
    NOT_A_NUMBER = auto()
    NO_ROOM = auto()  # pins have left too little of the pool for its adapter


@dataclass(eq=False, slots=True)
class Request:
    tokens: list[int]  # the prompt, then the output
    max_tokens: int
    sampling: Sampling
    adapter: Adapter | None = None
    adapter_from: int = 0  # earlier positions run on the base model (aLoRA)
    score_prompt: bool = False
    tiles: Sequence[ImageTile] = ()
    embeddings: Handle | None = None
    pooling: Pooling = Pooling.NONE
    salt: bytes = b""  # Only requests with the same one share KV pages.
    owner: bytes = b""  # Likewise, and image features too.
    tenant: str = ""
    weight: float = 1

    # An advisor sets these between steps.
    lockstep: bool = False  # sits plans out until its last token is known
    draft: Sequence[int] = ()  # guesses at what follows that token
    mask: bytes = b""  # a bit for each token that may follow it
    proposal_length: int = 0  # the guesses that its next step should get from a draft model

    prompt_length: int = field(init=False)
    end: End | None = None
    arrival: int = field(default_factory=count().__next__)
    page_hashes: list[bytes] = field(default_factory=list)
    scored: int = 0  # prompt positions whose following token's score has come back
    cached_tokens: int | None = None
    encoded_tiles: int = 0
    crashes: int = 0  # See isolation.py.
    lone_crashes: int = 0
    probation: int = 0

    # These hold while it has a row.
    row: int | None = None
    slot: int = 0
    pages: list[int] = field(default_factory=list)
    published: int = 0  # pages offered to the prefix cache
    computed: int = 0  # positions whose keys and values exist, or will once the plans in flight have run
    unsampled: int = 0  # the most tokens that plans in flight will add
    settles: bool = False  # It must wait for those.
    plans: int = 0  # in flight, that include it

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def unscored(self) -> int:
        return self.prompt_length - 1 - self.scored if self.score_prompt else 0

    def runnable(self) -> int:
        """The tokens that the next plan could run: its computed length only ever catches up with its length."""
        length = len(self.tokens) + self.unsampled
        if self.unsampled and (self.lockstep or self.settles or length - self.prompt_length >= self.max_tokens):
            return 0
        # A chunk has one adapter, so it stops where the adapter starts.
        return (self.adapter_from if self.computed < self.adapter_from else length) - self.computed

    def unplace(self) -> None:
        self.row, self.pages, self.computed, self.unsampled, self.settles, self.plans = None, [], 0, 0, False, 0

    def advance(self, chunk: Chunk, sampled: Sequence[int], scores: Sequence[Score]) -> "Progress":
        """Takes in a chunk's result. Each sampled token stands only if the draft had guessed those before it."""
        # After a preemption, the start of the prompt may be scored for a second time.
        progress = Progress(
            self, prompt_scores=scores[self.scored - chunk.start : chunk.scored] if chunk.scored else ()
        )
        self.scored += len(progress.prompt_scores)
        if not self.max_tokens and chunk.start + chunk.count == self.prompt_length:
            progress.end = End.LENGTH
        length = len(self.tokens)
        for index, token in enumerate(sampled):
            if token < 0:
                progress.end = End.NOT_A_NUMBER
                break
            self.tokens.append(token)
            stops = token in self.sampling.stop_token_ids
            if stops or self.generated == self.max_tokens:
                progress.end = End.STOP if stops else End.LENGTH
            if progress.end or (index + 1 < len(sampled) and token != self.draft[index]):
                break
        progress.tokens = self.tokens[length:]
        progress.scores = scores[chunk.scored : chunk.scored + len(progress.tokens)]
        if sampled and self.settles:
            progress.drafted = len(sampled) - 1
            self.computed, self.draft, self.settles = len(self.tokens) - 1, (), False
        return progress


@dataclass(slots=True)
class Progress:
    """What a step added to a request. Exactly one of a request's Progress has an `end`, unless it is cancelled."""

    request: Request
    tokens: Sequence[int] = ()
    scores: Sequence[Score] = ()
    prompt_scores: Sequence[Score] = ()
    vector: bytes = b""
    drafted: int = 0  # guesses that were checked
    proposal: Sequence[int] = ()  # a draft model's guesses at what follows
    end: End | None = None
