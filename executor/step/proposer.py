"""Runs the draft model after each step. Its entry at a position comes from the states there, and the next token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from torch import Tensor

from lorakeet.executor.model.eagle import Eagle
from lorakeet.executor.model.state import Cache
from lorakeet.executor.step.outputs import Outcome
from lorakeet.executor.step.rows import Rows
from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.pool import PagedPool
from lorakeet.kernels.step import PAGE_TOKENS, Step, StepBuffers, upload
from lorakeet.link.plan import Capacity, Chunk


@dataclass(frozen=True)
class Proposal:
    """The guesses that one row wants. They start from the last of its tokens that this step accepted."""

    chunk_index: int
    row: int
    place: int  # of that token in the step
    position: int  # of that token in its row
    length: int


class Proposer:
    def __init__(
        self, eagle: Eagle, cache: Cache, kernels: Kernels, capacity: Capacity, rows: Rows, pool: PagedPool
    ) -> None:
        self._eagle = eagle
        self._kernels = kernels
        self._rows = rows
        self._cache = cache.pages
        self._buffers = StepBuffers(pool, cache.page_table, capacity.max_batch_tokens, eagle.rotary.widths)

    def propose(self, outcome: Outcome, target_states: Tensor) -> None:
        """Adds the step's tokens to the draft's cache, and puts the guesses that the plan wants in `outcome`."""
        hidden, head_input = self._catch_up(outcome.plan.chunks, target_states)
        proposals = list(self._wanted(outcome))
        if not proposals:
            return
        places = upload([proposal.place for proposal in proposals], np.int64, self._kernels.device)
        # Every round is launched before any is read, since reading waits for the device.
        rounds = list(self._guess(proposals, hidden[places], head_input[places]))
        for guessing, ids in rounds:
            for proposal, token in zip(guessing, ids.tolist(), strict=True):
                outcome.proposals.setdefault(proposal.chunk_index, []).append(token)

    def _catch_up(self, chunks: Sequence[Chunk], target_states: Tensor) -> tuple[Tensor, Tensor]:
        step = self._step([chunk._replace(slot=0) for chunk in chunks])
        tokens = self._rows.tokens
        following = tokens[step.rows, (step.positions + 1).clamp(max=tokens.shape[1] - 1)]
        return self._eagle.forward(following, self._eagle.project(target_states, step), self._cache, step)

    def _wanted(self, outcome: Outcome) -> Iterator[Proposal]:
        plan = outcome.plan
        if not plan.proposals or outcome.tokens is None:
            return
        sampled = iter(outcome.sampled())
        drafted = {(row, position): token for row, position, token in plan.token_writes}
        chunk_end = 0
        for index, chunk in enumerate(plan.chunks):
            chunk_end += chunk.count
            tokens = list(islice(sampled, chunk.samples))
            if not tokens or chunk.row not in plan.proposals:
                continue
            first_position = chunk.start + chunk.count - chunk.samples
            accepted = 0
            while drafted.get((chunk.row, first_position + accepted + 1)) == tokens[accepted]:
                accepted += 1
            position = first_position + accepted
            # Each later guess needs an entry of its own, within the pages that its row has.
            room = PAGE_TOKENS * self._rows.page_counts[chunk.row] - position
            yield Proposal(
                chunk_index=index,
                row=chunk.row,
                place=chunk_end - chunk.samples + accepted,
                position=position,
                length=min(plan.proposals[chunk.row], room),
            )

    def _guess(
        self, proposals: list[Proposal], hidden: Tensor, head_input: Tensor
    ) -> Iterator[tuple[list[Proposal], Tensor]]:
        """Each round yields the proposals that are still growing, and one more token for each."""
        eagle = self._eagle
        step = self._step_of_one_token(proposals, depth=0)
        for depth in range(1, max(proposal.length for proposal in proposals) + 1):
            ids = eagle.target_ids[eagle.logits(head_input, step).argmax(1)]
            yield proposals, ids

            unfinished = [index for index, proposal in enumerate(proposals) if proposal.length > depth]
            if not unfinished:
                return
            proposals = [proposals[index] for index in unfinished]
            kept = upload(unfinished, np.int64, self._kernels.device)
            step = self._step_of_one_token(proposals, depth)
            hidden, head_input = eagle.forward(ids[kept], hidden[kept], self._cache, step)

    def _step_of_one_token(self, proposals: Sequence[Proposal], depth: int) -> Step:
        chunks = [
            Chunk(slot=0, row=proposal.row, start=proposal.position + depth, count=1, scored=0, samples=0)
            for proposal in proposals
        ]
        return self._step(chunks)

    def _step(self, chunks: Sequence[Chunk]) -> Step:
        tokens = sum(chunk.count for chunk in chunks)
        shape = self._kernels.step_shape(tokens, len(chunks), rank=0, group=self._eagle.query_group, max_tokens=tokens)
        step = self._buffers.prepare(chunks, shape)
        self._eagle.rotary.write(step, tokens, self._rows.prompt_lengths)
        return step
