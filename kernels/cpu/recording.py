"""Records the native calls of a forward pass, so that one call from Python can run them all again.

A recording holds only native calls, so a forward pass that computes anything in torch must not be recorded.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from lorakeet.kernels.cpu.calls import ffi
from lorakeet.kernels.cpu.memory import Workspace


class UnrecordedOperationError(RuntimeError):
    """A forward pass that was being recorded called torch."""


class OnlyViews(TorchDispatchMode):
    """Refuses every torch operation but a view, which computes nothing and so stays true in each replay."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first call imports torch's compiler, which takes seconds.

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if not func.is_view:
            raise UnrecordedOperationError(
                f"the forward pass calls torch's {func}, which a replay would leave out; make it a kernel's operation"
            )
        return func(*args, **(kwargs or {}))


class Recording:
    """The native calls of one forward pass, and the memory that they point to.

    The calls hold bare addresses. Those of activations lie in the recording's own workspace, which nothing else may
    use. The others lie in the weights, caches and step buffers that `forward` refers to.
    """

    def __init__(self, library: Any, forward: Callable[[], Tensor]) -> None:
        self.workspace = Workspace()
        self._library = library
        self._forward = forward
        self._calls: list[dict[str, Any]] = []  # the fields of each RecordedCall

    def add(self, kernel: Any, call: Any) -> None:
        """Notes a call in place of making it."""
        self._calls.append({"kernel": ffi.cast("Kernel", kernel), "call": call})

    def record(self) -> Callable[[], Tensor]:
        """Runs `forward`, whose native calls must come to `add`, and returns the function that replays them."""
        with OnlyViews():  # type: ignore[no-untyped-call]
            output = self._forward()
        calls = ffi.new("RecordedCall[]", self._calls)

        def replay() -> Tensor:
            # Through `self`, this function keeps alive all that the calls point to.
            self._library.replay(calls, len(calls))
            return output

        return replay
