"""LiteLLM, through its providers for OpenAI and for vLLM."""

import json
from functools import partial

import litellm
from weather import FUNCTION, MODEL, QUESTION, SENTENCE, Person, get_weather

litellm.disable_hf_tokenizer_download = True

complete = partial(litellm.completion, model=f"openai/{MODEL}")
respond = partial(litellm.responses, model=f"openai/{MODEL}")


def chat_loop(complete):
    tools = [{"type": "function", "function": FUNCTION}]
    messages = [{"role": "user", "content": QUESTION}]
    message = complete(messages=messages, tools=tools).choices[0].message
    messages.append(message)
    for call in message.tool_calls:
        result = get_weather(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "name": call.function.name, "content": result})
    return complete(messages=messages, tools=tools).choices[0].message.content


def chat():
    return chat_loop(complete)


def chat_streamed():
    return chat_loop(lambda **options: litellm.stream_chunk_builder(list(complete(stream=True, **options))))


def chat_extraction():
    reply = complete(messages=[{"role": "user", "content": SENTENCE}], response_format=Person)
    return Person.model_validate_json(reply.choices[0].message.content)


def vllm():
    return chat_loop(partial(complete, model=f"hosted_vllm/{MODEL}"))


def responses():
    tools = [{"type": "function", **FUNCTION}]
    items = [{"role": "user", "content": QUESTION}]
    output = respond(input=items, tools=tools).output
    items += output
    for call in output:
        if call.type == "function_call":
            result = get_weather(**json.loads(call.arguments))
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    return respond(input=items, tools=tools).output_text


SCENARIOS = [chat, chat_streamed, chat_extraction, vllm, responses]
