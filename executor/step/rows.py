"""The running requests, one to a row. Their tokens stay on the device, where the sampler appends to them."""

import numpy as np
import torch
from torch import Tensor

from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.step import staged, upload
from lorakeet.link.plan import Admission, Capacity, Plan
from lorakeet.link.shared_memory import Memory


class Rows:
    def __init__(self, kernels: Kernels, capacity: Capacity) -> None:
        row_pages = -(-capacity.max_context // capacity.kv_page_tokens)
        self.tokens = kernels.allocate((capacity.rows, capacity.max_context), torch.int32)
        self.page_table = kernels.allocate((capacity.rows, row_pages), torch.int32)
        self.prompt_lengths = kernels.allocate((capacity.rows,), torch.int32)
        self.embeddings: dict[int, Tensor] = {}  # on the host, of prompts that came as such and have not all run
        self.sums: dict[int, Tensor] = {}  # of the hidden states so far, for mean pooling
        self.page_counts: dict[int, int] = {}
        self._admissions: dict[int, Admission] = {}

    def __getitem__(self, row: int) -> Admission:
        return self._admissions[row]

    def admit(self, admission: Admission, memory: Memory | None) -> None:
        """Only the first stage has a use for `memory`."""
        self._admissions[admission.row] = admission
        self.prompt_lengths[admission.row].fill_(admission.prompt_length)
        self.page_counts[admission.row] = 0
        self.sums.pop(admission.row, None)
        self.embeddings.pop(admission.row, None)
        if admission.embeddings and memory:
            self.embeddings[admission.row] = memory.read(admission.embeddings, pinned=self.tokens.is_cuda)
        tokens = staged(np.array(admission.tokens, np.int32), self.tokens.device)
        self.tokens[admission.row, : len(tokens)].copy_(tokens, non_blocking=True)

    def write(self, plan: Plan) -> None:
        self.page_counts |= {row: index + 1 for row, index, _ in plan.page_writes}
        for table, writes in ((self.page_table, plan.page_writes), (self.tokens, plan.token_writes)):
            if writes:
                rows, indices, values = upload(writes, np.int32, table.device).T
                table[rows, indices] = values

    def append(self, rows: Tensor, positions: Tensor, tokens: Tensor) -> None:
        # A row that failed to sample may be in the next plan already, and must still index the vocabulary.
        self.tokens[rows, positions] = tokens.clamp(min=0)
