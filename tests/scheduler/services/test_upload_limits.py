"""An upload must make real progress, and a tenant may have only so many open."""

import asyncio
from collections import Counter
from contextlib import ExitStack
from types import SimpleNamespace

import grpc
import pytest

from lorakeet.common.errors import InvalidArgumentError, ResourceExhaustedError
from lorakeet.common.sizes import MIB
from lorakeet.protos import inference_pb2 as pb
from lorakeet.protos.inference_pb2_grpc import AdapterServiceStub
from lorakeet.scheduler.services.upload_limits import MAX_OPEN_UPLOADS, OpenUploads, PacedMessages


def receive(steps, seconds_to_write=0):
    """Sends a chunk for each step, which is a pause and a size, on a clock that only pauses move. Counts arrivals."""
    clock = SimpleNamespace(now=0.0)

    async def send():
        for pause, size in steps:
            clock.now += pause
            for _ in range(3):  # The loop needs a few rounds to act on a timer that is due.
                await asyncio.sleep(0)
            yield pb.UploadAdapterRequest(chunk=bytes(size))

    async def run():
        asyncio.get_running_loop().time = lambda: clock.now
        count = 0
        async for _ in PacedMessages(send()):
            clock.now += seconds_to_write
            count += 1
        return count

    return asyncio.run(run())


@pytest.mark.parametrize(
    "steps",
    [
        [(121, 0)],
        [(50, 0)] * 3,
        [(1, 1000)] * 121,
        [(0, 20 * MIB), (100, 1), (100, 1)],
    ],
    ids=["silence", "empty messages", "a trickle", "a burst and then a trickle"],
)
def test_an_upload_without_progress_is_ended(steps):
    with pytest.raises(InvalidArgumentError, match=r"1MiB.* 120 seconds"):
        receive(steps)


@pytest.mark.parametrize("steps", [[(119, MIB)] * 5 + [(119, 1)], [(7, MIB // 16)] * 100])
def test_a_slow_but_steady_upload_arrives_whole(steps):
    assert receive(steps) == len(steps)


def test_a_slow_disk_is_not_held_against_the_client():
    assert receive([(1, 1000)] * 5, seconds_to_write=200) == 5


def test_each_tenant_has_its_own_count_of_open_uploads():
    uploads = OpenUploads()
    for _ in range(2):  # The first round's places must all come back.
        with ExitStack() as stack:
            for _ in range(MAX_OPEN_UPLOADS):
                stack.enter_context(uploads.admit("busy"))
            with pytest.raises(ResourceExhaustedError, match="32 open uploads"), uploads.admit("busy"):
                pass
            stack.enter_context(uploads.admit("other"))


def test_a_server_counts_uploads_that_have_sent_nothing(server):
    async def run():
        async with grpc.aio.insecure_channel(server.address) as channel:
            calls = [AdapterServiceStub(channel).UploadAdapter() for _ in range(MAX_OPEN_UPLOADS + 1)]
            statuses = [asyncio.create_task(call.code()) for call in calls]
            await asyncio.wait(statuses, return_when=asyncio.FIRST_COMPLETED)
            for call in calls:
                await call.done_writing()
            return Counter(status.name for status in await asyncio.gather(*statuses))

    assert asyncio.run(run()) == {"RESOURCE_EXHAUSTED": 1, "INVALID_ARGUMENT": MAX_OPEN_UPLOADS}
