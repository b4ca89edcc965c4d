"""Runs the draft model after each step. Its entry at a position comes from the states there, and the next token."""

from collections.abc import Sequence
from itertools import accumulate, islice

import numpy as np
from torch import Tensor

from lorakeet.executor.model.eagle import Eagle
from lorakeet.executor.step.outputs import Outcome
from lorakeet.executor.step.rows import Rows
from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.pool import PagedPool
from lorakeet.kernels.step import PAGE_TOKENS, Step, StepBuffers, upload
from lorakeet.link.plan import Capacity, Chunk


class Proposer:
    def __init__(self, eagle: Eagle, kernels: Kernels, capacity: Capacity, rows: Rows, pool: PagedPool) -> None:
        self._eagle, self._kernels, self._rows = eagle, kernels, rows
        self._cache = kernels.allocate((capacity.kv_pages, *eagle.state.shape), eagle.state.dtype)
        self._buffers = StepBuffers(pool, rows.page_table, capacity.max_batch_tokens, [eagle.spec.rope.dim])

    def propose(self, outcome: Outcome, taps: Tensor) -> None:
        eagle, chunks = self._eagle, outcome.plan.chunks
        step = self._step([chunk._replace(slot=0) for chunk in chunks])
        following = self._rows.tokens[step.rows, (step.positions + 1).clamp(max=self._rows.tokens.shape[1] - 1)]
        hidden, final = eagle.forward(following, eagle.project(taps, step), self._cache, step)
        if not (starts := self._starts(outcome)):
            return
        places = upload([token for _, token, _ in starts], np.int64, taps.device)
        hidden, final, guesses = hidden[places], final[places], []
        rows = [chunks[index].row for index, _, _ in starts]
        # Each later guess needs an entry of its own, within the pages that its row has.
        lengths = [
            min(outcome.plan.proposals[row], PAGE_TOKENS * self._rows.page_counts[row] - position)
            for row, (_, _, position) in zip(rows, starts, strict=True)
        ]
        live = list(range(len(starts)))
        for depth in range(1, max(lengths) + 1):
            step = self._step([Chunk(0, rows[at], starts[at][2], 1, 0, 0) for at in live])
            ids = eagle.target_ids[eagle.logits(final, step).argmax(1)]
            guesses.append((live, ids))
            if kept := [place for place, at in enumerate(live) if lengths[at] > depth]:
                live, keep = [live[place] for place in kept], upload(kept, np.int64, taps.device)
                step = self._step([Chunk(0, rows[at], starts[at][2] + depth, 1, 0, 0) for at in live])
                hidden, final = eagle.forward(ids[keep], hidden[keep], self._cache, step)
        for members, ids in guesses:
            for at, token in zip(members, ids.tolist(), strict=True):
                outcome.proposals.setdefault(starts[at][0], []).append(token)

    @staticmethod
    def _starts(outcome: Outcome) -> list[tuple[int, int, int]]:
        """For each chunk that wants guesses: its index, and its last accepted token's place in the step and its row."""
        plan = outcome.plan
        if not plan.proposals or outcome.tokens is None:
            return []
        sampled, written, starts = iter(outcome.sampled()), {write[:2]: write[2] for write in plan.token_writes}, []
        for index, (chunk, end) in enumerate(zip(plan.chunks, accumulate(c.count for c in plan.chunks), strict=True)):
            tokens, position = list(islice(sampled, chunk.samples)), chunk.start + chunk.count - chunk.samples
            if tokens and chunk.row in plan.proposals:
                accepted = next(
                    at for at, token in enumerate(tokens) if written.get((chunk.row, position + at + 1)) != token
                )
                starts.append((index, end - chunk.samples + accepted, position + accepted))
        return starts

    def _step(self, spans: Sequence[Chunk]) -> Step:
        tokens, spec = sum(span.count for span in spans), self._eagle.spec
        shape = self._kernels.step_shape(tokens, len(spans), 0, spec.heads // spec.kv_heads, tokens)
        step = self._buffers.prepare(spans, shape)
        self._eagle.rotary.write(step.ropes[0], step.positions, step.rows, self._rows.prompt_lengths)
        return step
