"""The native kernels' experts. Each is packed by itself, as any other matrix is."""

from dataclasses import dataclass
from typing import Any

from lorakeet.kernels.interface import Weight
from lorakeet.kernels.mixture import Stack


@dataclass(frozen=True, kw_only=True)
class NativeStack(Stack):
    weights: list[Weight]  # which `products` point into
    products: Any  # a C array, with a LinearCall for each expert that lacks only its tokens
