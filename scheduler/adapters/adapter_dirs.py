"""The folders that tenants may read adapters from. Nothing outside them is opened, wherever a link points."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from lorakeet.common.adapter_files import FIXED_NAMES, MODEL_CONFIG
from lorakeet.common.errors import InvalidArgumentError, NotFoundError, PermissionDeniedError, StartupError, quoted
from lorakeet.loading import hub
from lorakeet.lora.files import Files, find_files
from lorakeet.lora.formats.peft import read_config

MAX_SOURCE = 4096  # characters
MAX_FOLDER_NAME = 255  # bytes

# Tells whether a caller may read a subfolder's name, or a Hugging Face id.
MayRead = Callable[[str], bool]


class AdapterDirs:
    """The folders given as `--adapter-dir`. Each of their subfolders is an adapter of the same name."""

    def __init__(self, folders: Sequence[Path], allow_hub: bool) -> None:
        for folder in folders:
            if not folder.is_dir():
                raise StartupError(f"--adapter-dir {folder} is not a folder")
        self._folders = [folder.resolve() for folder in folders]
        self._allow_hub = allow_hub

    def names(self) -> set[str]:
        """Returns the names of all the subfolders."""
        names = set()
        for folder in self._folders:
            if not folder.is_dir():  # It was removed after start-up.
                continue
            with os.scandir(folder) as entries:
                names |= {entry.name for entry in entries if entry.is_dir() and _is_plain_name(entry.name)}
        return names

    def subfolder(self, name: str) -> Path | None:
        """Returns the first subfolder that has this name."""
        if not _is_plain_name(name):
            return None
        for folder in self._folders:
            if (folder / name).is_dir():
                return folder / name
        return None

    def files(self, folder: Path) -> Files:
        """Returns the real paths of an adapter's files, none of which may lead outside."""
        files = find_files(self._resolve_inside(folder))
        model_config = files.pop(MODEL_CONFIG, None)
        real_files = {name: self._resolve_inside(path) for name, path in files.items()}
        if model_config and read_config(real_files).classifies:  # Another adapter's may be a link to its base's.
            real_files[MODEL_CONFIG] = self._resolve_inside(model_config)
        return real_files

    def find(self, source: str, may_read: MayRead) -> Files:
        """Returns the files of LoadAdapter's source: a folder, absolute or relative, or a Hugging Face id.

        The caller must be allowed to read the source, since a copy would give away another tenant's adapter.
        """
        if not source or "\0" in source or len(source) > MAX_SOURCE:
            raise InvalidArgumentError("source must be a folder under --adapter-dir, or a Hugging Face id")
        files = self._find_locally(source, may_read)
        if files is not None:
            return files
        if "/" in source and hub.is_hub_id(source):
            return self._fetch_from_hub(source, may_read)
        if not self._folders:
            raise PermissionDeniedError("the server has no --adapter-dir to read from; upload the adapter instead")
        raise NotFoundError(f"there is no folder {quoted(source)} under --adapter-dir")

    def _find_locally(self, source: str, may_read: MayRead) -> Files | None:
        for candidate in self._candidates(source):
            real_folder = self._resolve_inside(candidate)
            self._check_readable(real_folder, source, may_read)  # First, so a refusal does not show what exists.
            if not os.path.isdir(real_folder):  # noqa: PTH112  Path.is_dir raises for a name that is too long.
                continue
            files = self.files(candidate)
            for real_file in files.values():  # A file may be a link into another subfolder.
                self._check_readable(real_file, source, may_read)
            return files
        return None

    def _candidates(self, source: str) -> list[Path]:
        if source.startswith("/"):
            return [Path(source)]
        return [folder / source for folder in self._folders]

    def _fetch_from_hub(self, hub_id: str, may_read: MayRead) -> Files:
        if not may_read(hub_id):
            raise PermissionDeniedError(f"this API key may not read {quoted(hub_id)}")
        if not self._allow_hub:
            raise PermissionDeniedError(
                f"{quoted(hub_id)} is not a folder under --adapter-dir, and fetching adapters from the "
                "Hugging Face Hub needs the server's --allow-hub-adapters"
            )
        return find_files(hub.download(hub_id, FIXED_NAMES))

    def _check_readable(self, real_path: Path, source: str, may_read: MayRead) -> None:
        """A path is judged by the name of the subfolder that it lies in."""
        for folder in self._folders:
            if not real_path.is_relative_to(folder):
                continue
            parts = real_path.relative_to(folder).parts
            subfolder_name = parts[0] if parts else ""
            if may_read(subfolder_name):
                return
        raise PermissionDeniedError(f"this API key may not read {quoted(source)}")

    def _resolve_inside(self, path: Path) -> Path:
        """Follows the path's links, and refuses it if it then lies outside every folder."""
        real_path = Path(os.path.realpath(path))
        if not any(real_path.is_relative_to(folder) for folder in self._folders):
            raise PermissionDeniedError(
                f"{quoted(str(path))} is outside every --adapter-dir, once links are followed; "
                "move the adapter under one, or upload it"
            )
        return real_path


def operator_folder(source: str) -> Path:
    """Returns the folder of a source from the command line, which may be anywhere, or on the Hub."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder.resolve()
    return hub.download(source, FIXED_NAMES)


def _is_plain_name(name: str) -> bool:
    """Tells whether a name can only mean a visible entry of a folder."""
    if not name.isprintable() or "/" in name or name.startswith("."):
        return False
    return 1 <= len(name.encode()) <= MAX_FOLDER_NAME
