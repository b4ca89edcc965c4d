"""The base model's tensors under one set of names, read one at a time."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from lorakeet.common.config import DTYPES
from lorakeet.common.errors import StartupError, first_line
from lorakeet.kernels.quantized import Quantized
from lorakeet.loading import experts
from lorakeet.loading.kv_scales import KVScales
from lorakeet.loading.naming import index_by_name
from lorakeet.loading.rounding import round_matrices
from lorakeet.loading.schemes import join_quantized
from lorakeet.loading.spec import ModelSpec
from lorakeet.loading.tensors import QUANTIZED, Stored, deinterleaved
from lorakeet.models.modules import Module


class Checkpoint:
    """Opening one checks that it holds exactly the tensors of its architecture."""

    def __init__(self, spec: ModelSpec, quantize: str = "") -> None:
        """`quantize` names a scheme to which its matrices are rounded as they are read."""
        self._spec = spec
        self._architecture = spec.architecture
        with self._explained():
            self._index = index_by_name(spec.source, self._architecture)
            experts.unstack(self._index, self._architecture)
            stored_modules = [*self._architecture.stored_modules, *experts.gate_ups(self._architecture)]
            join_quantized(self._index, spec.quantization, stored_modules)
            experts.part_gates_from_ups(self._index, self._architecture)
            self._tie_tables()
            self._deinterleave_heads()
            self.kv_scales = KVScales.take_from(self._index, self._architecture)
            self._check()
            if quantize:
                round_matrices(self._index, self._architecture, quantize)

    def stored(self, module: Module) -> Stored:
        """What is known of a module's weight without reading it."""
        return self._index[module.weight_name]

    def matrix(self, module: Module) -> Tensor | Quantized:
        """A module's weight as it is stored."""
        with self._explained():
            return self._index[module.weight_name].read()

    def weight(self, module: Module) -> Tensor:
        return self.tensor(module.weight_name)

    def bias(self, module: Module) -> Tensor:
        return self.tensor(f"{module.name}.bias")

    def tensor(self, name: str) -> Tensor:
        """Quantized values are widened."""
        with self._explained():
            return self._index[name].tensor()

    def _tie_tables(self) -> None:
        if not self._architecture.tied:
            return
        embedding = self._architecture.embedding.weight_name
        head = self._architecture.head.weight_name
        table = self._index.get(embedding) or self._index.get(head)
        if table:
            self._index[embedding] = table
            self._index[head] = table

    def _is_interleaved(self) -> bool:
        gguf = self._spec.family.gguf
        if self._spec.source.format == "gguf" and gguf:
            return gguf.interleaved
        return self._spec.source.format == "mistral"

    def _deinterleave_heads(self) -> None:
        if not self._is_interleaved():
            return
        for module in self._architecture.modules.values():
            if module.rotary_head_dim is None:
                continue
            for name in tensor_shapes([module]).keys() & self._index.keys():
                self._index[name] = deinterleaved(self._index[name], module.rotary_head_dim)

    def _check(self) -> None:
        expected = tensor_shapes(self._architecture.stored_modules)
        for name, stored in self._index.items():
            if name not in expected:
                raise ValueError(f"it has a tensor that the model does not use, {name}")
            if stored.dtype not in (*DTYPES, QUANTIZED):
                raise ValueError(f"{name} has the type {stored.dtype}, and no scales of a supported scheme")
            if stored.shape != expected[name]:
                raise ValueError(
                    f"{name} has the shape {list(stored.shape)}, but the config needs {list(expected[name])}"
                )
        for name in expected:
            if name not in self._index and not self._architecture.never_runs(name):
                raise ValueError(f"it lacks the tensor {name}")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, KeyError) as error:
            raise StartupError(f"cannot load the weights of {self._spec.name}: {first_line(error)}") from error


def tensor_shapes(modules: Iterable[Module]) -> dict[str, tuple[int, ...]]:
    shapes = {}
    for module in modules:
        shapes[module.weight_name] = module.weight_shape
        if module.has_bias:
            shapes[f"{module.name}.bias"] = (module.outputs,)
    return shapes


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype
