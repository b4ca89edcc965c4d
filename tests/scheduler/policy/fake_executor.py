"""An executor without tensors that keeps real page contents, so that any misuse of memory changes a token."""

from collections import deque
from operator import attrgetter

from lorakeet.link.plan import Result, Score
from lorakeet.scheduler.policy.request import Adapter

PAGE = 4  # tokens
VOCAB = 12
ADAPTER_PAGE_BYTES = 10
BASE = 0  # the number that stands for no adapter
GARBAGE = -1  # and for what an unfinished copy leaves in the pool


def next_token(history, mask=b""):
    """The fake model. `history` holds a token, or an image feature, and an adapter's number for each position."""
    return (hash(tuple(history)) + sum(mask)) % VOCAB


def mask_after(tokens):
    """The fake grammar. Its masks shift the draw, so a missing one always changes a token, and a stale one mostly."""
    return bytes([1 + hash(tuple(tokens)) % (VOCAB - 1)])


def changes_tower(number):
    return number % 2 == 1


def adapter(number, pages):
    """An adapter that has its number in place of its handles, and does not quite fill its last page."""
    visual_digest = "tower" if changes_tower(number) else ""
    return Adapter(f"digest{number}", ADAPTER_PAGE_BYTES * pages - 3, handles=number, visual_digest=visual_digest)


def output_alone(request):
    """What a request would give with the executor to itself."""
    number = request.adapter.handles if request.adapter else BASE
    inputs = list(request.prompt)
    for tile in request.tiles:
        inputs[tile.start : tile.end] = [(tile.pixels, index, changes_tower(number)) for index in range(tile.count)]

    output = []
    while len(output) < request.max_tokens:
        history = []
        for position, value in enumerate(inputs + output):
            history.append((value, number if position >= request.adapter_from else BASE))
        mask = mask_after([*request.prompt, *output]) if request.guidance.is_masked else b""
        output.append(next_token(history, mask))
        if output[-1] in request.sampling.stop_token_ids:
            break
    return output


def positions_of(chunk):
    return range(chunk.start, chunk.start + chunk.count)


class FakeExecutor:
    def __init__(self, capacity):
        self.capacity = capacity
        self.tokens = {}  # by row, then by position
        self.page_tables = {}  # by table row, then by index
        self.kv = {}  # by page and offset: the group, whether it is rotated as long, and the history so far
        self.admitted_lengths = {}  # by row
        self.row_states = {}  # by row
        self.states = {}  # by number: the history taken in for good, and the guesses after it
        self.settled = {}  # by row: the length of that history, as the real executor tracks it
        self.features = {}  # by page and offset
        self.adapter_pages = {}  # by slot
        self.pool = {}  # by page: an adapter's number
        self.copies = deque()  # that have begun and not ended
        self.undrawn = {}  # by row: the history that it kept when its mask was late

    def run(self, plan, masks=None):
        self._check_limits(plan)
        self._update_tables(plan)
        if self.capacity.recurrent:
            self._check_states_are_not_being_written(plan)
        self._encode_images(plan)
        self._copy_states(plan.restores)
        histories = self._write_kv(plan)
        for chunk in plan.chunks:
            self._check_kv_reads(chunk, histories[chunk.row])
            if self.capacity.states:
                self._run_recurrence(chunk, histories[chunk.row])
        self._copy_states(plan.snapshots)
        return self._sample(plan, histories, masks.by_row if plan.masked_rows else {})

    def end_copy(self, fails):
        """Ends the oldest copy, and returns its slot. It writes only now, wherever its pages have gone meanwhile."""
        install = self.copies.popleft()
        self._write_adapter(install, GARBAGE if fails else install.handles)
        return install.slot

    def _check_limits(self, plan):
        assert not (plan.installs if self.capacity.background_copies else plan.copies)
        for install in plan.installs + plan.copies:
            assert 1 <= install.slot <= self.capacity.adapter_slots
            assert max(install.pages) < self.capacity.adapter_pages
        for admission in plan.admissions:
            assert admission.row < self.capacity.rows
            assert admission.state < max(1, self.capacity.states)
        for table_row, index, page in plan.page_writes:
            assert table_row < self.capacity.groups * self.capacity.rows
            assert index * PAGE < self.capacity.max_context
            assert page < self.capacity.kv_pages
        cells = {(table_row, index) for table_row, index, _ in plan.page_writes}
        assert len(cells) == len(plan.page_writes), "a device applies writes to one cell in any order"
        rows = [chunk.row for chunk in [*plan.chunks, *plan.late_draws]]
        assert len(set(rows)) == len(rows)
        for encoding in plan.encodings:
            assert max(encoding.pages) < self.capacity.feature_pages
        if len(plan.encodings) > 1:
            assert sum(encoding.count for encoding in plan.encodings) <= self.capacity.image_tokens
        assert all(chunk.count > 0 for chunk in plan.chunks)
        assert sum(chunk.count for chunk in plan.chunks) + len(plan.late_draws) <= self.capacity.max_batch_tokens
        slots = [chunk.slot for chunk in plan.chunks]
        assert slots == sorted(slots)

    def _update_tables(self, plan):
        for install in plan.installs:
            self._write_adapter(install, install.handles)
        for install in plan.copies:
            for earlier in self.copies:
                assert earlier.slot != install.slot
                assert set(earlier.pages).isdisjoint(install.pages)
            self._write_adapter(install, GARBAGE)
            self.copies.append(install)
        for admission in plan.admissions:
            self.tokens[admission.row] = dict(enumerate(admission.tokens))
            self.admitted_lengths[admission.row] = len(admission.tokens)
            self.row_states[admission.row] = admission.state
            self.settled.pop(admission.row, None)
            self.undrawn.pop(admission.row, None)
            for group in range(self.capacity.groups):
                self.page_tables[self.capacity.table_row(group, admission.row)] = {}
        for row, position, token in plan.token_writes:
            self.tokens[row][position] = token
        for table_row, index, page in plan.page_writes:
            self.page_tables[table_row][index] = page

    def _write_adapter(self, install, number):
        self.adapter_pages[install.slot] = install.pages
        for page in install.pages:
            self.pool[page] = number

    def _check_states_are_not_being_written(self, plan):
        """A chunk reads the recurrent state before it, which this very step must not be writing."""
        written = set()
        for chunk in plan.chunks:
            written.update(self._kv_address(chunk.row, position) for position in positions_of(chunk))
        read = {self._kv_address(chunk.row, chunk.start - 1) for chunk in plan.chunks if chunk.start}
        assert not written & read

    def _encode_images(self, plan):
        for encoding in plan.encodings:
            is_adapted = changes_tower(self._adapter_in(encoding.slot))
            for index in range(encoding.count):
                self.features[encoding.pages[index // PAGE], index % PAGE] = (encoding.pixels, index, is_adapted)

    def _copy_states(self, copies):
        for source, target in copies:
            assert target < self.capacity.states
            self.states[target] = self.states[source]

    def _write_kv(self, plan):
        """Returns each row's history. As in a real model, what a position stores depends on all before it."""
        placed = {}  # features, by row and position
        for placement in plan.placements:
            for step in range(placement.count):
                index = placement.offset + step
                feature = self.features[placement.pages[index // PAGE], index % PAGE]
                placed[placement.row, placement.position + step] = feature
        histories = {}
        for chunk in sorted(plan.chunks, key=attrgetter("start")):  # A chunk may go on from another's new pages.
            number = self._adapter_in(chunk.slot)
            history = ()
            if chunk.start:
                *_, history = self.kv[self._kv_address(chunk.row, chunk.start - 1)]
            for position in positions_of(chunk):
                value = placed.get((chunk.row, position), self.tokens[chunk.row][position])
                history += ((value, number),)
                is_long = self._is_long(max(position + 1, self.admitted_lengths[chunk.row]))
                for group in range(self.capacity.groups):
                    self.kv[self._kv_address(chunk.row, position, group)] = (group, is_long, history)
            histories[chunk.row] = history
        return histories

    def _check_kv_reads(self, chunk, history):
        """Comes after all of a step's writes, so a page that is given away too early shows."""
        assert len(history) == chunk.start + chunk.count
        for position, (value, _) in enumerate(history):
            is_image_feature = isinstance(value, tuple)
            assert is_image_feature or value == self.tokens[chunk.row].get(position, value)
        is_long = self._is_long(max(len(history), self.admitted_lengths[chunk.row]))
        for group in range(self.capacity.groups):
            first = 0
            if group >= self.capacity.full_groups:
                first = max(0, chunk.start - self.capacity.window + 1)
            for position in range(first, len(history)):
                stored = self.kv[self._kv_address(chunk.row, position, group)]
                assert stored == (group, is_long, history[: position + 1])

    def _is_long(self, length):
        return 0 < self.capacity.restart_length < length

    def _run_recurrence(self, chunk, history):
        """A state cannot be wound back, and takes in guesses only when the next chunk shows that they were right."""
        state = self.row_states[chunk.row]
        if chunk.start:
            taken_in, guesses = self.states[state]
            accepted = chunk.start - self.settled.get(chunk.row, chunk.start)
            assert accepted >= 0
            assert taken_in + guesses[:accepted] == history[: chunk.start]
        settled = len(history) - max(0, chunk.samples - 1)
        self.settled[chunk.row] = settled
        self.states[state] = (history[:settled], history[settled:])

    def _sample(self, plan, histories, masks):
        assert not self.undrawn.keys() & histories.keys(), "a row ran on from a token that had no mask"
        for chunk in plan.late_draws:
            histories[chunk.row] = self.undrawn.pop(chunk.row)
        for row in set(plan.masked_rows) - masks.keys():
            self.undrawn[row] = histories[row]

        result = Result(plan.epoch, plan.step, tokens=[], scores={})
        for index, chunk in enumerate([*plan.chunks, *plan.late_draws]):
            end = chunk.start + chunk.count
            history = histories[chunk.row]
            new_positions = range(end - chunk.samples + 1, end + 1)
            sampled = [next_token(history[:position], masks.get(chunk.row, b"")) for position in new_positions]
            result.tokens.append(sampled)
            if chunk.scored:  # A score is its own position, so that a test can tell which ones came back.
                result.scores[index] = [Score(position, (), ()) for position in positions_of(chunk)[: chunk.scored]]
            if self.capacity.stages == 1:  # A pipeline's first stage does not see what is sampled.
                self.tokens[chunk.row].update(zip(new_positions, sampled, strict=True))
        return result

    def _adapter_in(self, slot):
        if not slot:
            return BASE
        numbers = {self.pool[page] for page in self.adapter_pages[slot]}
        assert GARBAGE not in numbers, "a row ran before its adapter's copy had ended, or after it failed"
        assert len(numbers) == 1, "a part of the adapter was overwritten"
        return numbers.pop()

    def _kv_address(self, row, position, group=0):
        table = self.page_tables[self.capacity.table_row(group, row)]
        return table[position // PAGE], position % PAGE
