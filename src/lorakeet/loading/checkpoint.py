"""The base model's tensors under one set of names, read one at a time."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from lorakeet.common.config import DTYPES
from lorakeet.common.errors import StartupError, first_line
from lorakeet.kernels.quantized import Quantized
from lorakeet.loading import mistral
from lorakeet.loading.schemes import join_quantized
from lorakeet.loading.source import weight_files
from lorakeet.loading.spec import EMBEDDING, HEAD, ModelSpec, module_name
from lorakeet.loading.tensors import Index, in_half_order, index_files

# Tables that follow from the config, and scales for attention in FP8 arithmetic, which no kernel here does.
REDUNDANT = re.compile(r"\.(rotary_emb\.(inv_freq|cos_cached|sin_cached)|(q|prob)_scale|[qkv]_zero_point)$")
KV_SCALE = re.compile(r"(.*\.self_attn)\.(?:(?:attn\.|[kv]_proj\.)?(k|v|kv)_scale|([kv])_proj\.output_scale)")


class Checkpoint:
    """Opening one checks that it holds exactly the tensors of its spec."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        with self._explained():
            self._index, self._kv_scales = self._open(), Index()
            for name in list(self._index):
                if match := KV_SCALE.fullmatch(name):
                    stored = self._index.pop(name)
                    self._kv_scales |= {f"{match[1]}.{which}": stored for which in match[2] or match[3]}
            self._check()

    def matrix(self, name: str) -> Tensor | Quantized:
        with self._explained():
            return self._index[name].read()

    def tensor(self, name: str) -> Tensor:
        """Quantized values are widened."""
        with self._explained():
            return self._index[name].tensor()

    def kv_scales(self, attention: str) -> Tensor:
        """[2, KV heads], for keys and values: 1 where the checkpoint has none."""
        scales = torch.ones(2, self._spec.kv_heads)
        for row, which in zip(scales, "kv", strict=True):
            if stored := self._kv_scales.get(f"{attention}.{which}"):
                given = stored.tensor().flatten().float()
                if len(given) not in (1, len(row)) or not (given.isfinite() & (given > 0)).all():
                    raise StartupError(
                        f"{attention}.{which}_scale must be positive: one value, or one for each KV head"
                    )
                row.copy_(given)
        return scales

    @property
    def has_kv_scales(self) -> bool:
        return bool(self._kv_scales)

    def _open(self) -> Index:
        spec, source = self._spec, self._spec.source
        interleaved = source.format == "mistral"
        if source.format == "gguf":
            from lorakeet.loading import gguf_file

            found, interleaved = (
                gguf_file.index(source.path),
                gguf_file.read_header(source.path).architecture == "llama",
            )
        else:
            found = index_files(weight_files(source))
        index: Index = {}
        for spelled, stored in found:
            name = module_name(mistral.tensor_name(spelled) if source.format == "mistral" else spelled)
            if not (REDUNDANT.search(name) or spec.never_runs(name)) and index.setdefault(name, stored) is not stored:
                raise ValueError(f"it has two tensors for {name}")
        join_quantized(index, spec)
        if spec.tied and (table := index.get(f"{EMBEDDING}.weight", index.get(f"{HEAD}.weight"))):
            index[f"{EMBEDDING}.weight"] = index[f"{HEAD}.weight"] = table
        return in_half_order(index, spec.head_dim) if interleaved else index

    def _check(self) -> None:
        modules = self._spec.modules.items()
        expected = {f"{name}.weight": module.weight_shape for name, module in modules}
        expected |= {f"{name}.bias": (module.outputs,) for name, module in modules if module.has_bias}
        for name, stored in self._index.items():
            if name not in expected:
                raise ValueError(f"it has a tensor that the model does not use, {name}")
            if stored.dtype not in (*DTYPES, "quantized"):
                raise ValueError(f"{name} has the type {stored.dtype}, and no scales of a supported scheme")
            if stored.shape != expected[name]:
                raise ValueError(
                    f"{name} has the shape {list(stored.shape)}, but the config needs {list(expected[name])}"
                )
        for name in expected:
            if name not in self._index and not self._spec.never_runs(name):
                raise ValueError(f"it lacks the tensor {name}")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, KeyError) as error:
            raise StartupError(f"cannot load the weights of {self._spec.name}: {first_line(error)}") from error


def torch_dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name)
    return dtype
