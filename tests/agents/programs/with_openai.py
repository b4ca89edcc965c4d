"""The `openai` package, on both of its APIs."""

import json

import openai
from pydantic import BaseModel
from weather import FUNCTION, INSTRUCTIONS, MODEL, QUESTION, SENTENCE, Person, get_weather

client = openai.OpenAI()


class Place(BaseModel):
    """Get the current weather in a city."""

    city: str


CHAT_TOOL = {"type": "function", "function": FUNCTION}
FLAT_TOOL = {"type": "function", **FUNCTION}
TYPED_TOOL = openai.pydantic_function_tool(Place, name="get_weather")


def chat_loop(complete, tool, read_arguments=lambda function: json.loads(function.arguments)):
    messages = [{"role": "user", "content": QUESTION}]
    message = complete(messages=messages, tools=[tool], model=MODEL).choices[0].message
    messages.append(message)
    for call in message.tool_calls:
        result = get_weather(**read_arguments(call.function))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return complete(messages=messages, tools=[tool], model=MODEL).choices[0].message.content


def responses_loop(respond, tool, read_arguments=lambda call: json.loads(call.arguments)):
    items = [{"role": "user", "content": QUESTION}]
    output = respond(instructions=INSTRUCTIONS, input=items, tools=[tool], model=MODEL).output
    items += output
    for call in output:
        if call.type == "function_call":
            result = get_weather(**read_arguments(call))
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    return respond(instructions=INSTRUCTIONS, input=items, tools=[tool], model=MODEL).output_text


def parsed_arguments(call):
    return call.parsed_arguments.model_dump()


def chat():
    return chat_loop(client.chat.completions.create, CHAT_TOOL)


def chat_streamed():
    def complete(**options):
        with client.chat.completions.stream(**options) as stream:
            return stream.get_final_completion()

    return chat_loop(complete, CHAT_TOOL)


def chat_parsed():
    return chat_loop(client.chat.completions.parse, TYPED_TOOL, parsed_arguments)


def chat_extraction():
    messages = [{"role": "user", "content": SENTENCE}]
    return (
        client.chat.completions.parse(messages=messages, response_format=Person, model=MODEL).choices[0].message.parsed
    )


def responses():
    return responses_loop(client.responses.create, FLAT_TOOL)


def responses_streamed():
    def respond(**options):
        with client.responses.stream(**options) as stream:
            return stream.get_final_response()

    return responses_loop(respond, FLAT_TOOL)


def responses_parsed():
    return responses_loop(client.responses.parse, TYPED_TOOL, parsed_arguments)


def responses_extraction():
    return client.responses.parse(input=SENTENCE, text_format=Person, model=MODEL).output_parsed


SCENARIOS = [
    chat,
    chat_streamed,
    chat_parsed,
    chat_extraction,
    responses,
    responses_streamed,
    responses_parsed,
    responses_extraction,
]
