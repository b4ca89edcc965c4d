"""The fields that make a chat's prompt: its messages, and what its template is given."""

import base64
from typing import Any, ClassVar, Literal

from lorakeet.clients.gateway.errors import BadRequestError
from lorakeet.clients.gateway.fields import Body, Items, Name, NeutralValues, as_json
from lorakeet.clients.gateway.tools import Call, WithTools
from lorakeet.protos import inference_pb2 as pb


class ImageUrl(Body):
    neutral_values: ClassVar[NeutralValues] = {"detail": ("auto", "high")}

    url: str


class Part(Body):
    """A piece of a chat message's content."""

    type: Literal["text", "image_url", "refusal"]
    text: str = ""
    refusal: str = ""
    image_url: ImageUrl | None = None

    def as_proto(self) -> pb.Part:
        for name, content in (("text", self.text), ("refusal", self.refusal), ("image_url", self.image_url)):
            if content and name != self.type:
                raise BadRequestError("messages", f"a part of the type {self.type} must not have {name}")
        if self.type != "image_url":
            return pb.Part(text=self.text or self.refusal)
        url = self.image_url.url if self.image_url else ""
        return pb.Part(image=_decode_data_url(url))


class Message(Body):
    # OpenAI's SDK and LiteLLM add these to a reply, which their users send back as history.
    ignored_fields: ClassVar[tuple[str, ...]] = (
        *Body.ignored_fields,
        "annotations",
        "parsed",
        "provider_specific_fields",
    )

    role: Name
    content: str | Items[Part] | None = None
    refusal: str = ""  # what an assistant said in place of content
    name: str = ""
    reasoning_content: str = ""
    reasoning: str = ""  # vLLM's newer name for reasoning_content
    tool_calls: Items[Call] | None = None
    tool_call_id: Name = ""

    def as_proto(self) -> pb.Message:
        role = "system" if self.role == "developer" else self.role  # Chat templates know only the older name.
        return pb.Message(
            role=role,
            parts=self._parts(),
            name=self.name,
            reasoning=self._reasoning(),
            tool_calls=[call.as_proto() for call in self.tool_calls or ()],
            tool_call_id=self.tool_call_id,
        )

    def _parts(self) -> list[pb.Part]:
        if self.refusal:
            if self.content:
                raise BadRequestError("messages", "a message takes content or a refusal, not both")
            return [pb.Part(text=self.refusal)]
        if self.content is None and self.tool_calls:
            return []
        if self.content is None or isinstance(self.content, str):
            return [pb.Part(text=self.content or "")]
        return [part.as_proto() for part in self.content]

    def _reasoning(self) -> str:
        if self.reasoning and self.reasoning_content and self.reasoning != self.reasoning_content:
            raise BadRequestError("messages", "a message's reasoning and reasoning_content must not differ")
        return self.reasoning or self.reasoning_content


class Conversation(WithTools):
    """A body whose prompt is a chat."""

    messages: Items[Message]
    reasoning_effort: Literal["", "none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None

    # These are vLLM's.
    chat_template_kwargs: dict[str, Any] | None = None
    documents: Items[dict[str, Any]] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    add_special_tokens: bool = False

    def as_prompt(self) -> pb.Prompt:
        chat = pb.Chat(
            messages=[message.as_proto() for message in self.messages],
            template_arguments=self._template_arguments(),
            continue_final_message=self.continue_final_message,
            add_generation_prompt=self.add_generation_prompt,
        )
        self.offer_tools(chat)
        return pb.Prompt(chat=chat, add_special_tokens=self.add_special_tokens or None)

    def _template_arguments(self) -> str:
        arguments = dict(self.chat_template_kwargs or {})
        if self.documents:
            arguments["documents"] = self.documents
        if self.reasoning_effort:
            arguments["reasoning_effort"] = self.reasoning_effort
            # Most templates know no levels of effort, and only turn thinking on or off.
            arguments.setdefault("enable_thinking", self.reasoning_effort != "none")
        if not arguments:
            return ""
        return as_json("chat_template_kwargs" if self.chat_template_kwargs else "documents", arguments)


def _decode_data_url(url: str) -> bytes:
    header, _, data = url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise BadRequestError("messages", "an image must be a base64 data URL; other URLs are never fetched")
    try:
        return base64.b64decode(data)
    except ValueError as error:
        raise BadRequestError("messages", f"an image's data URL is not base64: {error}") from error
