"""The running requests, one to a row. Their tokens stay on the device, where the sampler appends to them."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from lorakeet.executor.step.sampler import Sampler
from lorakeet.executor.step.uploads import upload_together
from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.records import Integers
from lorakeet.kernels.step import Guesses, staged
from lorakeet.link.chunks import Chunk
from lorakeet.link.plan import Admission, Capacity, Plan
from lorakeet.link.shared_memory import Memory

UNSCORED = -1  # as a number of alternatives


class Rows:
    """What the executor keeps of each running request between steps. Every table and dict is indexed by row."""

    def __init__(self, kernels: Kernels, capacity: Capacity) -> None:
        pages_per_row = capacity.pages_for(capacity.max_context)
        self.tokens = kernels.allocate((capacity.rows, capacity.max_context), torch.int32)
        self._stacked_tables = kernels.allocate((capacity.groups * capacity.rows, pages_per_row), torch.int32)
        self.page_tables = self._stacked_tables.split(capacity.rows)  # by group
        self.state_table = kernels.allocate((capacity.rows, 1), torch.int32)
        self.prompt_lengths = kernels.allocate((capacity.rows,), torch.int32)  # as RoPE counts them
        self.sampler = Sampler(kernels, self.tokens)
        self.alternatives = np.full(capacity.rows, UNSCORED)  # to report with each sampled token
        self.scores_processed = np.zeros(capacity.rows, bool)
        self.pools = np.zeros(capacity.rows, bool)
        self.page_counts: dict[int, int] = {}  # in the first group, and so in every full one
        # Prompts that came as embeddings wait here, on the host, until their last chunk has run.
        self.embeddings: dict[int, Tensor] = {}
        # Mean pooling adds up the hidden states of a prompt's chunks here.
        self.hidden_sums: dict[int, Tensor] = {}
        # A row whose mask was late keeps its last hidden state here, until it draws from it.
        self.undrawn: dict[int, Tensor] = {}
        self._capacity = capacity
        self._admissions: dict[int, Admission] = {}
        self._settled: dict[int, int] = {}  # how many tokens the row's recurrent state has taken in for good

    def __getitem__(self, row: int) -> Admission:
        return self._admissions[row]

    def admit(self, admission: Admission, memory: Memory | None) -> None:
        """Gives a row to a new request. `memory` is None on a pipeline's later stages, which read no embeddings."""
        row = admission.row
        self._admissions[row] = admission
        self.sampler.admit(admission)
        logprobs = admission.sampling.logprobs
        self.alternatives[row] = UNSCORED if logprobs is None else logprobs
        self.scores_processed[row] = logprobs is not None and admission.sampling.processed_logprobs
        self.pools[row] = bool(admission.pooling)
        # A sequence that starts again is rotated as a prompt of all its tokens would be.
        prompt_length = len(admission.tokens) if self._capacity.restart_length else admission.prompt_length
        self.prompt_lengths[row].fill_(prompt_length)
        if self._capacity.states:
            self.state_table[row].fill_(admission.state)
        self.page_counts[row] = 0
        self._settled.pop(row, None)
        self.hidden_sums.pop(row, None)
        self.undrawn.pop(row, None)
        self.embeddings.pop(row, None)
        if admission.embeddings and memory:
            self.embeddings[row] = memory.read(admission.embeddings, pinned=self.tokens.is_cuda)
        tokens = staged(np.array(admission.tokens, np.int32), self.tokens.device)
        self.tokens[row, : len(tokens)].copy_(tokens, non_blocking=True)

    def write(self, plan: Plan) -> None:
        """Applies a plan's writes to the page tables and the tokens."""
        for table_row, index, _page in plan.page_writes:
            if table_row < self._capacity.rows:
                self.page_counts[table_row] = index + 1
        _write_cells(self._stacked_tables, plan.page_writes)
        _write_cells(self.tokens, plan.token_writes)

    def settle(self, chunk: Chunk) -> Guesses:
        """Notes a row's next chunk, whose start shows how much of the row's last draft was right."""
        settled = self._settled.get(chunk.row, chunk.start)
        accepted = max(0, chunk.start - settled)  # A benchmark runs one chunk again and again.
        drafted = max(0, chunk.samples - 1)
        self._settled[chunk.row] = chunk.start + chunk.count - drafted
        return Guesses(accepted, drafted)

    def cells(self, rows: Integers, positions: Integers) -> Integers:
        """Returns the places of some tokens in the flattened table."""
        return np.ravel_multi_index((rows, positions), self.tokens.shape)

    def append(self, cells: Tensor, tokens: Tensor) -> None:
        """Stores sampled tokens, where the next step will read them."""
        # A failed draw is negative. Its row may be in the next plan already, and must still index the vocabulary.
        self.tokens.put_(cells, tokens.clamp(min=0))


def _write_cells(table: Tensor, writes: Sequence[tuple[int, int, int]]) -> None:
    """Applies writes of the form (row, column, value) to a table, all in one operation."""
    if not writes:
        return
    rows, columns, values = np.fromiter(chain.from_iterable(writes), np.int32).reshape(len(writes), -1).T
    cells = np.ravel_multi_index((rows, columns), table.shape)
    device_cells, device_values = upload_together(table.device, cells, values)
    table.put_(device_cells, device_values)
