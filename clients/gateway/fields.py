"""What all bodies share: how one is parsed, which fields it may ignore, and the types of its lists."""

import json
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json

from lorakeet.clients.gateway.errors import BadRequestError, shortened
from lorakeet.common.errors import quoted

T = TypeVar("T")
K = TypeVar("K")

EMPTY_VALUES: tuple[object, ...] = ([], {}, "")
MAX_NAME = 4096  # characters

NeutralValues = dict[str, tuple[object, ...]]
Items = Annotated[list[T], Field(fail_fast=True)]
"""A list that is checked only up to its first bad item, since an error takes far more memory than an item."""
Name = Annotated[str, Field(max_length=MAX_NAME)]
RequestId = Annotated[str, BeforeValidator(lambda given: str(given)[:MAX_NAME])]
"""Any value is taken, since it is only a label. A Receipt replaces one that cannot be an id."""
Count = Annotated[int, Field(ge=0, lt=2**32, strict=True)]
TokenKey = Annotated[int, Field(ge=0, lt=2**32)]  # It is not strict, because JSON writes every key as a string.

BIAS_PAIRS: TypeAdapter[list[tuple[int, float]]] = TypeAdapter(Items[tuple[TokenKey, float]])


def validate_entries(pairs: TypeAdapter[list[tuple[K, T]]], given: dict[str, object]) -> dict[K, T]:
    """Checks an object as a list of pairs, because pydantic would report every bad entry of a dict."""
    entries = list(given.items())
    try:
        return dict(pairs.validate_python(entries))
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        key, _ = entries[int(problem["loc"][0])]
        raise ValueError(f"the entry {quoted(key)}: {problem['msg']}") from None


def _validate_biases(given: object) -> dict[int, float]:
    if not isinstance(given, dict):
        raise ValueError("it should be an object, from token ids to numbers")
    return validate_entries(BIAS_PAIRS, given)


LogitBias = Annotated[dict[int, float], PlainValidator(_validate_biases)]


class Body(BaseModel):
    """A JSON object in a request. A field that is not known is refused, unless it cannot change the output."""

    model_config = ConfigDict(extra="allow")

    # These labels and hints are accepted, whatever their values.
    ignored_fields: ClassVar[tuple[str, ...]] = (
        "user",
        "metadata",
        "store",
        "service_tier",
        "safety_identifier",
        "request_id",
        "session_id",
        "prompt_cache_key",
        "prompt_cache_retention",
        "prompt_cache_options",
        "prompt_cache_breakpoint",
        "cache_control",
    )
    # These fields are ignored if they have one of the listed values, and any other field if it is empty.
    neutral_values: ClassVar[NeutralValues] = {}

    @classmethod
    def parse(cls, data: bytes) -> Self:
        return cls.model_validate(parse_object(data))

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
            param = shortened(name)
            raise BadRequestError(param, f"{param} is not supported, and ignoring it could change the output")
        return self


def parse_object(data: bytes) -> dict[str, Any]:
    try:
        given = from_json(data)
    except ValueError as error:
        raise BadRequestError(None, f"the body is not valid JSON: {error}") from error
    if not isinstance(given, dict):
        raise BadRequestError(None, "the body must be a JSON object")
    return given


def as_json(param: str, value: object) -> str:
    """Writes out the value of a field that the server takes as JSON text."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError as error:
        raise BadRequestError(param, f"{param} must not hold NaN or an infinite number") from error
