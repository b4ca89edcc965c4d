"""What each GGUF architecture's metadata means, in the words of its family's config.json."""

from lorakeet.models.gguf_metadata.architectures import DENSE
from lorakeet.models.gguf_metadata.common import ROPE_TENSORS, Metadata
from lorakeet.models.gguf_metadata.mixtures import MIXTURES

ARCHITECTURES = DENSE | MIXTURES  # One that is not here has only the common keys.

__all__ = ["ARCHITECTURES", "ROPE_TENSORS", "Metadata"]
