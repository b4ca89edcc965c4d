"""The tile sizes with which the kernels are launched."""

import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from lorakeet.kernels.gpu.attention import TileSizes as AttentionSizes
from lorakeet.kernels.gpu.lora import TileSizes as LoraSizes
from lorakeet.kernels.gpu.quantized import TileSizes as QuantizedSizes


@dataclass(frozen=True)
class Tuning:
    """Each field is named after a kernel's module, and holds that module's `TileSizes`."""

    lora: LoraSizes = field(default_factory=LoraSizes)
    attention: AttentionSizes = field(default_factory=AttentionSizes)
    quantized: QuantizedSizes = field(default_factory=QuantizedSizes)

    @classmethod
    def from_tables(cls, tables: Mapping[str, Any]) -> Self:
        """Reads a table of sizes for each kernel. What is left out keeps its default, and a fault raises ValueError."""
        defaults = cls()
        _check_keys(tables, known=_field_names(defaults))
        changes = {}
        for kernel, table in tables.items():
            try:
                changes[kernel] = _changed_sizes(getattr(defaults, kernel), table)
            except ValueError as error:
                raise ValueError(f"{kernel}: {error}") from error
        return replace(defaults, **changes)


def candidates(kernel: str) -> tuple[Any, ...]:
    """Returns the sizes that are worth timing for a field of `Tuning`, with its default first."""
    default = getattr(Tuning(), kernel)
    module = sys.modules[type(default).__module__]
    return tuple(dict.fromkeys([default, *module.CANDIDATES]))


def describe_sizes(sizes: Any) -> str:
    return " ".join(f"{name}={getattr(sizes, name)}" for name in _field_names(sizes))


def _changed_sizes(default: Any, table: object) -> Any:
    if not isinstance(table, Mapping):
        raise ValueError("it must be a table of sizes")
    _check_keys(table, known=_field_names(default))
    for name, value in table.items():
        if type(value) is not int:  # A bool is an instance of int too.
            raise ValueError(f"{name} must be an integer, not {value!r}")
    return replace(default, **table)


def _check_keys(table: Mapping[str, Any], known: Collection[str]) -> None:
    for key in table:
        if key not in known:
            raise ValueError(f"{key!r} is unknown; the keys are {', '.join(known)}")


def _field_names(instance: Any) -> list[str]:
    return [entry.name for entry in fields(instance)]
