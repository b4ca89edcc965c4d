"""The base of every pydantic model that reads a part of a model's config."""

from collections.abc import Mapping
from types import NoneType
from typing import Annotated, Any, ClassVar, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from lorakeet.common.errors import quoted

# Far above any published model's. Describing a model takes time for each layer, and for each value of a head.
MAX_LAYERS = 1024
MAX_HEADS = 4096
MAX_HEAD_DIM = 2048
MAX_SIZE = 1 << 40

LayerCount = Annotated[int, Field(gt=0, le=MAX_LAYERS)]
HeadCount = Annotated[int, Field(gt=0, le=MAX_HEADS)]
HeadDim = Annotated[int, Field(gt=0, le=MAX_HEAD_DIM)]
Size = Annotated[int, Field(gt=0, le=MAX_SIZE)]


class Options(BaseModel):
    """Fields that a subclass does not declare are kept in `model_extra`."""

    # Only one family's validators are needed in a process, so each is built on first use.
    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True, allow_inf_nan=False)

    # Fields that mean something to other families, and that transformers does not read for this one.
    unread_fields: ClassVar[frozenset[str]] = frozenset()

    @classmethod
    def read(cls, fields: Mapping[str, Any], subject: str = "config") -> Self:
        """Raises a ValueError of one line, which names the field."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise ValueError(_explain(error, subject)) from error

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, fields: Any) -> Any:
        """Configs write null for an option that is not set. It is kept only where a field gives None a meaning."""
        if not isinstance(fields, Mapping):
            return fields
        nullable = {name for name, field in cls.model_fields.items() if NoneType in get_args(field.annotation)}
        return {name: value for name, value in fields.items() if value is not None or name in nullable}


def _explain(error: ValidationError, subject: str) -> str:
    problem = error.errors()[0]
    # A location also names the member of a union that was tried, as in "list[int]".
    path = ".".join(step for step in map(str, problem["loc"]) if step.replace("_", "").isalnum())
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    if problem["type"] == "missing":
        return f"its {subject} lacks {path}"
    return f"its {subject} has {path}={quoted(problem['input'])}: {problem['msg']}"
