"""What each GGUF architecture's metadata means, in the words of its family's config.json."""

from lorakeet.models.gguf_metadata.architectures import ARCHITECTURES
from lorakeet.models.gguf_metadata.common import ROPE_TENSORS, Metadata

__all__ = ["ARCHITECTURES", "ROPE_TENSORS", "Metadata"]
