"""Builds the messages that upload an adapter's folder."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from lorakeet.common.adapter_files import list_names, select_files
from lorakeet.protos import inference_pb2 as pb

UPLOAD_CHUNK = 1 << 20  # bytes
Progress = Callable[[int, int], object]
"""Is called during an upload with the bytes sent so far, and the bytes of the whole upload."""


def upload_requests(
    name: str,
    folder: str | os.PathLike[str],
    pinned: bool,
    progress: Progress | None = None,
    hold: bool = False,
    note: str = "",
) -> Iterator[pb.UploadAdapterRequest]:
    """Returns the messages that upload an adapter. A bad folder raises now, because gRPC would hide a later error."""
    paths = {file: Path(folder, file) for file in _adapter_files(folder)}
    sizes = {file: path.stat().st_size for file, path in paths.items()}
    total = sum(sizes.values())

    def requests() -> Iterator[pb.UploadAdapterRequest]:
        yield pb.UploadAdapterRequest(name=name, pinned=pinned, hold=hold, note=note, file_sizes=sizes)
        sent = 0
        for file, path in paths.items():
            for chunk in _read_chunks(path):
                yield pb.UploadAdapterRequest(file=file, chunk=chunk)
                sent += len(chunk)
                if progress:
                    progress(sent, total)

    return requests()


def _adapter_files(folder: str | os.PathLike[str]) -> list[str]:
    """Lists only the files that the server reads: a trainer's folder also holds optimizer state."""
    selected = select_files(list_names(Path(folder)))
    if selected:
        return list(selected.values())
    message = f"{folder} holds no adapter"
    checkpoints = sorted(path.name for path in Path(folder).glob("checkpoint-*"))
    if checkpoints:
        message += f"; choose one of {checkpoints}"
    raise FileNotFoundError(message)


def _read_chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(UPLOAD_CHUNK):
            yield chunk
