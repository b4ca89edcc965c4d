"""Chooses each token's experts, sorts the choices by expert into tiles, and adds the experts' outputs up again.

A choice is one token's one expert. Its index is token * CHOSEN plus its place in the token's order of preference.
"""

import triton
import triton.language as tl

TOKEN_BLOCK = tl.constexpr(16)  # that one program routes. Padding fills the last block, and chooses no expert.
SORT_BLOCK = tl.constexpr(1024)  # choices that a program scans at a time
COMBINE_BLOCK = tl.constexpr(1024)  # columns that one program adds

# The columns of the table of tiles. A tile is some neighbouring sorted choices, of one expert.
TILE_FIELDS = tl.constexpr(3)
TILE_EXPERT = tl.constexpr(0)
TILE_FIRST = tl.constexpr(1)
TILE_COUNT = tl.constexpr(2)


@triton.jit(do_not_specialize=["first_expert"])
def choose_experts(
    logits: tl.tensor,  # [tokens, EXPERTS]
    choice_bias: tl.tensor,
    choices: tl.tensor,  # [tokens, CHOSEN] int32: an expert of this executor's stacks, or OWN_EXPERTS for any other
    weights: tl.tensor,  # [tokens, CHOSEN] float32
    token_count: tl.tensor,
    first_expert: tl.tensor,
    EXPERTS: tl.constexpr,
    OWN_EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    CHOSEN: tl.constexpr,
    CHOSEN_BLOCK: tl.constexpr,
    BY_SIGMOID: tl.constexpr,
    HAS_CHOICE_BIAS: tl.constexpr,
    NORMALISES: tl.constexpr,
    EPS: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    """Grid: blocks of tokens."""
    rows = (tl.program_id(0) * TOKEN_BLOCK + tl.arange(0, TOKEN_BLOCK))[:, None]
    is_real = rows < tl.load(token_count)
    experts = tl.arange(0, EXPERT_BLOCK)[None, :]
    exists = experts < EXPERTS
    preferences = tl.load(logits + rows * EXPERTS + experts, is_real & exists, other=0.0).to(tl.float32)
    preferences = tl.where(exists, preferences, float("-inf"))
    if BY_SIGMOID:
        scores = tl.sigmoid(preferences)
    else:
        scores = tl.exp(preferences - tl.max(preferences, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    if HAS_CHOICE_BIAS:
        preferences = scores + tl.load(choice_bias + experts, exists, other=float("-inf"))
    # A NaN still reaches the token's output, through its weights.
    preferences = tl.where(preferences > float("-inf"), preferences, float("-inf"))

    places = tl.arange(0, CHOSEN_BLOCK)[None, :]
    chosen = tl.zeros((TOKEN_BLOCK, CHOSEN_BLOCK), tl.int32)
    chosen_scores = tl.zeros((TOKEN_BLOCK, CHOSEN_BLOCK), tl.float32)
    for place in range(CHOSEN):
        best = tl.argmax(preferences, 1, keep_dims=True)
        best_score = tl.sum(tl.where(experts == best, scores, 0.0), 1, keep_dims=True)
        chosen = tl.where(places == place, best, chosen)
        chosen_scores = tl.where(places == place, best_score, chosen_scores)
        preferences = tl.where(experts == best, float("-inf"), preferences)
    if NORMALISES:
        chosen_scores /= tl.sum(chosen_scores, 1, keep_dims=True) + EPS

    own = chosen - first_expert
    own = tl.where(is_real & (own >= 0) & (own < OWN_EXPERTS), own, OWN_EXPERTS)
    wanted = places < CHOSEN
    tl.store(choices + rows * CHOSEN + places, own, wanted)
    tl.store(weights + rows * CHOSEN + places, chosen_scores * SCALE, wanted)


@triton.jit(do_not_specialize=["tile_size"])
def sort_choices(
    choices: tl.tensor,
    sorted_choices: tl.tensor,  # their indices, by expert and then in order
    tiles: tl.tensor,
    tile_count: tl.tensor,
    choice_count: tl.tensor,  # with padding
    tile_size: tl.tensor,
    OWN_EXPERTS: tl.constexpr,
    BINS: tl.constexpr,  # more than OWN_EXPERTS
) -> None:
    """A counting sort. Each program counts for itself, which costs less than another launch. Grid: experts."""
    expert = tl.program_id(0)
    counts = tl.zeros((BINS,), tl.int32)
    for block in range(0, choice_count, SORT_BLOCK):
        indices = block + tl.arange(0, SORT_BLOCK)
        counts += tl.histogram(tl.load(choices + indices, indices < choice_count, other=OWN_EXPERTS), BINS)
    bins = tl.arange(0, BINS)
    earlier_counts = tl.where(bins < expert, counts, 0)
    first = tl.sum(earlier_counts)
    first_tile = tl.sum(tl.cdiv(earlier_counts, tile_size))
    count = tl.sum(tl.where(bins == expert, counts, 0))

    own_tiles = tl.cdiv(count, tile_size)
    if expert == OWN_EXPERTS - 1:
        tl.store(tile_count, first_tile + own_tiles)
    for index in range(own_tiles):
        tile = tiles + (first_tile + index) * TILE_FIELDS
        tl.store(tile + TILE_EXPERT, expert)
        tl.store(tile + TILE_FIRST, first + index * tile_size)
        tl.store(tile + TILE_COUNT, tl.minimum(tile_size, count - index * tile_size))

    if count > 0:
        for block in range(0, choice_count, SORT_BLOCK):
            indices = block + tl.arange(0, SORT_BLOCK)
            is_own = tl.load(choices + indices, indices < choice_count, other=OWN_EXPERTS) == expert
            tl.store(sorted_choices + first + tl.cumsum(is_own.to(tl.int32)) - 1, indices, is_own)
            first += tl.sum(is_own.to(tl.int32))


@triton.jit
def read_tile(
    tiles: tl.tensor, index: tl.tensor, sorted_choices: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a tile's expert, its choices as one column, and which rows of that column it has."""
    tile = tiles + index * TILE_FIELDS
    rows = tl.arange(0, TILE)[:, None]
    has_row = rows < tl.load(tile + TILE_COUNT)
    choices = tl.load(sorted_choices + tl.load(tile + TILE_FIRST) + rows, has_row, other=0).to(tl.int64)
    return tl.load(tile + TILE_EXPERT), choices, has_row


@triton.jit
def combine_experts(
    outputs: tl.tensor,  # [choices, WIDTH]
    choices: tl.tensor,
    weights: tl.tensor,
    y: tl.tensor,
    WIDTH: tl.constexpr,
    OWN_EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
) -> None:
    """Adds a token's experts in a fixed order, so that every run rounds alike. Grid: tokens, blocks of columns."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COMBINE_BLOCK + tl.arange(0, COMBINE_BLOCK)
    total = tl.zeros((COMBINE_BLOCK,), tl.float32)
    for place in tl.static_range(CHOSEN):
        choice = token * CHOSEN + place
        written = tl.where(tl.load(choices + choice) < OWN_EXPERTS, WIDTH, 0)
        output = tl.load(outputs + choice * WIDTH + columns, columns < written, other=0.0)
        total += tl.load(weights + choice) * output.to(tl.float32)
    tl.store(y + token * WIDTH + columns, total.to(y.dtype.element_ty), columns < WIDTH)
