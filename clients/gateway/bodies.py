"""The bodies of requests, and the gRPC messages that they stand for."""

from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field

from lorakeet.clients.gateway.batch import MAX_CHOICES, Batch
from lorakeet.clients.gateway.blends import Addressed
from lorakeet.clients.gateway.chats import Message
from lorakeet.clients.gateway.constraints import Constrained
from lorakeet.clients.gateway.errors import BadRequestError
from lorakeet.clients.gateway.fields import Body, Count, Items, LogitBias, Name, NeutralValues, as_json
from lorakeet.clients.messages import GenerateOptions, embed_request, generate_request
from lorakeet.clients.prompts import prompt_message
from lorakeet.protos import inference_pb2 as pb

MAX_EMBEDDING_INPUTS = 2048
VLLM_NO_TOP_K = -1

Texts = str | Items[str] | Items[Count] | Items[Items[Count]]
"""One prompt or several, as text or as token ids."""


class StreamOptions(Body):
    ignored_fields: ClassVar[tuple[str, ...]] = ("continuous_usage_stats", "include_obfuscation")

    include_usage: bool = False


class Generation(Addressed, Constrained):
    """The fields that chats and completions share."""

    neutral_values: ClassVar[NeutralValues] = {
        "best_of": (1,),
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "parallel_tool_calls": (True, False),
        "modalities": (["text"],),
        # These are vLLM's defaults, which its clients often spell out.
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
        "early_stopping": (False,),
        "include_reasoning": (True,),
        "include_stop_str_in_output": (False,),
        "length_penalty": (1,),
        "priority": (0,),
        "return_prompt_text": (False,),
        "return_token_ids": (False,),
        "return_token_offsets": (False,),
        "return_tokens_as_token_ids": (False,),
        "spaces_between_special_tokens": (True,),
        "use_beam_search": (False,),
    }

    # These are OpenAI's.
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: LogitBias | None = None
    stop: str | Items[str] | None = None

    # These are vLLM's.
    top_k: Annotated[int, Field(ge=VLLM_NO_TOP_K, lt=2**32)] | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: Count | None = None
    stop_token_ids: Items[Count] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    def _batch_of(self, prompts: list[pb.Prompt], echo: bool = False) -> Batch:
        request = generate_request(pb.Prompt(), self._options() | self.constraint())
        request.blend.extend(self.weighted_adapters())
        return Batch(
            model=self.model,
            prompts=prompts,
            request=request,
            n=self.n,
            seed=self.seed,
            stream=self.stream,
            include_usage=self.stream_options is not None and self.stream_options.include_usage,
            echo=echo,
        )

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
        )


class Chat(Generation):
    """The body of /v1/chat/completions."""

    neutral_values: ClassVar[NeutralValues] = Generation.neutral_values | {
        "add_special_tokens": (False,),
        "echo": (False,),
    }

    messages: Items[Message]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Count = 0

    # These are vLLM's.
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def batch(self) -> Batch:
        chat = pb.Chat(
            messages=[message.as_proto() for message in self.messages],
            continue_final_message=self.continue_final_message,
            add_generation_prompt=self.add_generation_prompt,
        )
        if self.chat_template_kwargs:
            chat.template_arguments = as_json("chat_template_kwargs", self.chat_template_kwargs)
        return self._batch_of([pb.Prompt(chat=chat)])

    def _options(self) -> GenerateOptions:
        if self.top_logprobs and not self.logprobs:
            raise BadRequestError("top_logprobs", "top_logprobs needs logprobs to be true")
        options = super()._options()
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        if self.logprobs:
            options["logprobs"] = self.top_logprobs
        return options


class Completion(Generation):
    """The body of /v1/completions."""

    neutral_values: ClassVar[NeutralValues] = Generation.neutral_values | {"add_special_tokens": (True,)}

    prompt: Texts
    max_tokens: Count | None = 16
    echo: bool = False
    logprobs: Count | None = None

    def batch(self) -> Batch:
        return self._batch_of(_as_prompts("prompt", self.prompt, MAX_CHOICES), self.echo)

    def _options(self) -> GenerateOptions:
        options = super()._options()
        options["logprobs"] = self.logprobs
        if self.echo:
            # The server takes a request for no tokens only if it scores the prompt.
            options["prompt_logprobs"] = self.logprobs is not None or not self.max_tokens
        return options


class EmbedCall(NamedTuple):
    """All that is kept of an embedding's body while it is answered."""

    model: str
    request: pb.EmbedRequest
    encoding_format: str
    dimensions: int | None


class Embeddings(Addressed):
    """The body of /v1/embeddings."""

    neutral_values: ClassVar[NeutralValues] = {
        "add_special_tokens": (True,),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
        "normalize": (True,),
        "priority": (0,),
    }

    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None

    def call(self) -> EmbedCall:
        prompts = _as_prompts("input", self.input, MAX_EMBEDDING_INPUTS)
        request = embed_request(prompts, adapter="", normalize=True)
        request.blend.extend(self.weighted_adapters())
        return EmbedCall(self.model, request, self.encoding_format, self.dimensions)


class AdapterChange(Body):
    """The body of vLLM's routes that load and unload an adapter."""

    ignored_fields: ClassVar[tuple[str, ...]] = ("load_inplace", "lora_int_id")

    lora_name: Name
    lora_path: Name = ""


def _as_prompts(param: str, texts: Texts, limit: int) -> list[pb.Prompt]:
    """Returns the one or several prompts of a completion's `prompt`, or of an embedding's `input`."""
    is_one_prompt = isinstance(texts, str) or not texts or isinstance(texts[0], int)
    prompts: Any = [texts] if is_one_prompt else texts
    if len(prompts) > limit:
        raise BadRequestError(param, f"{param} has {len(prompts)} prompts, past the limit of {limit}")
    return [prompt_message(prompt) for prompt in prompts]
