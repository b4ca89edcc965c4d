"""The fields that constrain a reply's text, in OpenAI's spelling and in both of vLLM's."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from lorakeet.clients.gateway.errors import BadRequestError
from lorakeet.clients.gateway.fields import Body, Items, NeutralValues, as_json
from lorakeet.protos import inference_pb2 as pb

ANY_OBJECT = '{"type": "object"}'

Schema = str | dict[str, Any]
Constraints = dict[str, pb.GenerateRequest]
"""Each constraint that a body gives, as a request that has only that, by the name of its field."""


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] = Field(default_factory=dict)

    def constraints(self) -> Constraints:
        if self.type == "json_schema":
            if "schema" not in self.json_schema:
                raise BadRequestError("response_format", "response_format.json_schema needs a schema")
            schema = as_json("response_format", self.json_schema["schema"])
            return {"response_format": pb.GenerateRequest(json_schema=schema)}
        if self.json_schema:
            raise BadRequestError("response_format", "response_format.json_schema needs the type json_schema")
        if self.type == "json_object":
            return {"response_format": pb.GenerateRequest(json_schema=ANY_OBJECT)}
        return {}


class StructuredOutputs(Body):
    neutral_values: ClassVar[NeutralValues] = {
        "disable_fallback": (False,),
        "disable_any_whitespace": (False,),
        "disable_additional_properties": (False,),
    }

    json_: Schema | None = Field(None, alias="json")  # pydantic's models have a method of that name.
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None

    def constraints(self) -> Constraints:
        given = _vllm_constraints("structured_outputs.", self.json_, self.regex, self.choice, self.grammar)
        if self.json_object:
            given["structured_outputs.json_object"] = pb.GenerateRequest(json_schema=ANY_OBJECT)
        return given


class Constrained(Body):
    """A body that may have one constraint."""

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None

    def constraint(self) -> pb.GenerateRequest:
        given = _vllm_constraints(
            "guided_", self.guided_json, self.guided_regex, self.guided_choice, self.guided_grammar or None
        )
        if self.response_format:
            given |= self.response_format.constraints()
        if self.structured_outputs:
            given |= self.structured_outputs.constraints()

        names = list(given)
        if not names:
            return pb.GenerateRequest()
        if len(names) > 1:
            raise BadRequestError(names[0], f"a request takes one constraint, not {' and '.join(names)}")
        return given[names[0]]


def _vllm_constraints(
    prefix: str, schema: Schema | None, regex: str | None, choice: list[str] | None, grammar: str | None
) -> Constraints:
    given: Constraints = {}
    if schema is not None:
        text = schema if isinstance(schema, str) else as_json(f"{prefix}json", schema)
        given[f"{prefix}json"] = pb.GenerateRequest(json_schema=text)
    if regex is not None:
        given[f"{prefix}regex"] = pb.GenerateRequest(regex=regex)
    if choice is not None:
        given[f"{prefix}choice"] = pb.GenerateRequest(choices=pb.Choices(options=choice))
    if grammar is not None:
        given[f"{prefix}grammar"] = pb.GenerateRequest(grammar=grammar)
    return given
