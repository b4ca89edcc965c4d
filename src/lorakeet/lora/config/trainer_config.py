"""The base of the pydantic models that read one trainer's adapter_config.json."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from lorakeet.common.errors import AdapterError, quoted
from lorakeet.lora.config.adapter_config import AdapterConfig

MAX_ENTRIES = 10_000  # of an object, such as rank_pattern

Number = Annotated[int | float, Field(gt=-1e30, lt=1e30, description="a finite number")]
Flag = Annotated[bool, Field(description="true or false")]
Text = Annotated[str, Field(description="a string")]

NUMBER = TypeAdapter[float](Number)


class TrainerConfig(BaseModel, ABC):
    """Its fields are those that are applied. Each one's description says what it must be, for a refusal's message."""

    model_config = ConfigDict(strict=True, frozen=True)

    redundant_fields: ClassVar[set[str]]

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> AdapterConfig:
        given = {name: value for name, value in fields.items() if value is not None}
        cls.refuse_unsupported(given)
        cls._check_sizes(given)
        try:
            config = cls.model_validate(given).meaning()
        except ValidationError as error:
            raise cls._explain(error) from error

        known = cls.model_fields.keys() | cls.redundant_fields
        unknown = [name for name, value in given.items() if name not in known and is_set(value)]
        if unknown:
            config.warnings.append(f"adapter_config.json has unknown fields, which are not applied: {quoted(unknown)}")
        return config

    @classmethod
    @abstractmethod
    def refuse_unsupported(cls, fields: Mapping[str, Any]) -> None:
        """It runs before validation, because another method's config need not have LoRA's types."""

    @abstractmethod
    def meaning(self) -> AdapterConfig: ...

    @classmethod
    def _check_sizes(cls, fields: Mapping[str, Any]) -> None:
        """pydantic would describe every wrong entry of an object, however many there are."""
        for name in cls.model_fields:
            value = fields.get(name)
            if isinstance(value, dict) and len(value) > MAX_ENTRIES:
                raise AdapterError(f"{name} has {len(value)} entries, past the limit of {MAX_ENTRIES}")

    @classmethod
    def _explain(cls, error: ValidationError) -> AdapterError:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        return wrong_value(name, problem["input"], str(cls.model_fields[name].description))


def wrong_value(name: str, value: Any, description: str) -> AdapterError:
    return AdapterError(f"{name} in adapter_config.json must be {description}, not {quoted(value)}")


def is_set(value: Any) -> bool:
    return value is not None and value is not False and value not in ("", [], {})
