"""The functions that the demo lets its `tools` adapter call, and the loop of call, result and answer."""

import inspect
import json
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from lorakeet.clients import AsyncClient
from lorakeet.protos.inference_pb2 import GenerateResponse, ToolCall

MAX_TURNS = 3
JSON_TYPES = {int: "integer", float: "number", str: "string"}


def add(a: float, b: float) -> float:
    """Add two numbers."""
    return a + b


def multiply(a: float, b: float) -> float:
    """Multiply two numbers."""
    return a * b


def count_letter(word: str, letter: str) -> int:
    """Count a letter in a word."""
    return word.lower().count(letter.lower())


def get_time() -> str:
    """Get the current time."""
    return time.strftime("%H:%M")


def _as_tool(function: Callable[..., object]) -> dict[str, Any]:
    """The tool is strict, so the server lets through only arguments that the function takes."""
    parameters = inspect.signature(function).parameters
    properties = {name: {"type": JSON_TYPES[parameter.annotation]} for name, parameter in parameters.items()}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    definition = {"name": function.__name__, "description": function.__doc__, "parameters": schema, "strict": True}
    return {"type": "function", "function": definition}


FUNCTIONS: dict[str, Callable[..., object]] = {
    "add": add,
    "multiply": multiply,
    "count_letter": count_letter,
    "get_time": get_time,
}
TOOLS = [_as_tool(function) for function in FUNCTIONS.values()]


async def answer_with_tools(
    client: AsyncClient, question: str, adapter: str, max_tokens: int
) -> AsyncIterator[GenerateResponse]:
    """Streams each of the model's turns, and runs its calls. Each call and its result come as a line of text."""
    messages: list[dict[str, Any]] = [{"role": "user", "content": question}]
    for _ in range(MAX_TURNS):
        text = ""
        calls: list[ToolCall] = []
        async for response in client.chat(messages, adapter=adapter, tools=TOOLS, temperature=0, max_tokens=max_tokens):
            text += response.text
            calls += response.tool_calls
            yield response
        if not calls:
            return

        messages.append({"role": "assistant", "content": text, "tool_calls": calls})
        for call in calls:
            arguments = json.loads(call.arguments)
            result = FUNCTIONS[call.name](**arguments)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": str(result)})
            shown = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
            yield GenerateResponse(text=f"It calls {call.name}({shown}), which returns {result}.\n")
