"""Captures passes to replay them, and reports whatever is captured or compiled once the warm-up is over."""

import logging
from collections.abc import Callable

from torch import Tensor

from lorakeet.kernels.interface import Kernels
from lorakeet.kernels.step import StepShape

log = logging.getLogger(__name__)


class LateCompiles:
    """Every running request waits for each of these, so a complete warm-up leaves none."""

    def __init__(self) -> None:
        self.count = 0
        self._is_watching = False

    def watch(self) -> None:
        """Starts the count. It is only for a GPU."""
        from triton import knobs

        self._is_watching = True
        knobs.runtime.jit_post_compile_hook = self._note_kernel

    def note(self, what: str) -> None:
        if self._is_watching:
            self.count += 1
            log.warning("A step waited for %s, which the warm-up missed.", what)

    def _note_kernel(self, **about: object) -> None:
        self.note(f"the compiling of {about['repr']}")


class Replays:
    """One pass, at each shape. Its output lasts until the next replay of any pass, since they share their memory."""

    def __init__(self, kernels: Kernels, late_compiles: LateCompiles) -> None:
        self._kernels = kernels
        self._late_compiles = late_compiles
        self._by_shape: dict[StepShape, Callable[[], Tensor]] = {}

    def run(self, shape: StepShape, forward: Callable[[], Tensor]) -> Tensor:
        """The first step of a replayable shape runs eagerly and is then captured. Later ones replay that."""
        if shape in self._by_shape:
            return self._by_shape[shape]()

        output = forward()
        if shape.replayable:
            self._by_shape[shape] = self._kernels.capture(forward)
            self._late_compiles.note(f"the capture of {shape}")
        return output

    def forget(self) -> None:
        self._by_shape.clear()
