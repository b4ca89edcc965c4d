"""The bodies of requests, and the gRPC messages that they stand for."""

import base64
import binascii
import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from lorakeet.clients.gateway.errors import BadRequestError
from lorakeet.clients.messages import GenerateOptions, generate_request
from lorakeet.clients.prompts import prompt_message
from lorakeet.protos import inference_pb2 as pb

MAX_CHOICES = 1024  # prompts times n
EMPTY_VALUES: tuple[object, ...] = ([], {}, "")
VLLM_NO_TOP_K = -1

Count = Annotated[int, Field(ge=0, lt=2**32, strict=True)]
TokenKey = Annotated[int, Field(ge=0, lt=2**32)]  # It is not strict, because JSON writes every key as a string.
Texts = str | list[str] | list[Count] | list[list[Count]]
"""One prompt or several, as text or as token ids."""


class Body(BaseModel):
    """A JSON object in a request. A field that is not known is refused, unless it cannot change the output."""

    model_config = ConfigDict(extra="allow")

    # These fields are ignored, whatever their values.
    ignored_fields: ClassVar[tuple[str, ...]] = (
        "user",
        "metadata",
        "store",
        "service_tier",
        "safety_identifier",
        "prompt_cache_key",
    )
    # These fields are ignored if they have one of the listed values, and any other field if it is empty.
    neutral_values: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}

    @model_validator(mode="after")
    def _refuse_unknown_fields(self) -> Self:
        unknown_fields = self.model_extra or {}
        for name, value in unknown_fields.items():
            if name in self.ignored_fields:
                continue
            if value in self.neutral_values.get(name, EMPTY_VALUES):
                continue
            raise BadRequestError(name, f"{name} is not supported, and ignoring it could change the output")
        return self


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] = Field(default_factory=dict)


class Generation(Body):
    """The fields that chats and completions share."""

    neutral_values: ClassVar[dict[str, tuple[object, ...]]] = {
        "best_of": (1,),
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "parallel_tool_calls": (True, False),
        "modalities": (["text"],),
        "add_generation_prompt": (True,),
    }

    # These are OpenAI's.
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
    logit_bias: dict[TokenKey, float] | None = None
    stop: str | list[str] | None = None

    # These are vLLM's.
    top_k: Annotated[int, Field(ge=VLLM_NO_TOP_K, lt=2**32)] | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: Count | None = None
    stop_token_ids: list[Count] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None

    def requests(self, prompts: list[pb.Prompt], adapter: str) -> list[pb.GenerateRequest]:
        """Returns one request for each choice: `n` for the first prompt, then `n` for the second, and so on."""
        if len(prompts) * self.n > MAX_CHOICES:
            raise BadRequestError("n", f"the prompts times n must be at most {MAX_CHOICES}")
        options = self._options()
        options["adapter"] = adapter

        requests = []
        for prompt in prompts:
            for choice in range(self.n):
                if self.seed is not None:  # With one seed for all, the choices would be equal.
                    options["seed"] = (self.seed + choice) % 2**64
                try:
                    requests.append(generate_request(prompt, options))
                except ValueError as error:
                    raise BadRequestError(None, str(error)) from error
        return requests

    def _options(self) -> GenerateOptions:
        """Translates the fields that are the same for every choice into the Python client's options."""
        return GenerateOptions(
            max_tokens=self.max_tokens,
            min_tokens=self.min_tokens,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=0 if self.top_k == VLLM_NO_TOP_K else self.top_k,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            stop=self.stop or None,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            keep_special_tokens=not self.skip_special_tokens,
            json_schema=self._schema(),
            regex=self.guided_regex,
            choices=self.guided_choice,
        )

    def _schema(self) -> str | dict[str, Any] | None:
        """Returns the JSON Schema that `response_format` or `guided_json` gives, if either does."""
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
    neutral_values: ClassVar[dict[str, tuple[object, ...]]] = {"detail": ("auto", "high")}

    url: str


class Part(Body):
    """A piece of a chat message's content."""

    type: Literal["text", "image_url"]
    text: str = ""
    image_url: ImageUrl | None = None

    def as_proto(self) -> pb.Part:
        if self.type == "text":
            return pb.Part(text=self.text)
        url = self.image_url.url if self.image_url else ""
        return pb.Part(image=_decode_data_url(url))


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part] = ""

    def as_proto(self) -> pb.Message:
        role = "system" if self.role == "developer" else self.role  # Chat templates know only the older name.
        if isinstance(self.content, str):
            return pb.Message(role=role, parts=[pb.Part(text=self.content)])
        return pb.Message(role=role, parts=[part.as_proto() for part in self.content])


class Chat(Generation):
    """The body of /v1/chat/completions."""

    messages: list[Message]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Count = 0

    def prompt(self) -> pb.Prompt:
        if self.top_logprobs and not self.logprobs:
            raise BadRequestError("top_logprobs", "top_logprobs needs logprobs to be true")
        turns = [message.as_proto() for message in self.messages]
        return pb.Prompt(chat=pb.Chat(messages=turns))

    def _options(self) -> GenerateOptions:
        options = super()._options()
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        if self.logprobs:
            options["logprobs"] = self.top_logprobs
        return options


class Completion(Generation):
    """The body of /v1/completions."""

    prompt: Texts
    max_tokens: Count | None = 16
    echo: bool = False
    logprobs: Count | None = None

    def _options(self) -> GenerateOptions:
        options = super()._options()
        options["logprobs"] = self.logprobs
        if self.echo:
            # The server takes a request for no tokens only if it scores the prompt.
            options["prompt_logprobs"] = self.logprobs is not None or not self.max_tokens
        return options


class Embeddings(Body):
    """The body of /v1/embeddings."""

    model: str = ""
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class AdapterChange(Body):
    """The body of vLLM's routes that load and unload an adapter."""

    ignored_fields: ClassVar[tuple[str, ...]] = ("load_inplace", "lora_int_id")

    lora_name: str
    lora_path: str = ""


def as_prompts(texts: Texts) -> list[pb.Prompt]:
    """Returns the one or several prompts of a completion's `prompt`, or of an embedding's `input`."""
    is_one_prompt = isinstance(texts, str) or not texts or isinstance(texts[0], int)
    prompts: Any = [texts] if is_one_prompt else texts
    return [prompt_message(prompt) for prompt in prompts]


def _decode_data_url(url: str) -> bytes:
    header, _, data = url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise BadRequestError("messages", "an image must be a base64 data URL; other URLs are never fetched")
    try:
        return base64.b64decode(data)
    except (binascii.Error, ValueError) as error:
        raise BadRequestError("messages", f"an image's data URL is not base64: {error}") from error
