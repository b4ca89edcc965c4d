"""The collectives between one replica's executors, on torch.distributed."""

import os
import socket
from collections.abc import Sequence
from datetime import timedelta

import psutil
import torch
from torch import Tensor, distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from lorakeet.models.sharding import Shard

# The scheduler notices a lost peer long before this, which only has to outlast the slowest rank's loading.
TIMEOUT = timedelta(hours=1)


class Parallel:
    """One executor's place in its replica. With a single shard, no method here communicates."""

    def __init__(self, shards: Sequence[Shard], rank: int = 0) -> None:
        self.shard = shards[rank]
        self.stages = len(shards) // self.shard.size
        self.stage_shards = [shard for shard in shards if shard.layers == self.shard.layers]
        self.leads = self.shard.is_last and self.shard.rank == 0  # It reports the replica's results.
        self._rank = rank
        self._world_size = len(shards)
        self._stage_group: distributed.ProcessGroup | None = None
        self._device = torch.device("cpu")

    def connect(self, listener: socket.socket, rendezvous: str, device: torch.device) -> None:
        """The peers meet at rank 0's listener, and each talks through the interface that its own listener is on."""
        self._device = device
        _use_interface_of(listener.getsockname()[0])
        is_host = self._rank == 0
        listening_descriptor = listener.detach() if is_host else None
        listener.close()

        host, _, port = rendezvous.rpartition(":")
        store = TCPStore(host, int(port), self._world_size, is_host, TIMEOUT, master_listen_fd=listening_descriptor)
        distributed.init_process_group(
            backend="nccl" if device.type == "cuda" else "gloo",
            store=store,
            rank=self._rank,
            world_size=self._world_size,
            timeout=TIMEOUT,
        )
        if self.shard.size > 1:
            self._stage_group, _ = distributed.new_subgroups(self.shard.size, timeout=TIMEOUT)

    def all_reduce(self, partial_sum: Tensor) -> Tensor:
        """The sum over this stage's ranks."""
        if self._stage_group is None:
            return partial_sum
        total = partial_sum.contiguous()
        distributed.all_reduce(total, group=self._stage_group)
        return total

    def all_gather(self, own: Tensor) -> list[Tensor]:
        pieces = [own.new_empty(own.shape) for _ in range(self.shard.size)]
        distributed.all_gather(pieces, own.contiguous(), group=self._stage_group)
        return pieces

    def agree(self, values: Tensor) -> Tensor:
        """The values of the stage's first rank, since unlike processors may round differently."""
        if self._stage_group is not None:
            distributed.broadcast(values, self._rank - self.shard.rank, group=self._stage_group)
        return values

    def minimum(self, value: int) -> int:
        """The least of the whole replica's values."""
        if self._world_size == 1:
            return value
        shared = torch.tensor([value], device=self._device)
        distributed.all_reduce(shared, distributed.ReduceOp.MIN)
        return int(shared)

    def maximum(self, value: int) -> int:
        return -self.minimum(-value)

    def send_to_next_stage(self, hidden: Tensor) -> None:
        distributed.send(hidden.contiguous(), self._rank + self.shard.size)

    def receive_from_previous_stage(self, hidden: Tensor) -> None:
        distributed.recv(hidden, self._rank - self.shard.size)


def _use_interface_of(own_address: str) -> None:
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == own_address for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", name)
