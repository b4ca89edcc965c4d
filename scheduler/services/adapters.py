"""AdapterService: the RPCs that load, upload, pin, unload and list adapters, and choose among their versions."""

from collections.abc import AsyncIterator

from lorakeet.common.errors import InvalidArgumentError, quoted
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.adapters.catalog.record import Record
from lorakeet.scheduler.adapters.ledger.interface import LoadOptions
from lorakeet.scheduler.adapters.names import check_name
from lorakeet.scheduler.adapters.references import Reference, select
from lorakeet.scheduler.adapters.registry import Registry
from lorakeet.scheduler.adapters.residency.interface import Location, Residency
from lorakeet.scheduler.adapters.versions import Version
from lorakeet.scheduler.services.access import Access
from lorakeet.scheduler.services.status import Context, rpc
from lorakeet.scheduler.services.upload_limits import OpenUploads, PacedMessages
from lorakeet.scheduler.services.uploads import Upload

MAX_PAGE_SIZE = 1000  # adapters
MAX_SPLIT = 16  # versions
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
        options = LoadOptions(pinned=message.pinned, hold=message.hold, note=message.note)
        version = await self._registry.load(message.name, message.source, options, may_read=caller.may_use)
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
            async with self._registry.upload_folder(upload.name, upload.kept_size) as folder:
                await upload.receive_into(folder)
                version = await self._registry.register_upload(upload.name, folder, upload.options)
        return pb.UploadAdapterResponse(adapter=self._describe(upload.name, version))

    @rpc
    async def UpdateAdapter(self, message: pb.UpdateAdapterRequest, context: Context) -> pb.UpdateAdapterResponse:
        reference = await self._managed(message.name, context)
        version = self._registry.find(reference)
        if message.HasField("pinned"):
            version = await self._registry.set_pinned(reference, message.pinned)
        return pb.UpdateAdapterResponse(adapter=self._describe(reference.name, version))

    @rpc
    async def UnloadAdapter(self, message: pb.UnloadAdapterRequest, context: Context) -> pb.UnloadAdapterResponse:
        await self._registry.unload(await self._managed(message.name, context))
        return pb.UnloadAdapterResponse()

    @rpc
    async def ListAdapters(self, message: pb.ListAdaptersRequest, context: Context) -> pb.ListAdaptersResponse:
        caller = self._access.identify(context)
        last_sent = _name_in_page_token(message.page_token)
        page_size = min(message.page_size or MAX_PAGE_SIZE, MAX_PAGE_SIZE)

        unsent = await self._registry.listing(last_sent, page_size + 1, caller.may_use)
        page = [self._describe(listed.name, listed.version) for listed in unsent[:page_size]]
        response = pb.ListAdaptersResponse(adapters=page)
        if len(unsent) > page_size:
            response.next_page_token = _page_token_after(page[-1].name)
        return response

    @rpc
    async def ListVersions(self, message: pb.ListVersionsRequest, context: Context) -> pb.ListVersionsResponse:
        caller = self._access.identify(context)
        await self._registry.look_up([message.name], caller.may_use, afresh=True)
        reference = self._registry.parse(message.name, caller.may_use)
        caller.check_use(reference.name)
        record = self._registry.record(reference.name)
        versions = _describe_versions(record)
        if reference.selector:
            number = select(record, reference.selector)
            versions = [version for version in versions if version.number == number]
        return pb.ListVersionsResponse(versions=versions)

    @rpc
    async def PromoteVersion(self, message: pb.PromoteVersionRequest, context: Context) -> pb.PromoteVersionResponse:
        record = await self._registry.promote(await self._managed_name(message.name, context), message.version)
        return pb.PromoteVersionResponse(versions=_describe_versions(record))

    @rpc
    async def RollBackAdapter(self, message: pb.RollBackAdapterRequest, context: Context) -> pb.RollBackAdapterResponse:
        record = await self._registry.roll_back(await self._managed_name(message.name, context))
        return pb.RollBackAdapterResponse(versions=_describe_versions(record))

    @rpc
    async def SplitAdapter(self, message: pb.SplitAdapterRequest, context: Context) -> pb.SplitAdapterResponse:
        name = await self._managed_name(message.name, context)
        if len(message.weights) > MAX_SPLIT:
            raise InvalidArgumentError(f"the split has {len(message.weights)} versions, past the limit of {MAX_SPLIT}")
        record = await self._registry.split(name, [(part.version, part.weight) for part in message.weights])
        return pb.SplitAdapterResponse(versions=_describe_versions(record))

    async def _managed(self, text: str, context: Context) -> Reference:
        """Reads a name or a version of one, and checks that the caller may change it."""
        caller = self._access.identify(context)
        await self._registry.look_up_for_change(text, caller.may_use)
        reference = self._registry.parse(text, caller.may_use)
        caller.check_management(reference.name)
        return reference

    async def _managed_name(self, text: str, context: Context) -> str:
        reference = await self._managed(text, context)
        if reference.selector:
            raise InvalidArgumentError(f"this changes a whole name, so give {quoted(reference.name)} without a version")
        return reference.name

    def _describe(self, name: str, version: Version | None) -> pb.Adapter:
        if version is None:
            return pb.Adapter(name=name, state=pb.ADAPTER_STATE_UNREAD)
        if version.refusal is not None:
            error = str(version.refusal)[:MAX_LISTED_ERROR]
            return pb.Adapter(name=name, state=pb.ADAPTER_STATE_REFUSED, error=error, version=version.number)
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
            version=version.number,
            held=version.stored is not None and version.stored.held,
        )


def _describe_versions(record: Record) -> list[pb.AdapterVersion]:
    return [
        pb.AdapterVersion(
            number=version.number,
            digest=version.summary.digest,
            created_seconds=version.created,
            note=version.note,
            live=version.number == record.live,
            held=version.held,
            pinned=version.pinned,
            share=record.fraction_of(version.number),
        )
        for version in record.versions
    ]


def _page_token_after(name: str) -> str:
    """A token holds the last name sent, so that pages stay right while names come and go."""
    return name.encode().hex()


def _name_in_page_token(token: str) -> str:
    try:
        return bytes.fromhex(token).decode()
    except ValueError:
        raise InvalidArgumentError(f"page_token {quoted(token)} is not from this service") from None
