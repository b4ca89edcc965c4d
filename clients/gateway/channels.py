"""The gateway's connections to the server. Each key has its own, so that its calls hold up no other key's."""

import asyncio
from collections import Counter
from contextlib import suppress

import grpc

from lorakeet.clients.connection import Connection

CHANNELS = 64  # Only when more keys than this have open requests do any share a channel.
CONNECT_TIMEOUT = 5  # seconds


class Channels:
    """Lends a channel to each key that has open requests. A channel connects when it is first used."""

    def __init__(self, connection: Connection) -> None:
        self.public = connection.open_async(own_connection=True)  # for health, and for keys that may be wrong
        self._lendable = [connection.open_async(own_connection=True) for _ in range(CHANNELS)]
        self._borrowers: Counter[grpc.aio.Channel] = Counter()

    def borrow(self) -> grpc.aio.Channel:
        channel = min(self._lendable, key=self._borrowers.__getitem__)
        self._borrowers[channel] += 1
        return channel

    def give_back(self, channel: grpc.aio.Channel) -> None:
        self._borrowers[channel] -= 1

    async def aclose(self) -> None:
        for channel in (self.public, *self._lendable):
            await channel.close()


def is_connected(channel: grpc.aio.Channel) -> bool:
    return channel.get_state() == grpc.ChannelConnectivity.READY


async def connect(channel: grpc.aio.Channel) -> None:
    """Waits for a connection. After the server restarts, a channel would fail its calls until it next tries one."""
    with suppress(TimeoutError):  # The next call then fails, and says why.
        await asyncio.wait_for(channel.channel_ready(), CONNECT_TIMEOUT)
