"""Chooses how an Embed call pools its hidden states."""

from lorakeet.common.errors import UnimplementedError
from lorakeet.link.plan import Pooling
from lorakeet.loading.pooling import SavedPooling, read_model_pooling
from lorakeet.loading.spec import ModelSpec

MODES = {"mean": Pooling.MEAN, "lasttoken": Pooling.LAST}


class PoolingRule:
    """The request's pooling comes first, then the adapter's, then the model's, and then the architecture's."""

    def __init__(self, spec: ModelSpec) -> None:
        self._of_model = read_model_pooling(spec.folder)
        self._default = Pooling.LAST if spec.architecture.causal else Pooling.MEAN

    def choose(self, requested: int, of_adapter: SavedPooling | None) -> Pooling:
        saved = of_adapter or self._of_model or SavedPooling()
        refusal = saved.refusal(request_has_pooling=bool(requested))
        if refusal:
            owner = "adapter" if of_adapter else "model"
            raise UnimplementedError(f"this {owner} cannot embed: {refusal}")
        if requested:
            return Pooling(requested)
        if saved.mode:
            return MODES[saved.mode]
        return self._default
