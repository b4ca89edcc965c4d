"""Serves the text half of a checkpoint that wraps a decoder together with towers for images or sound."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from lorakeet.models.architecture import Architecture
from lorakeet.models.config import DecoderConfig
from lorakeet.models.options import Options

Text = TypeVar("Text", bound=DecoderConfig)


def with_wrappers_head(text: Text, architectures: tuple[str, ...], tied: bool | None) -> Text:
    """The head is the wrapper's, so the wrapper says whether there is one, and may say whether it is tied."""
    overrides: dict[str, Any] = {"architectures": architectures}
    if tied is not None:
        overrides["tie_word_embeddings"] = tied
    return text.model_copy(update=overrides)


class WrapperConfig(Options):
    """A family's subclass adds `text_config`."""

    architectures: tuple[str, ...] = ()
    tie_word_embeddings: bool | None = None
    vision_config: Mapping[str, Any] = {}
    audio_config: Mapping[str, Any] = {}

    def applied_to(self, text: Text) -> Text:
        return with_wrappers_head(text, self.architectures, self.tie_word_embeddings)

    def text_half(self, decoder: Architecture) -> Architecture:
        unserved = ("images", "audio") if self.audio_config else ("images",)
        return replace(decoder, unserved_inputs=unserved)
