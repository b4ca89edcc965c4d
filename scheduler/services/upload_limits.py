"""Limits the number and the pace of uploads, because each one holds its room on the disk until it ends."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Self

from lorakeet.common.errors import InvalidArgumentError, ResourceExhaustedError
from lorakeet.common.sizes import MIB, format_size
from lorakeet.protos import inference_pb2 as pb

MAX_OPEN_UPLOADS = 32  # for each tenant
PROGRESS_BYTES = MIB
PROGRESS_SECONDS = 120


class OpenUploads:
    """Counts each tenant's uploads. On a server without keys, all callers count as the tenant None."""

    def __init__(self) -> None:
        self._counts: Counter[str | None] = Counter()

    @contextmanager
    def admit(self, tenant: str | None) -> Iterator[None]:
        if self._counts[tenant] >= MAX_OPEN_UPLOADS:
            raise ResourceExhaustedError(
                f"this tenant is at the limit of {MAX_OPEN_UPLOADS} open uploads; retry when one has ended"
            )
        self._counts[tenant] += 1
        try:
            yield
        finally:
            self._counts[tenant] -= 1


class PacedMessages:
    """An upload's messages, which must bring PROGRESS_BYTES of files, or end, within each PROGRESS_SECONDS.

    Only the time spent waiting for the client counts. Sending more than is due earns no extra time.
    """

    def __init__(self, messages: AsyncIterator[pb.UploadAdapterRequest]) -> None:
        self._messages = aiter(messages)
        self._start_period()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> pb.UploadAdapterRequest:
        clock = asyncio.get_running_loop().time
        waiting_since = clock()
        try:
            async with asyncio.timeout(self._seconds_left):
                message = await anext(self._messages)
        except TimeoutError:
            raise InvalidArgumentError(
                f"the upload is too slow: it must send {format_size(PROGRESS_BYTES)}, or end, "
                f"in every {PROGRESS_SECONDS} seconds"
            ) from None

        self._seconds_left -= clock() - waiting_since
        self._bytes_due -= len(message.chunk)
        if self._bytes_due <= 0:
            self._start_period()
        return message

    def _start_period(self) -> None:
        self._seconds_left: float = PROGRESS_SECONDS
        self._bytes_due = PROGRESS_BYTES
