"""An executor's share of a model: an embedding, a range of layers, a head, and perhaps an image encoder."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lorakeet.executor.model.eagle import Eagle
from lorakeet.executor.model.layers import Norm
from lorakeet.executor.model.lfm2 import lfm2_layer
from lorakeet.executor.model.llama import llama_layer
from lorakeet.executor.model.rotary import Rotary
from lorakeet.executor.model.vision import ImageEncoder
from lorakeet.executor.model.vocabulary import Embedding, Head
from lorakeet.executor.model.weights import Weights
from lorakeet.kernels.step import Step
from lorakeet.loading.eagle import Draft
from lorakeet.loading.spec import EMBEDDING

LAYERS = {"llama": llama_layer, "lfm2": lfm2_layer}


class Model:
    def __init__(self, weights: Weights, draft: Draft | None = None) -> None:
        spec, shard = weights.spec, weights.parallel.shard
        self.spec, self.parallel = spec, weights.parallel
        self.rotary = Rotary(spec.rope, weights.kernels.device)
        self.query_group = spec.heads // max(spec.kv_heads, shard.size)
        # The largest tensors come first, so that their passing copies do not add to the peak of memory.
        self.embed = Embedding(weights) if shard.is_first else None
        self.head = Head(weights, self.embed) if shard.is_last and spec.generates else None
        self.layers = [LAYERS[spec.family](weights, index) for index in shard.layers]
        self.norm = Norm(weights, spec.final_norm) if shard.is_last else None
        self.encoder = ImageEncoder(weights, spec.vision) if shard.is_first and spec.vision else None
        self.states = [layer.mixer.state for layer in self.layers]
        self.taps = draft.taps if draft else ()
        self.eagle = self._load_eagle(weights, draft) if draft and weights.parallel.leads else None

    def forward(self, residual: Tensor, states: Sequence[Tensor], tapped: Tensor, step: Step) -> Tensor:
        """Works on [tokens, hidden] in place. Returns the head's input, or in an earlier stage what is left to add.

        `tapped` is [tokens, taps, hidden], and gets the inputs of the layers that a draft model reads.
        """
        update = None
        for index, layer, state in zip(self.parallel.shard.layers, self.layers, states, strict=True):
            for place in (place for place, tap in enumerate(self.taps) if tap == index):
                torch.add(residual, 0 if update is None else update, out=tapped[:, place])
            update = layer(residual, update, state, step)
        assert update is not None
        return self.norm(residual, update, step) if self.norm else update

    def _load_eagle(self, weights: Weights, draft: Draft) -> Eagle:
        embedding = None
        if "embed_tokens.weight" not in draft.tensors:
            whole = self.embed.table if self.embed and weights.parallel.shard.size == 1 else None
            embedding = whole or weights.kernels.pack(weights.checkpoint.tensor(f"{EMBEDDING}.weight"))
        return Eagle(draft, weights.kernels, embedding, self.spec.vocab_size)
