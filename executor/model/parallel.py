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
    """With one shard, nothing here does anything."""

    def __init__(self, shards: Sequence[Shard], rank: int = 0) -> None:
        self.shard, self.stages = shards[rank], len(shards) // shards[rank].size
        self.leads = self.shard.is_last and self.shard.rank == 0  # It reports the replica's results.
        self._rank, self._world = rank, len(shards)
        self._stage: distributed.ProcessGroup | None = None
        self._device = torch.device("cpu")

    def connect(self, listener: socket.socket, rendezvous: str, device: torch.device) -> None:
        """The peers meet at rank 0's listener, and talk through the interface that their own listener is on."""
        own, (host, _, port) = listener.getsockname()[0], rendezvous.rpartition(":")
        for name, addresses in psutil.net_if_addrs().items():
            if any(address.address == own for address in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
                os.environ.setdefault("NCCL_SOCKET_IFNAME", name)
        hosting = listener.detach() if self._rank == 0 else None
        listener.close()
        store = TCPStore(host, int(port), self._world, self._rank == 0, TIMEOUT, master_listen_fd=hosting)
        backend, self._device = "nccl" if device.type == "cuda" else "gloo", device
        distributed.init_process_group(backend, store=store, rank=self._rank, world_size=self._world, timeout=TIMEOUT)
        if self.shard.size > 1:
            self._stage, _ = distributed.new_subgroups(self.shard.size, timeout=TIMEOUT)

    def all_reduce(self, partial: Tensor) -> Tensor:
        """The sum over this stage's ranks."""
        if self._stage is not None:
            distributed.all_reduce(partial := partial.contiguous(), group=self._stage)
        return partial

    def all_gather(self, mine: Tensor) -> list[Tensor]:
        pieces = [mine.new_empty(mine.shape) for _ in range(self.shard.size)]
        distributed.all_gather(pieces, mine.contiguous(), group=self._stage)
        return pieces

    def agree(self, values: Tensor) -> Tensor:
        """The stage's first rank's, since unlike processors may round differently."""
        if self._stage is not None:
            distributed.broadcast(values, self._rank - self.shard.rank, group=self._stage)
        return values

    def least(self, value: int) -> int:
        """Over the whole replica."""
        if self._world == 1:
            return value
        distributed.all_reduce(shared := torch.tensor([value], device=self._device), distributed.ReduceOp.MIN)
        return int(shared)

    def send_on(self, hidden: Tensor) -> None:
        distributed.send(hidden.contiguous(), self._rank + self.shard.size)

    def receive_into(self, hidden: Tensor) -> None:
        distributed.recv(hidden, self._rank - self.shard.size)
