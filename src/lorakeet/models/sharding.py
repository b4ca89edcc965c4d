"""How one replica's executors divide the model. The base's weights and every adapter's are cut by the same rules."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from lorakeet.common.errors import StartupError
from lorakeet.loading.spec import EMBEDDING, HEAD, Kind, ModelSpec, Module, is_visual

Cut = slice | Tensor
ALL = slice(None)


@dataclass(frozen=True)
class Shard:
    """One executor's share: of its stage's `layers`, part `rank` of `size`."""

    spec: ModelSpec
    layers: range
    rank: int = 0
    size: int = 1

    @property
    def is_first(self) -> bool:
        return self.layers.start == 0

    @property
    def is_last(self) -> bool:
        return self.layers.stop == self.spec.layers

    @property
    def vocabulary(self) -> slice:
        """The last rank also has the tokens that adapters add."""
        mine = self.part_of(self.spec.vocab_size)
        return slice(mine.start, None) if self.rank == self.size - 1 else mine

    @property
    def kv_heads(self) -> slice:
        """With fewer of them than ranks, each is repeated."""
        mine = self.part_of(self.spec.kv_heads)
        return slice(mine.start, max(mine.stop, mine.start + 1))

    def part_of(self, count: int) -> slice:
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def holds(self, name: str) -> bool:
        if name.startswith("model.layers."):
            return int(name.split(".")[2]) in self.layers
        return self.is_first if name == EMBEDDING or is_visual(name) else self.is_last

    def cut(self, module: Module) -> tuple[Cut, Cut]:
        """This rank's outputs and inputs. They cut W on both axes, B by outputs and A by inputs."""
        leaf, dim = module.name.rpartition(".")[2], self.spec.head_dim
        if self.size == 1 or module.kind is Kind.NORM or is_visual(module.name):
            return ALL, ALL
        if module.name in (EMBEDDING, HEAD):
            return (self.vocabulary, ALL) if module.name == HEAD else (ALL, self.vocabulary)
        if module.kind is Kind.ROW:
            return ALL, self.part_of(module.inputs)
        if leaf in ("k_proj", "v_proj"):
            return slice(self.kv_heads.start * dim, self.kv_heads.stop * dim), ALL
        if leaf == "in_proj":  # The same channels of B, C and x.
            return torch.arange(module.outputs).view(3, -1)[:, self.part_of(module.inputs)].flatten(), ALL
        return self.part_of(module.outputs), ALL

    def adds_bias(self, module: Module) -> bool:
        """The ranks' outputs of a row-parallel layer are summed, so only one may."""
        return module.kind is not Kind.ROW or self.rank == 0


def plan_shards(spec: ModelSpec, tensor: int = 1, pipeline: int = 1, stage_layers: Sequence[int] = ()) -> list[Shard]:
    """By rank in the replica: stage by stage."""
    sizes = range(1, spec.heads + 1)
    possible = [n for n in sizes if spec.heads % n == 0 and (spec.kv_heads % n == 0 or n % spec.kv_heads == 0)]
    if tensor not in possible:
        raise StartupError(
            f"--tensor-parallel {tensor} does not divide the model's {spec.heads} heads and {spec.kv_heads} KV heads; "
            f"these sizes would: {', '.join(map(str, possible))}"
        )
    if pipeline > spec.layers:
        raise StartupError(f"--pipeline-parallel {pipeline} is more than the model's {spec.layers} layers")
    # Earlier stages take the odd layers, since the last has the head.
    counts = stage_layers or [spec.layers // pipeline + (stage < spec.layers % pipeline) for stage in range(pipeline)]
    if len(counts) != pipeline or sum(counts) != spec.layers or min(counts) < 1:
        raise StartupError(f"--pipeline-layers needs {pipeline} positive counts that add up to {spec.layers} layers")
    stages = [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]
    return [Shard(spec, layers, rank, tensor) for layers in stages for rank in range(tensor)]
