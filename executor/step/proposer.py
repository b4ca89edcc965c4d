"""Runs the draft model after each step. Its entry at a position comes from the states there, and the next token.

Only the device knows how much of each row's last draft was right, and nothing here waits to learn it.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lorakeet.executor.model.eagle import Eagle
from lorakeet.executor.model.state import Cache
from lorakeet.executor.step.outputs import Outcome
from lorakeet.executor.step.replays import LateCompiles, Replays
from lorakeet.executor.step.rows import Rows
from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.pool import PagedPool
from lorakeet.kernels.step import PAGE_TOKENS, Step, StepBuffers, move_back, upload
from lorakeet.link.chunks import Chunk
from lorakeet.link.plan import Capacity, Plan

NO_GUESS = -2  # It equals no token, and no failed draw either.


class Proposal(NamedTuple):
    """The guesses that one row wants. They start from the last of its tokens that this step accepts."""

    chunk_index: int
    row: int
    length: int
    draft: list[int]  # the guesses with which the row's chunk ends
    first_draw: int  # among the step's draws, the one that the first of those must equal
    last_place: int  # of the chunk's last token in the step
    last_position: int  # of that token in its row


class Proposer:
    def __init__(
        self,
        eagle: Eagle,
        cache: Cache,
        kernels: Kernels,
        capacity: Capacity,
        rows: Rows,
        pool: PagedPool,
        target_states: Tensor,
        late_compiles: LateCompiles,
    ) -> None:
        """Each step leaves its tokens' states in `target_states`."""
        self._eagle = eagle
        self._kernels = kernels
        self._rows = rows
        self._cache = cache.pages
        self._max_tokens = capacity.max_batch_tokens
        self._catch_ups = Replays(kernels, late_compiles)
        self._rounds = Replays(kernels, late_compiles)

        # The passes read only these fixed buffers, so that they can be replayed.
        self._buffers = StepBuffers(pool, cache.page_table, self._max_tokens, eagle.rotary.widths)
        self._target_states = target_states
        self._guesses = kernels.allocate((self._max_tokens,), torch.int64)  # each proposal's latest
        self._states = kernels.allocate((self._max_tokens, eagle.width), kernels.activation_dtype)

    def propose(self, outcome: Outcome) -> None:
        """Adds the step's tokens to the draft's cache, and lets `outcome` read the guesses that the plan wants."""
        step = self._prepare(outcome.plan.chunks)
        caught_up = self._catch_ups.run(step.shape, partial(self._catch_up, step))
        # With the longest first, those that are still growing are always the first few.
        proposals = sorted(self._wanted(outcome.plan), key=attrgetter("length"), reverse=True)
        if not proposals:
            return
        assert outcome.drawn is not None
        rejected = self._count_rejected(proposals, outcome.drawn)
        last_places = upload([proposal.last_place for proposal in proposals], np.int64, self._kernels.device)
        states, head_input = caught_up[last_places - rejected].chunk(2, dim=1)
        self._guess(states, head_input.contiguous(), self._prepare_round(proposals, depth=0))

        by_depth = self._guesses.new_zeros(proposals[0].length, len(proposals))
        by_depth[0] = self._guesses[: len(proposals)]
        for depth in range(1, len(by_depth)):
            growing = [proposal for proposal in proposals if proposal.length > depth]
            by_depth[depth, : len(growing)] = self._run_round(growing, depth, rejected[: len(growing)])
        outcome.read_proposals = partial(_by_chunk, proposals, by_depth.to("cpu", non_blocking=True))

    def forget_captures(self) -> None:
        self._catch_ups.forget()
        self._rounds.forget()

    def _catch_up(self, step: Step) -> Tensor:
        """Returns each token's state for a next guess, and beside it the head's input."""
        eagle = self._eagle
        tokens = self._rows.tokens
        following = tokens[step.rows, (step.positions + 1).clamp(max=tokens.shape[1] - 1)]
        eagle.rotary.write(step, step.shape.tokens, self._rows.prompt_lengths)
        projected = eagle.project(self._target_states[: step.shape.tokens], step)
        return torch.cat(eagle.forward(following, projected, self._cache, step), dim=1)

    def _wanted(self, plan: Plan) -> Iterator[Proposal]:
        if not plan.proposals:
            return
        written = {(row, position): token for row, position, token in plan.token_writes}
        place = 0
        draws = 0
        for index, chunk in enumerate(plan.chunks):
            end = chunk.start + chunk.count
            last_position = end - 1
            # Each later guess needs an entry of its own, within the pages that its row has.
            room = PAGE_TOKENS * self._rows.page_counts[chunk.row] - last_position
            length = min(plan.proposals.get(chunk.row, 0), room)
            if chunk.samples and length > 0:
                drafted = chunk.samples - 1
                guessed_positions = range(end - drafted, end)
                yield Proposal(
                    chunk_index=index,
                    row=chunk.row,
                    length=length,
                    draft=[written[chunk.row, position] for position in guessed_positions],
                    first_draw=draws,
                    last_place=place + chunk.count - 1,
                    last_position=last_position,
                )
            place += chunk.count
            draws += chunk.samples

    def _count_rejected(self, proposals: Sequence[Proposal], drawn: Tensor) -> Tensor:
        """Returns, for each proposal, how many tokens of its draft lie at or after the first wrong one."""
        longest = max(len(proposal.draft) for proposal in proposals)
        drafts = np.full((len(proposals), longest), NO_GUESS)
        draws = np.zeros_like(drafts)
        for index, proposal in enumerate(proposals):
            count = len(proposal.draft)
            drafts[index, :count] = proposal.draft
            draws[index, :count] = range(proposal.first_draw, proposal.first_draw + count)

        guesses, places = upload([drafts, draws], np.int64, self._kernels.device)
        has_gone_wrong = (drawn[places] != guesses).cumsum(1) > 0
        return torch.sum(has_gone_wrong & (guesses != NO_GUESS), dim=1, dtype=torch.int32)

    def _run_round(self, proposals: Sequence[Proposal], depth: int, rejected: Tensor) -> Tensor:
        """Returns one more guess for each proposal."""
        step = self._prepare_round(proposals, depth)
        move_back(step, rejected)
        return self._rounds.run(step.shape, partial(self._guess_again, step))[: len(proposals)]

    def _guess_again(self, step: Step) -> Tensor:
        eagle = self._eagle
        tokens = step.shape.tokens
        eagle.rotary.write(step, tokens, self._rows.prompt_lengths)
        states, head_input = eagle.forward(self._guesses[:tokens], self._states[:tokens], self._cache, step)
        self._guess(states, head_input, step)
        return self._guesses

    def _guess(self, states: Tensor, head_input: Tensor, step: Step) -> None:
        """Leaves the next round its inputs."""
        count = len(states)
        self._guesses[:count] = self._eagle.target_ids[self._eagle.logits(head_input, step).argmax(1)]
        self._states[:count] = states

    def _prepare_round(self, proposals: Sequence[Proposal], depth: int) -> Step:
        """Places each row's token as if all of its draft was right."""
        chunks = [
            Chunk(slot=0, row=proposal.row, start=proposal.last_position + depth, count=1, scored=0, samples=0)
            for proposal in proposals
        ]
        return self._prepare(chunks)

    def _prepare(self, chunks: Sequence[Chunk]) -> Step:
        tokens = sum(chunk.count for chunk in chunks)
        group = self._eagle.query_group
        shape = self._kernels.step_shape(tokens, len(chunks), rank=0, group=group, max_tokens=self._max_tokens)
        return self._buffers.prepare([chunk._replace(slot=0) for chunk in chunks], shape)


def _by_chunk(proposals: Sequence[Proposal], by_depth: Tensor) -> dict[int, list[int]]:
    by_proposal = zip(proposals, by_depth.T.tolist(), strict=True)
    return {proposal.chunk_index: guesses[: proposal.length] for proposal, guesses in by_proposal}
