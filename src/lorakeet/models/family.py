"""What a family's file declares: which checkpoints are its own, and how to describe them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from lorakeet.models.architecture import Architecture
from lorakeet.models.options import Options

Config = TypeVar("Config", bound=Options)


@dataclass(frozen=True)
class Gguf:
    """How GGUF files hold the family. The gguf package knows each architecture's tensor names."""

    architecture: str
    interleaved: bool = False  # whether q's and k's rows are in the order that rotates neighbours together


@dataclass(frozen=True, kw_only=True)
class Family(Generic[Config]):
    model_types: tuple[str, ...]  # The first is the usual spelling.
    class_prefixes: tuple[str, ...]  # how the names in a config's `architectures` begin
    config: type[Config]
    describe: Callable[[Config], Architecture]
    gguf: Gguf | None = None
    # For the family that a params.json stands for: regexes from that format's tensor names to the family's.
    consolidated_names: Mapping[str, str] | None = None
    reads_images: bool = False  # Its config then gets the processor's settings, as `image_processor`.
