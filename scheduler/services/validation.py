"""Checks the fields of a request, as far as that needs neither adapter nor tokens."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from lorakeet.common.config import Limits
from lorakeet.common.errors import InvalidArgumentError, quoted
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.services.resuming import check_resume_fields

MAX_LOGPROBS = 256
MAX_BLEND = 16
MAX_BLEND_WEIGHT = 1e6
MAX_INPUTS = 2048
MAX_MESSAGES = 32_768
MAX_PARTS = 65_536
MAX_TOOLS = 4096
MAX_CHOICES = 131_072
MAX_LISTED_TOKENS = 300_000  # A request may name every token of the largest vocabulary.
MAX_PROMPT_IDS = MAX_INPUTS * 8192


class EntryLimit(NamedTuple):
    """The most entries that a field may have in one call, however they are spread over the call's prompts."""

    entries: int
    remark: str = ""

    def describe(self) -> str:
        description = f"the limit is {self.entries} in one call"
        if self.remark:
            return f"{description} ({self.remark})"
        return description


DEFAULT_ENTRY_LIMIT = EntryLimit(65_536)


class Range(NamedTuple):
    allows: Callable[[float], bool]
    description: str


# The numeric sampling fields, which a model's generation_config.json can give defaults for.
SAMPLING_RANGES = {
    "temperature": Range(lambda value: value >= 0, "0 or more"),
    "top_p": Range(lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "top_k": Range(lambda value: value >= 0, "0 or more"),
    "min_p": Range(lambda value: 0 <= value <= 1, "from 0 to 1"),
    "repetition_penalty": Range(lambda value: value > 0, "above 0"),
    "presence_penalty": Range(math.isfinite, "of either sign"),
    "frequency_penalty": Range(math.isfinite, "of either sign"),
}


def entry_limits(limits: Limits) -> dict[str, EntryLimit]:
    """Returns the limits by the fields' names. They are checked before a message is parsed, and so before all else."""
    return {
        "inputs": EntryLimit(MAX_INPUTS),
        "blend": EntryLimit(MAX_BLEND),
        "messages": EntryLimit(MAX_MESSAGES),
        "parts": EntryLimit(MAX_PARTS),
        "tools": EntryLimit(MAX_TOOLS),
        "options": EntryLimit(MAX_CHOICES),
        "logit_bias": EntryLimit(MAX_LISTED_TOKENS),
        "stop_token_ids": EntryLimit(MAX_LISTED_TOKENS),
        "stop": EntryLimit(limits.max_stops, "--max-stops"),
        "token_ids": EntryLimit(limits.max_prompt, "--max-prompt"),
        "ids": EntryLimit(max(MAX_PROMPT_IDS, limits.max_prompt), f"--max-prompt allows {limits.max_prompt} in each"),
    }


def count_sampling_entries(message: pb.GenerateRequest) -> int:
    """Counts the entries that checking and building a request walk, apart from its prompt's."""
    return len(message.sampling.logit_bias) + len(message.stopping.stop_token_ids) + len(message.resume.token_ids)


def sampling_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the model's values for the numeric sampling fields, checked as a request's are."""
    defaults: dict[str, Any] = {"temperature": 1.0}
    for name in SAMPLING_RANGES:
        if generation_config.get(name) is not None:
            defaults[name] = generation_config[name]
    if defaults.get("top_k") == -1:  # another way to write "all"
        del defaults["top_k"]
    _check_ranges(defaults, prefix="generation_config.json's ")
    return defaults


def sampling_overrides(sampling: pb.Sampling) -> dict[str, Any]:
    """Returns the numeric sampling fields that a request sets."""
    return {field.name: value for field, value in sampling.ListFields() if field.name in SAMPLING_RANGES}


def check_generate_fields(message: pb.GenerateRequest, limits: Limits) -> None:
    _check_text(message.prompt)
    if message.prompt_logprobs and message.prompt.HasField("embeddings"):
        raise InvalidArgumentError("prompt_logprobs needs a prompt of tokens, and this one is given as embeddings")
    _check_sampling(message.sampling)
    if message.logprobs > MAX_LOGPROBS:
        raise InvalidArgumentError(f"logprobs is {message.logprobs}, past the limit of {MAX_LOGPROBS} alternatives")
    _check_stop_strings(message.stopping, limits)
    _check_max_tokens(message)
    check_resume_fields(message)
    check_blend(message)


def check_embed_fields(message: pb.EmbedRequest) -> None:
    check_inputs(message.inputs)
    if message.pooling not in pb.Pooling.values():
        raise InvalidArgumentError(f"pooling is {message.pooling}, which is not a kind of pooling")
    check_blend(message)


def check_inputs(inputs: Sequence[pb.Prompt]) -> None:
    if not inputs:
        raise InvalidArgumentError(f"inputs has 0 prompts, and takes from 1 to {MAX_INPUTS}")
    for prompt in inputs:
        _check_text(prompt)


def _check_text(prompt: pb.Prompt) -> None:
    if prompt.HasField("text") and not prompt.text and not prompt.images:
        raise InvalidArgumentError("the prompt is empty: it has no text")


def _check_sampling(sampling: pb.Sampling) -> None:
    _check_ranges(sampling_overrides(sampling), prefix="sampling.")
    for bias in sampling.logit_bias.values():
        if math.isnan(bias) or bias == math.inf:
            raise InvalidArgumentError("sampling.logit_bias must not hold NaN or positive infinity")


def _check_ranges(values: Mapping[str, Any], prefix: str) -> None:
    for name, value in values.items():
        allowed = SAMPLING_RANGES[name]
        is_finite_number = isinstance(value, int | float) and math.isfinite(value)
        if not is_finite_number or not allowed.allows(value):
            raise InvalidArgumentError(
                f"{prefix}{name} is {value!r}, but must be a finite number, {allowed.description}"
            )


def _check_stop_strings(stopping: pb.Stopping, limits: Limits) -> None:
    if not all(0 < len(stop) <= limits.max_stop_length for stop in stopping.stop):
        raise InvalidArgumentError(
            f"stopping.stop takes up to {limits.max_stops} stop strings (--max-stops), "
            f"each of 1 to {limits.max_stop_length} characters (--max-stop-length)"
        )


def _check_max_tokens(message: pb.GenerateRequest) -> None:
    stopping = message.stopping
    if not stopping.HasField("max_tokens"):
        return
    if stopping.max_tokens == 0 and not message.prompt_logprobs:
        raise InvalidArgumentError("stopping.max_tokens is 0, which asks for nothing unless prompt_logprobs is set")
    if stopping.min_tokens > stopping.max_tokens:
        raise InvalidArgumentError(
            f"stopping.min_tokens, {stopping.min_tokens}, is above max_tokens, {stopping.max_tokens}"
        )


def check_blend(message: pb.GenerateRequest | pb.EmbedRequest | pb.TokenizeRequest | pb.DetokenizeRequest) -> None:
    if message.blend and message.adapter:
        raise InvalidArgumentError("give adapter or blend, not both")
    for part in message.blend:
        weight_is_in_range = abs(part.weight) <= MAX_BLEND_WEIGHT  # NaN is not.
        if not part.name or not weight_is_in_range:
            raise InvalidArgumentError(
                f"blend needs a name and a finite weight within 1e6: {quoted(part.name)}, {part.weight}"
            )
