"""The planner against a fake executor that keeps real page contents, so any misuse of memory changes a token."""

import random
from collections import Counter, deque

from hypothesis import given, settings
from hypothesis import strategies as st

from lorakeet.link.plan import Capacity, Result, Sampling, Score
from lorakeet.scheduler.policy import isolation
from lorakeet.scheduler.policy.planner import Planner
from lorakeet.scheduler.policy.request import Adapter, End, ImageTile, Request

PAGE, VOCAB, STOP = 4, 12, 0


def next_token(history):
    """`history` holds a (token, adapter number) for each position."""
    return hash(tuple(history)) % VOCAB


def adapter(number, pages):
    return Adapter(f"digest{number}", 10 * pages - 3, images=number, visual_digest="tower" * (number % 2))


class FakeExecutor:
    def __init__(self, capacity):
        self.capacity = capacity
        self.tokens, self.page_table, self.kv, self.slots, self.pool = {}, {}, {}, {}, {}
        self.features = {}

    def run(self, plan):
        for install in plan.installs:
            assert 1 <= install.slot <= self.capacity.adapter_slots
            assert max(install.pages) < self.capacity.adapter_pages
            self.slots[install.slot] = install
            self.pool |= dict.fromkeys(install.pages, install.images)
        for admission in plan.admissions:
            assert admission.row < self.capacity.rows
            self.tokens[admission.row] = dict(enumerate(admission.tokens))
        for row, position, token in plan.token_writes:
            self.tokens[row][position] = token
        for row, index, page in plan.page_writes:
            assert page < self.capacity.kv_pages
            self.page_table[row, index] = page
        assert sum(chunk.count for chunk in plan.chunks) <= self.capacity.max_batch_tokens
        assert [chunk.slot for chunk in plan.chunks] == sorted(chunk.slot for chunk in plan.chunks)
        for encoding in plan.encodings:
            assert max(encoding.pages) < self.capacity.feature_pages
            tower = self.slots[encoding.slot].images % 2 if encoding.slot else 0
            self.features |= {
                (encoding.pages[at // PAGE], at % PAGE): (encoding.pixels, at, tower) for at in range(encoding.count)
            }
        assert (
            len(plan.encodings) < 2 or sum(encoding.count for encoding in plan.encodings) <= self.capacity.image_tokens
        )
        placed = {
            (piece.row, piece.position + at - piece.offset): self.features[piece.pages[at // PAGE], at % PAGE]
            for piece in plan.placements
            for at in range(piece.offset, piece.offset + piece.count)
        }
        if self.capacity.recurrent:  # A chunk reads the state before it, which this very step must not be writing.
            written = {self.place(c.row, at) for c in plan.chunks for at in range(c.start, c.start + c.count)}
            assert not written & {self.place(chunk.row, chunk.start - 1) for chunk in plan.chunks if chunk.start}
        for chunk in plan.chunks:
            assert chunk.count > 0
            (number,) = {self.pool[page] for page in self.slots[chunk.slot].pages} if chunk.slot else {0}
            for position in range(chunk.start, chunk.start + chunk.count):
                value = placed.get((chunk.row, position), self.tokens[chunk.row][position])
                self.kv[self.place(chunk.row, position)] = value, number
        result = Result(plan.epoch, plan.step, [], {})
        for index, chunk in enumerate(plan.chunks):
            history = [self.kv[self.place(chunk.row, position)] for position in range(chunk.start + chunk.count)]
            lengths = range(len(history) - chunk.samples + 1, len(history) + 1)
            result.tokens.append([next_token(history[:length]) for length in lengths])
            result.scores[index] = [Score(chunk.start + at, (), ()) for at in range(chunk.scored)]
            if self.capacity.stages == 1:  # A pipeline's first stage does not see them.
                self.tokens[chunk.row] |= zip(lengths, result.tokens[-1], strict=True)
        return result

    def place(self, row, position):
        return self.page_table[row, position // PAGE], position % PAGE


class Simulation:
    def __init__(self, capacity, depth=2, rng=None):
        self.rng = rng
        self.planner, self.executor, self.depth = Planner(capacity), FakeExecutor(capacity), depth
        self.results, self.ends, self.output, self.scored = deque(), Counter(), {}, {}

    def add(self, request):
        self.planner.add(request)
        self.output[request], self.scored[request] = [], []
        return request

    def step(self):
        while len(self.results) < self.depth + self.planner.capacity.stages - 1 and (flight := self.planner.plan()):
            assert not any(isolation.is_suspect(request) for _, request in flight.work) or len(flight.work) == 1
            self.results.append(self.executor.run(flight.plan))
        self.ends.update(self.planner.turned_away)
        self.planner.turned_away.clear()
        self.apply()

    def apply(self):
        for progress in self.planner.apply(self.results.popleft()) if self.results else ():
            assert not self.ends[progress.request]
            self.output[progress.request] += progress.tokens
            self.scored[progress.request] += [score.logprob for score in progress.prompt_scores]
            self.ends[progress.request] += progress.end is not None
            self.advise(progress.request)
        self.planner.check()

    def advise(self, request):
        """Some requests have drafts, which are right for a while."""
        if self.rng and not request.end and request.generated and request.arrival % 2:
            truth = alone(request)[request.generated : request.max_tokens - 1][: self.rng.randrange(PAGE)]
            draft = [token if self.rng.random() < 0.7 else 1 for token in truth]
            request.lockstep, request.draft = bool(draft), () if request.unsampled else draft

    def crash(self):
        capacity, lost = self.planner.capacity, self.planner
        for guilty in isolation.blame(list({request for flight in lost.flights for _, request in flight.work})):
            self.ends[guilty] += guilty.end is None
            lost.end(guilty, End.CANCELLED)
        self.planner, self.executor, self.results = Planner(capacity), FakeExecutor(capacity), deque()
        for request in self.output:
            if request.end is None:
                request.unplace()
                self.planner.add(request)

    def finish(self):
        for _ in range(20_000):
            if not (self.results or self.planner.running or len(self.planner.waiting)):
                return
            self.step()
        raise AssertionError("the planner is stuck")


def alone(request):
    """What the request would give with the executor to itself."""
    tokens, number = request.tokens[: request.prompt_length], request.adapter.images if request.adapter else 0
    for tile in request.tiles:
        tokens[tile.start : tile.end] = [(tile.pixels, at, number % 2) for at in range(tile.count)]
    while len(tokens) < request.prompt_length + request.max_tokens:
        tokens.append(next_token([(token, number * (at >= request.adapter_from)) for at, token in enumerate(tokens)]))
        if tokens[-1] in request.sampling.stop_token_ids:
            break
    return tokens[request.prompt_length :]


def random_request(rng, context, adapters):
    # Few distinct prompts, so that prefixes are shared.
    prompt = [rng.choice([1] * 12 + [2]) for _ in range(rng.randint(1, context - 1))]
    max_tokens = rng.randint(0, context - len(prompt))
    sampling = Sampling(stop_token_ids=frozenset([STOP][: rng.randint(0, 1)]))
    request = Request(prompt, max_tokens, sampling, rng.choice([None, *adapters]), lockstep=rng.random() < 0.2)
    request.score_prompt = not max_tokens or rng.random() < 0.2
    request.adapter_from = rng.randrange(len(prompt)) if request.adapter and rng.random() < 0.3 else 0
    request.tenant, request.weight = rng.choice([("a", 1), ("a", 1), ("b", 3), ("c", 1)])
    start = rng.choice([0, 3, 99, 99])
    while not request.adapter_from and start + (count := 2 * (picture := rng.randint(1, 4)) - 1) <= len(prompt):
        request.tiles = [*request.tiles, ImageTile(start, count, bytes([picture]), picture)]
        start += count + rng.choice([0, 1, 99])
    return request


@settings(max_examples=400)
@given(
    seed=st.integers(0, 2**32),
    rows=st.integers(1, 6),
    budget=st.integers(1, 40),
    kv_pages=st.integers(1, 16),
    slots=st.integers(1, 4),
    pool_pages=st.integers(1, 8),
    depth=st.integers(1, 2),
    stages=st.integers(1, 2),
    images=st.tuples(st.integers(2, 6), st.integers(1, 12), st.booleans()),
)
def test_memory_adds_up_and_every_request_ends_once(
    seed, rows, budget, kv_pages, slots, pool_pages, depth, stages, images
):
    rng, context = random.Random(seed), min(40, kv_pages * PAGE)
    world = Simulation(
        Capacity(rows, context, budget, kv_pages, PAGE, slots, pool_pages, 10, *images, False, stages), depth, rng
    )
    adapters = [adapter(number, rng.randint(1, pool_pages)) for number in range(1, 6)]
    for _ in range(80):
        planner = world.planner
        if (roll := rng.random()) < 0.3:
            world.add(random_request(rng, context, adapters))
        elif roll < 0.36 and (live := [request for request in world.output if request.end is None]):
            planner.end(victim := rng.choice(live), End.CANCELLED)
            world.ends[victim] += 1
        elif roll < 0.38 and planner.lora.can_ever_hold(chosen := rng.choice(adapters)):
            planner.lora.pin(chosen)
        elif roll < 0.44:
            planner.lora.unpin(rng.choice(adapters).digest)
        elif roll < 0.47:
            world.crash()
        world.step()
    world.finish()

    (planner := world.planner).plan()
    assert planner.pages.available == kv_pages
    assert planner.features.pages.available == images[0]
    assert not planner.lora.in_use()
    for request, output in world.output.items():
        assert world.ends[request] == 1
        if request.end in (End.CANCELLED, End.NO_ROOM):
            assert output == alone(request)[: len(output)]
        else:
            assert output == alone(request)
            assert world.scored[request] == list(range(request.prompt_length - 1) if request.score_prompt else ())


def capacity(**changes):
    sizes = {"rows": 8, "max_context": 64, "max_batch_tokens": 64, "kv_pages": 100, "kv_page_tokens": PAGE}
    return Capacity(**sizes | {"adapter_slots": 8, "adapter_pages": 2, "adapter_page_bytes": 10} | changes)


def test_a_cold_adapter_is_not_starved_and_others_pass_it_meanwhile():
    world, hot, cold = Simulation(capacity()), [adapter(1, 1), adapter(2, 1)], adapter(3, 1)
    for resident in hot:
        world.add(Request([1], 10, Sampling(), resident))
    world.step()
    waiting, base = world.add(Request([1], 1, Sampling(), cold)), world.add(Request([1], 1, Sampling()))
    for step in range(16):
        world.add(Request([1], 5, Sampling(), hot[step % 2]))
        world.step()
        if step == 3:
            assert (base.end, waiting.end) == (End.LENGTH, None)
    assert waiting.end is End.LENGTH


def test_an_adapter_in_the_middle_of_a_chunked_prefill_is_not_evicted():
    world = Simulation(capacity(max_batch_tokens=3, adapter_pages=1))
    long, other = (world.add(Request([number] * 31, 2, Sampling(), adapter(number, 1))) for number in (1, 2))
    world.finish()
    assert (world.output[long], world.output[other]) == (alone(long), alone(other))


def test_the_newest_request_is_preempted_and_loses_no_token():
    world = Simulation(capacity(kv_pages=8, max_context=32))
    requests = [world.add(Request([number], 30, Sampling())) for number in (1, 2, 3)]
    world.finish()
    assert world.planner.events["preemptions"] > 0
    assert [world.output[request] for request in requests] == [alone(request) for request in requests]


def test_prefixes_are_shared_within_an_adapter_only():
    world = Simulation(capacity())
    requests = [
        world.add(Request([5] * 13, 1, Sampling(), which)) for which in (None, adapter(1, 1), adapter(2, 1)) * 2
    ]
    world.finish()
    assert [request.cached_tokens for request in requests] == [0, 0, 0, 12, 12, 12]
