"""AdapterService: the RPCs that load, upload, pin, unload and list adapters."""

from collections.abc import AsyncIterator
from itertools import islice

from lorakeet.common.errors import InvalidArgumentError, quoted
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.adapters.names import check_name
from lorakeet.scheduler.adapters.registry import Registry
from lorakeet.scheduler.adapters.residency.interface import Location, Residency
from lorakeet.scheduler.adapters.versions import Version
from lorakeet.scheduler.services.access import Access
from lorakeet.scheduler.services.status import Context, rpc
from lorakeet.scheduler.services.upload_limits import OpenUploads, PacedMessages
from lorakeet.scheduler.services.uploads import Upload

MAX_PAGE_SIZE = 1000  # adapters
MAX_LISTED_ERROR = 1000  # characters
STATES = {
    Location.DISK: pb.ADAPTER_STATE_ON_DISK,
    Location.HOST_MEMORY: pb.ADAPTER_STATE_IN_HOST_MEMORY,
    Location.DEVICE: pb.ADAPTER_STATE_ON_DEVICE,
}


class AdapterService:
    def __init__(self, registry: Registry, residency: Residency, access: Access, max_upload: int) -> None:
        self._registry = registry
        self._residency = residency
        self._access = access
        self._max_upload = max_upload
        self._open_uploads = OpenUploads()

    @rpc
    async def LoadAdapter(self, message: pb.LoadAdapterRequest, context: Context) -> pb.LoadAdapterResponse:
        caller = self._access.identify(context)
        caller.check_management(message.name)
        version = await self._registry.load(
            name=message.name, source=message.source, pinned=message.pinned, may_read=caller.may_use
        )
        return pb.LoadAdapterResponse(adapter=self._describe(message.name, version))

    @rpc
    async def UploadAdapter(
        self, messages: AsyncIterator[pb.UploadAdapterRequest], context: Context
    ) -> pb.UploadAdapterResponse:
        caller = self._access.identify(context)
        with self._open_uploads.admit(caller.tenant):
            upload = await Upload.begin(PacedMessages(messages))
            caller.check_management(upload.name)
            check_name(upload.name)
            upload.check_declared_files(self._max_upload)
            with self._registry.upload_folder(upload.kept_size) as folder:
                await upload.receive_into(folder)
                version = await self._registry.register_upload(upload.name, folder, upload.pinned)
        return pb.UploadAdapterResponse(adapter=self._describe(upload.name, version))

    @rpc
    async def UpdateAdapter(self, message: pb.UpdateAdapterRequest, context: Context) -> pb.UpdateAdapterResponse:
        caller = self._access.identify(context)
        caller.check_management(message.name)
        version = self._registry.find(message.name)
        if message.HasField("pinned"):
            version = await self._registry.set_pinned(message.name, message.pinned)
        return pb.UpdateAdapterResponse(adapter=self._describe(message.name, version))

    @rpc
    async def UnloadAdapter(self, message: pb.UnloadAdapterRequest, context: Context) -> pb.UnloadAdapterResponse:
        caller = self._access.identify(context)
        caller.check_management(message.name)
        await self._registry.unload(message.name)
        return pb.UnloadAdapterResponse()

    @rpc
    async def ListAdapters(self, message: pb.ListAdaptersRequest, context: Context) -> pb.ListAdaptersResponse:
        caller = self._access.identify(context)
        last_sent = _name_in_page_token(message.page_token)
        page_size = min(message.page_size or MAX_PAGE_SIZE, MAX_PAGE_SIZE)

        listing = await self._registry.listing()
        usable = (listed for listed in listing if listed.name > last_sent and caller.may_use(listed.name))
        # The model's own folder may lie among the adapters.
        unsent = (listed for listed in usable if not self._registry.means_base(listed.name, caller.may_use))
        page = [self._describe(listed.name, listed.version) for listed in islice(unsent, page_size)]
        response = pb.ListAdaptersResponse(adapters=page)
        has_more = next(unsent, None) is not None
        if has_more:
            response.next_page_token = _page_token_after(page[-1].name)
        return response

    def _describe(self, name: str, version: Version | None) -> pb.Adapter:
        if version is None:
            return pb.Adapter(name=name, state=pb.ADAPTER_STATE_UNREAD)
        if version.refusal is not None:
            return pb.Adapter(name=name, state=pb.ADAPTER_STATE_REFUSED, error=str(version.refusal)[:MAX_LISTED_ERROR])
        summary = version.summary
        if summary is None:
            return pb.Adapter(name=name, state=pb.ADAPTER_STATE_UNREAD)
        return pb.Adapter(
            name=name,
            digest=summary.digest,
            rank=summary.rank,
            size_bytes=summary.size,
            pinned=version.pin is not None,
            warnings=self._registry.warnings(version),
            state=STATES[self._residency.locate(summary.digest)],
        )


def _page_token_after(name: str) -> str:
    """A token holds the last name sent, so that pages stay right while names come and go."""
    return name.encode().hex()


def _name_in_page_token(token: str) -> str:
    try:
        return bytes.fromhex(token).decode()
    except ValueError:
        raise InvalidArgumentError(f"page_token {quoted(token)} is not from this service") from None
