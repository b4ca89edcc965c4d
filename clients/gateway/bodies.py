"""The bodies of requests, and the gRPC messages that they stand for."""

import base64
import binascii
import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from lorakeet.clients import messages
from lorakeet.clients.gateway.errors import BadRequestError
from lorakeet.protos import inference_pb2 as pb

MAX_CHOICES = 1024  # prompts times n
Count = Annotated[int, Field(ge=0, lt=2**32, strict=True)]
Texts = str | list[str] | list[Count] | list[list[Count]]


class Body(BaseModel):
    """A field that is not known is refused, unless it is empty or cannot change the output."""

    model_config = ConfigDict(extra="allow")
    harmless: ClassVar[tuple[str, ...]] = (
        "user",
        "metadata",
        "store",
        "service_tier",
        "safety_identifier",
        "prompt_cache_key",
    )
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _refuse_the_rest(self) -> Self:
        for name, value in (self.model_extra or {}).items():
            if name not in self.harmless and value not in self.neutral.get(name, ([], {}, "")):
                raise BadRequestError(name, f"{name} is not supported, and ignoring it could change the output")
        return self


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] = Field(default_factory=dict)


class Generation(Body):
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {
        "best_of": (1,),
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "parallel_tool_calls": (True, False),
        "modalities": (["text"],),
        "add_generation_prompt": (True,),
    }

    model: str = ""
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: dict[str, bool | None] = Field(default_factory=dict)
    response_format: ResponseFormat = ResponseFormat(type="text")
    max_tokens: Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[Annotated[int, Field(ge=0, lt=2**32)], float] | None = None
    stop: str | list[str] | None = None
    # These are vLLM's.
    top_k: Annotated[int, Field(ge=-1, lt=2**32)] | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: Count | None = None
    stop_token_ids: list[Count] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None

    def requests(self, prompts: list[pb.Prompt], adapter: str, **more: Any) -> list[pb.GenerateRequest]:
        """One for each choice. With a seed, each of a prompt's `n` has the next."""
        if len(prompts) * self.n > MAX_CHOICES:
            raise BadRequestError("n", f"the prompts times n must be at most {MAX_CHOICES}")
        options: Any = self.model_dump(include={*Generation.model_fields} & messages.GenerateOptions.__optional_keys__)
        options |= more | {
            "adapter": adapter,
            "keep_special_tokens": not self.skip_special_tokens,
            "stop": self.stop or None,
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "json_schema": self._schema(),
            "regex": self.guided_regex,
            "choices": self.guided_choice,
        }
        seeds = [None if self.seed is None else (self.seed + index) % 2**64 for index in range(self.n)]
        try:
            return [messages.generate_request(prompt, options | {"seed": seed}) for prompt in prompts for seed in seeds]
        except ValueError as error:
            raise BadRequestError(None, str(error)) from error

    def _schema(self) -> str | dict[str, Any] | None:
        if self.response_format.type == "text":
            return self.guided_json
        if self.guided_json is not None:
            raise BadRequestError("guided_json", "give response_format or guided_json, not both")
        if self.response_format.type == "json_object":
            return {"type": "object"}
        if "schema" not in self.response_format.json_schema:
            raise BadRequestError("response_format", "response_format.json_schema needs a schema")
        return json.dumps(self.response_format.json_schema["schema"])


class ImageUrl(Body):
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {"detail": ("auto", "high")}
    url: str


class Part(Body):
    type: Literal["text", "image_url"]
    text: str = ""
    image_url: ImageUrl | None = None

    def as_message(self) -> pb.Part:
        if self.type == "text":
            return pb.Part(text=self.text)
        header, _, data = (self.image_url.url if self.image_url else "").partition(",")
        if not (header.startswith("data:") and header.endswith(";base64")):
            raise BadRequestError("messages", "an image must be a base64 data URL; other URLs are never fetched")
        try:
            return pb.Part(image=base64.b64decode(data))
        except (binascii.Error, ValueError) as error:
            raise BadRequestError("messages", f"an image's data URL is not base64: {error}") from error


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part] = ""


class Chat(Generation):
    messages: list[Message]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Count = 0

    def prompt(self) -> pb.Prompt:
        if self.top_logprobs and not self.logprobs:
            raise BadRequestError("top_logprobs", "top_logprobs needs logprobs to be true")
        chat = pb.Chat()
        for message in self.messages:
            content = message.content
            parts = [pb.Part(text=content)] if isinstance(content, str) else [part.as_message() for part in content]
            chat.messages.add(role="system" if message.role == "developer" else message.role, parts=parts)
        return pb.Prompt(chat=chat)


class Completion(Generation):
    prompt: Texts
    max_tokens: Count | None = 16
    echo: bool = False
    logprobs: Count | None = None


class Embeddings(Body):
    model: str = ""
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class AdapterChange(Body):
    harmless: ClassVar[tuple[str, ...]] = ("load_inplace", "lora_int_id")
    lora_name: str
    lora_path: str = ""


def as_prompts(texts: Texts) -> list[pb.Prompt]:
    items: list[Any] = [texts] if isinstance(texts, str) or not texts or isinstance(texts[0], int) else texts
    return [messages.prompt_message(item) for item in items]
