"""A token table as one adapter sees it. It is too large to widen whole, so it is read by token id."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from lorakeet.kernels.quantized import Quantized
from lorakeet.loading.checkpoint import Checkpoint
from lorakeet.loading.pieces import rows_at_once
from lorakeet.lora.overrides import Overrides
from lorakeet.models.modules import Module


class TableView:
    """Its methods take ids in ascending order."""

    def __init__(self, module: Module, overrides: Overrides, base: Checkpoint, added_tokens: int) -> None:
        self.module = module
        self.base_tokens, self.width = module.weight_shape
        self.vocab_size = self.base_tokens + added_tokens
        self._base = base
        self._saved = overrides.weight(module)

        single_rows = overrides.rows_of(module)
        single_ids = sorted(single_rows)
        self._single_ids = torch.tensor(single_ids, dtype=torch.int64)
        self._single_rows = [single_rows[token] for token in single_ids]
        self._given_ids: Tensor = torch.cat([torch.arange(overrides.saved_rows(module)), self._single_ids]).unique()

    @property
    def added_ids(self) -> Tensor:
        """The added tokens that have a row here, ascending."""
        return self._given_ids[self._given_ids >= self.base_tokens]

    def changed_ids(self) -> Tensor:
        """The base's tokens whose rows differ from the base's, ascending."""
        given = self._given_ids[self._given_ids < self.base_tokens]
        return torch.cat([ids[self._differences(ids).any(1)] for ids in self.split(given)])

    def differences(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """From the base's rows. An added token's is its whole row."""
        differences = torch.empty(len(ids), self.width, dtype=dtype)
        for piece, target in zip(self.split(ids), self.split(differences), strict=True):
            target.copy_(self._differences(piece))
        return differences

    def rows(self, ids: Tensor) -> Tensor:
        """In float32, for one piece of ids."""
        return self._overridden(self._base_rows(ids), ids)

    def split(self, by_token: Tensor) -> Sequence[Tensor]:
        """Pieces whose rows are few enough to widen."""
        return list(by_token.split(rows_at_once(self.width)))

    @cached_property
    def _base_table(self) -> Tensor | Quantized:
        return self._base.matrix(self.module)

    def _differences(self, ids: Tensor) -> Tensor:
        original = self._base_rows(ids)
        return self._overridden(original.clone(), ids).sub_(original)

    def _base_rows(self, ids: Tensor) -> Tensor:
        rows = torch.zeros(len(ids), self.width)
        in_base = ids[ids < self.base_tokens]
        if len(in_base):
            stored = self._base_table[in_base, :]
            rows[: len(in_base)] = stored if isinstance(stored, Tensor) else stored.widen()
        return rows

    def _overridden(self, rows: Tensor, ids: Tensor) -> Tensor:
        """Writes the adapter's rows over the base's, in place."""
        if self._saved is not None:
            saved_ids = ids[ids < len(self._saved)]
            rows[: len(saved_ids)] = self._saved.index_select(0, saved_ids)
        is_single = torch.isin(ids, self._single_ids)
        if is_single.any():
            places = torch.searchsorted(self._single_ids, ids[is_single])
            rows[is_single] = torch.stack([self._single_rows[place].float() for place in places.tolist()])
        return rows
