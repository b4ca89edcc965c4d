"""A request, as the planner sees it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from lorakeet.plan import AdapterImage, Handle, Pooling, Sampling, Score


@dataclass(frozen=True, eq=False)
class Adapter:
    digest: str
    size: int  # bytes in the pool
    image: AdapterImage
    visual_digest: str = ""  # of its changes to the image encoder, if it has any


@dataclass(frozen=True)
class Tile:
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
    lockstep: bool = False  # sits plans out until its last token is known
    tiles: Sequence[Tile] = ()
    embeddings: Handle | None = None
    pooling: Pooling = Pooling.NONE
    salt: bytes = b""  # Only requests with the same one share KV pages.

    prompt_length: int = field(init=False)
    end: End | None = None
    arrival: int = 0
    row: int | None = None
    pages: list[int] = field(default_factory=list)
    page_hashes: list[bytes] = field(default_factory=list)
    published: int = 0  # pages offered to the prefix cache
    computed: int = 0  # positions whose keys and values exist, or will once the plans in flight have run
    scored: int = 0  # prompt positions whose following token's score has come back
    unsampled: int = 0  # tokens that plans in flight will add
    plans: int = 0  # in flight, that include it
    cached_tokens: int | None = None
    encoded_tiles: int = 0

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
        if self.unsampled and (self.lockstep or self.generated + self.unsampled >= self.max_tokens):
            return 0
        behind = len(self.tokens) + self.unsampled - self.computed
        # A chunk has one adapter, so it stops where the adapter starts.
        return min(behind, self.adapter_from - self.computed) if self.computed < self.adapter_from else behind


@dataclass(slots=True)
class Progress:
    """What a step added to a request. Exactly one of a request's Progress has an `end`, unless it is cancelled."""

    request: Request
    tokens: Sequence[int] = ()
    scores: Sequence[Score] = ()
    prompt_scores: Sequence[Score] = ()
    vector: bytes = b""
    end: End | None = None
