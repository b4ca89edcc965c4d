"""Objects that say in `type` what they are. The API has dozens of types, and most need state or hosted tools."""

from typing import Any

from pydantic import BeforeValidator

from lorakeet.clients.gateway.errors import BadRequestError, shortened


def one_of(param: str, noun: str, types: tuple[str, ...], default: str | None = None) -> BeforeValidator:
    """Returns a validator that refuses an object of any other type by name, before its other fields are read."""

    def check(given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given_type = given.get("type") or default
        if given_type in types:
            return given | {"type": given_type}

        supported = ", ".join(types)
        if not isinstance(given_type, str):
            raise BadRequestError(param, f"{param}: {noun} needs a type, which is one of: {supported}")
        raise BadRequestError(
            param, f"{param}: {noun} of the type {shortened(given_type)} is not supported, only: {supported}"
        )

    return BeforeValidator(check)
