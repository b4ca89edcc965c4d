"""The bodies of chats and completions, and the Generate calls that they stand for."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal

from pydantic import Field, StrictBool

from lorakeet.clients.gateway.batch import MAX_CHOICES, Batch
from lorakeet.clients.gateway.blends import Addressed
from lorakeet.clients.gateway.chats import Conversation
from lorakeet.clients.gateway.constraints import Constrained
from lorakeet.clients.gateway.display import Display
from lorakeet.clients.gateway.errors import BadRequestError
from lorakeet.clients.gateway.fields import Body, Count, Items, LogitBias, Name, NeutralValues, RequestId
from lorakeet.clients.gateway.texts import Texts, as_prompts
from lorakeet.clients.gateway.truncation import Truncated
from lorakeet.common.config import PROCESSED_LOGPROBS
from lorakeet.protos import inference_pb2 as pb

VLLM_NO_TOP_K = -1


class StreamOptions(Body):
    ignored_fields: ClassVar[tuple[str, ...]] = ("include_obfuscation",)

    include_usage: bool = False
    continuous_usage_stats: bool = False


class Generation(Addressed, Constrained, Truncated):
    """The fields that chats and completions share."""

    neutral_values: ClassVar[NeutralValues] = {
        "best_of": (1,),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        # These are vLLM's defaults, which its clients often spell out.
        "early_stopping": (False,),
        "length_penalty": (1,),
        "mm_payload": ("tensors",),
        "priority": (0,),
        "return_prompt_text": (False,),
        "return_token_offsets": (False,),
        "return_weight_versions": (False,),
        "routed_experts_prompt_start": (0,),
        "spaces_between_special_tokens": (True,),
        "stream_interval": (1,),
        "thinking_token_budget": (-1,),
        "use_beam_search": (False,),
        "watermarking": (False,),
    }

    # These are OpenAI's.
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    max_tokens: Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: LogitBias | None = None
    stop: str | Items[str] | None = None
    echo: bool = False

    # These are vLLM's.
    top_k: Annotated[int, Field(ge=VLLM_NO_TOP_K, lt=2**32)] | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: Count | None = None
    stop_token_ids: Items[Count] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    prompt_logprobs: Count | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    request_id: RequestId = ""
    cache_salt: Name = ""

    # In vLLM, only a flag of the server says this.
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] | None = None

    def _display(self, logprobs: int | None) -> Display:
        if self.stream and self.prompt_logprobs is not None:
            raise BadRequestError("prompt_logprobs", "prompt_logprobs cannot be streamed")
        options = self.stream_options
        return Display(
            logprobs=logprobs,
            prompt_logprobs=self.prompt_logprobs,
            echo=self.echo,
            token_ids=self.return_token_ids,
            tokens_as_ids=self.return_tokens_as_token_ids,
            continuous_usage=self.stream and options.include_usage and options.continuous_usage_stats,
            has_stop_strings=bool(self.stop),
        )

    def _request(self, display: Display, max_tokens: int | None) -> pb.GenerateRequest:
        """Translates the fields that are the same for every choice."""
        request = pb.GenerateRequest(
            blend=self.weighted_adapters(),
            sampling=self._sampling(),
            stopping=self._stopping(max_tokens),
            logprobs=display.alternatives,
            prompt_logprobs=display.prompt_logprobs is not None,
            request_id=self.request_id,
            user=self.split_user(),
            cache_salt=self.cache_salt,
        )
        if self.logprobs_mode:
            request.processed_logprobs = self.logprobs_mode == PROCESSED_LOGPROBS
        request.MergeFrom(self.constraint())
        return request

    def _sampling(self) -> pb.Sampling:
        return pb.Sampling(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=0 if self.top_k == VLLM_NO_TOP_K else self.top_k,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
        )

    def _stopping(self, max_tokens: int | None) -> pb.Stopping:
        stop = self.stop or []
        return pb.Stopping(
            max_tokens=max_tokens,
            min_tokens=self.min_tokens or 0,
            stop=[stop] if isinstance(stop, str) else stop,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            keep_special_tokens=not self.skip_special_tokens,
            keep_stop_string=self.include_stop_str_in_output,
        )

    def _batch_of(self, prompts: list[pb.Prompt], request: pb.GenerateRequest, display: Display) -> Batch:
        return Batch(
            model=self.model,
            prompts=prompts,
            request=request,
            n=self.n,
            seed=self.seed,
            stream=self.stream,
            include_usage=self.stream_options.include_usage,
            display=display,
        )


class Chat(Generation, Conversation):
    """The body of /v1/chat/completions."""

    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    include_reasoning: bool = True  # vLLM's
    separate_reasoning: bool = True  # With false, a model's thinking stays in the content.

    def batch(self, context: int) -> Batch:
        if self.top_logprobs and not self.logprobs:
            raise BadRequestError("top_logprobs", "top_logprobs needs logprobs to be true")
        shows_every_token = self.logprobs or self.return_token_ids or not self.separate_reasoning
        if shows_every_token and not self.include_reasoning:
            raise BadRequestError(
                "include_reasoning",
                "include_reasoning is false, but logprobs, return_token_ids or separate_reasoning would show it",
            )

        max_tokens = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        prompt = self.as_prompt()
        prompt.chat.separate_reasoning = self.separate_reasoning
        self.truncate([prompt], context, output_tokens=max_tokens or 1, default_side="left")

        display = self._display(logprobs=self.top_logprobs if self.logprobs else None)
        display = replace(display, reasoning=self.include_reasoning)
        return self._batch_of([prompt], self._request(display, max_tokens), display)


class Completion(Generation):
    """The body of /v1/completions."""

    neutral_values: ClassVar[NeutralValues] = Generation.neutral_values | {
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
        "include_reasoning": (True,),
        "parallel_tool_calls": (True, False),
        "tool_choice": ("none", "auto"),
    }

    prompt: Texts
    max_tokens: Count | None = 16
    logprobs: Count | StrictBool | None = None
    add_special_tokens: bool = True  # vLLM's

    def batch(self, context: int) -> Batch:
        prompts = as_prompts("prompt", self.prompt, MAX_CHOICES, self.add_special_tokens)
        self.truncate(prompts, context, output_tokens=self.max_tokens or 1, default_side="left")

        display = self._display(logprobs=self._alternatives())
        if self.return_token_ids:
            display = replace(display, echo=False)  # As in vLLM, the prompt's ids take the place of its text.
        request = self._request(display, self.max_tokens)
        echoes_scores = display.echo and display.logprobs is not None
        only_echoes = self.echo and not self.max_tokens  # The server takes that only if it scores the prompt.
        if echoes_scores or only_echoes:
            request.prompt_logprobs = True
        return self._batch_of(prompts, request, display)

    def _alternatives(self) -> int | None:
        """Reads `logprobs`. vLLM takes true for 1."""
        if self.logprobs is None or self.logprobs is False:
            return None
        return int(self.logprobs)
