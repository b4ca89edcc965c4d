"""AdapterService."""

import asyncio
from collections.abc import AsyncIterator
from itertools import islice
from pathlib import Path

from lorakeet.common.adapter_files import ALL_FILES
from lorakeet.common.errors import InvalidArgumentError, ResourceExhaustedError, quoted
from lorakeet.common.sizes import exact_size
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.adapters.registry import Registry, check_name, uninterrupted
from lorakeet.scheduler.adapters.residency.staging import Staging
from lorakeet.scheduler.adapters.versions import Version
from lorakeet.scheduler.engine.engine import Engine
from lorakeet.scheduler.services.access import Access
from lorakeet.scheduler.services.status import Context, rpc

PAGE_SIZE = 1000
MAX_UPLOAD_FILES = 256
# An upload reserves its room on the disk, so one that stalls must not keep it.
CHUNK_WAIT_SECONDS = 120


class AdapterService:
    def __init__(self, registry: Registry, staging: Staging, engine: Engine, access: Access, max_upload: int) -> None:
        self._access = access
        self._registry, self._staging, self._engine, self._max_upload = registry, staging, engine, max_upload

    @rpc
    async def LoadAdapter(self, message: pb.LoadAdapterRequest, context: Context) -> pb.LoadAdapterResponse:
        (caller := self._access.identify(context)).check_management(message.name)
        version = await self._registry.load(message.name, message.source, message.pinned, caller.may_use)
        return pb.LoadAdapterResponse(adapter=self._describe(message.name, version))

    @rpc
    async def UploadAdapter(
        self, messages: AsyncIterator[pb.UploadAdapterRequest], context: Context
    ) -> pb.UploadAdapterResponse:
        caller, messages = self._access.identify(context), aiter(messages)
        if (first := await _next_chunk(messages)) is None:
            raise InvalidArgumentError("the upload has no messages")
        caller.check_management(first.name)
        check_name(first.name)
        self._check_sizes(sizes := dict(first.file_sizes))
        with self._registry.store.incoming(sum(size for file, size in sizes.items() if file in ALL_FILES)) as folder:
            await _receive(first, messages, sizes, folder)
            version = await self._registry.register_upload(first.name, folder, first.pinned)
        return pb.UploadAdapterResponse(adapter=self._describe(first.name, version))

    @rpc
    async def UpdateAdapter(self, message: pb.UpdateAdapterRequest, context: Context) -> pb.UpdateAdapterResponse:
        self._access.identify(context).check_management(message.name)
        version = self._registry.find(message.name)
        if message.HasField("pinned"):
            version = await self._registry.set_pinned(message.name, message.pinned)
        return pb.UpdateAdapterResponse(adapter=self._describe(message.name, version))

    @rpc
    async def UnloadAdapter(self, message: pb.UnloadAdapterRequest, context: Context) -> pb.UnloadAdapterResponse:
        self._access.identify(context).check_management(message.name)
        await self._registry.unload(message.name)
        return pb.UnloadAdapterResponse()

    @rpc
    async def ListAdapters(self, message: pb.ListAdaptersRequest, context: Context) -> pb.ListAdaptersResponse:
        caller = self._access.identify(context)
        # The token is the last name sent, so pages stay right while names come and go.
        try:
            after = bytes.fromhex(message.page_token).decode()
        except ValueError:
            raise InvalidArgumentError(f"page_token {quoted(message.page_token)} is not from this service") from None
        later = (item for item in await self._registry.listing() if item[0] > after and caller.may_use(item[0]))
        page = [self._describe(*item) for item in islice(later, min(message.page_size or PAGE_SIZE, PAGE_SIZE))]
        token = page[-1].name.encode().hex() if next(later, None) else ""
        return pb.ListAdaptersResponse(adapters=page, next_page_token=token)

    def _describe(self, name: str, version: Version | None) -> pb.Adapter:
        if version and version.refusal:
            return pb.Adapter(name=name, state=pb.ADAPTER_STATE_REFUSED, error=str(version.refusal)[:1000])
        if version is None or (summary := version.summary) is None:
            return pb.Adapter(name=name, state=pb.ADAPTER_STATE_UNREAD)
        state = pb.ADAPTER_STATE_IN_HOST_MEMORY if summary.digest in self._staging.tier else pb.ADAPTER_STATE_ON_DISK
        return pb.Adapter(
            name=name,
            digest=summary.digest,
            rank=summary.rank,
            size_bytes=summary.size,
            pinned=version.pin is not None,
            warnings=summary.warnings,
            state=pb.ADAPTER_STATE_ON_DEVICE if self._engine.is_resident(summary.digest) else state,
        )

    def _check_sizes(self, sizes: dict[str, int]) -> None:
        if not 0 < len(sizes) <= MAX_UPLOAD_FILES:
            raise InvalidArgumentError(f"the first message's file_sizes must list from 1 to {MAX_UPLOAD_FILES} files")
        for file in sizes:
            if file in ("", ".", "..") or not file.isprintable() or "/" in file or "\\" in file:
                raise InvalidArgumentError(f"{quoted(file)} is not a bare file name, such as adapter_config.json")
        if (total := sum(sizes.values())) > self._max_upload:
            raise ResourceExhaustedError(
                f"the upload has {exact_size(total)}, past the --max-upload of {exact_size(self._max_upload)}"
            )


async def _receive(
    first: pb.UploadAdapterRequest,
    messages: AsyncIterator[pb.UploadAdapterRequest],
    sizes: dict[str, int],
    folder: Path,
) -> None:
    """Only names from our own list become paths. Other files, such as a README, are counted and dropped."""
    received = dict.fromkeys(sizes, 0)
    message: pb.UploadAdapterRequest | None = first
    while message is not None:
        if message.file or message.chunk:
            if message.file not in sizes:
                raise InvalidArgumentError(f"the file {quoted(message.file)} is not in the first message's file_sizes")
            received[message.file] += len(message.chunk)
            if received[message.file] > sizes[message.file]:
                raise InvalidArgumentError(
                    f"{quoted(message.file)} has more than the {sizes[message.file]} bytes in file_sizes"
                )
            if message.file in ALL_FILES:
                await uninterrupted(asyncio.to_thread(_append, folder / message.file, message.chunk))
        message = await _next_chunk(messages)
    for file, size in sizes.items():
        if received[file] != size:
            raise InvalidArgumentError(f"the upload ended after {received[file]} of the {size} bytes of {quoted(file)}")


async def _next_chunk(messages: AsyncIterator[pb.UploadAdapterRequest]) -> pb.UploadAdapterRequest | None:
    try:
        async with asyncio.timeout(CHUNK_WAIT_SECONDS):
            return await anext(messages, None)
    except TimeoutError:
        raise InvalidArgumentError(f"the upload sent nothing for {CHUNK_WAIT_SECONDS} seconds") from None


def _append(path: Path, chunk: bytes) -> None:
    with path.open("ab") as file:
        file.write(chunk)
