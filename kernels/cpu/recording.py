"""A recording holds only native calls, so a forward pass that computes anything in torch must not be recorded."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode


class UnrecordedOperationError(RuntimeError):
    pass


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
        return func(*args, **kwargs or {})
