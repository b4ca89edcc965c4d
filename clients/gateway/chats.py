"""The messages in a chat's body."""

import base64
from typing import ClassVar, Literal

from lorakeet.clients.gateway.errors import BadRequestError
from lorakeet.clients.gateway.fields import Body, Items, NeutralValues
from lorakeet.protos import inference_pb2 as pb


class ImageUrl(Body):
    neutral_values: ClassVar[NeutralValues] = {"detail": ("auto", "high")}

    url: str


class Part(Body):
    """A piece of a chat message's content."""

    type: Literal["text", "image_url"]
    text: str = ""
    image_url: ImageUrl | None = None

    def as_proto(self) -> pb.Part:
        if self.image_url and (self.text or self.type == "text"):
            raise BadRequestError("messages", "a part takes text or image_url, as its type says, and not both")
        if self.type == "text":
            return pb.Part(text=self.text)
        url = self.image_url.url if self.image_url else ""
        return pb.Part(image=_decode_data_url(url))


class Message(Body):
    # OpenAI's SDK and LiteLLM add these to a reply, which their users send back as history.
    ignored_fields: ClassVar[tuple[str, ...]] = (*Body.ignored_fields, "parsed", "provider_specific_fields")

    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[Part] = ""
    name: str = ""
    reasoning_content: str = ""
    reasoning: str = ""  # vLLM's newer name for reasoning_content

    def as_proto(self) -> pb.Message:
        role = "system" if self.role == "developer" else self.role  # Chat templates know only the older name.
        return pb.Message(role=role, parts=self._parts(), name=self.name, reasoning=self._reasoning())

    def _parts(self) -> list[pb.Part]:
        if isinstance(self.content, str):
            return [pb.Part(text=self.content)]
        return [part.as_proto() for part in self.content]

    def _reasoning(self) -> str:
        if self.reasoning and self.reasoning_content and self.reasoning != self.reasoning_content:
            raise BadRequestError("messages", "a message's reasoning and reasoning_content must not differ")
        return self.reasoning or self.reasoning_content


def _decode_data_url(url: str) -> bytes:
    header, _, data = url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise BadRequestError("messages", "an image must be a base64 data URL; other URLs are never fetched")
    try:
        return base64.b64decode(data)
    except ValueError as error:
        raise BadRequestError("messages", f"an image's data URL is not base64: {error}") from error
