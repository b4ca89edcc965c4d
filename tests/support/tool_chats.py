"""Chats that have tools, in transformers' form and as the API's messages, and replies read as the server reads them."""

import json

from lorakeet.link.plan import Sampling
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.policy.request import End, Request, StepOutput
from lorakeet.scheduler.services.responses import Responder
from tests.support import tiny
from tests.support.calls import join

QUESTION = {"role": "user", "content": "Is it warm?"}


def tool(name, parameters, **fields):
    return {
        "type": "function",
        "function": {"name": name, "description": "A tool.", "parameters": parameters, **fields},
    }


def calling(*calls, content="", reasoning=""):
    """An assistant's message. Each call is a name and its arguments."""
    message = {"role": "assistant", "content": content}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = [
            {"id": f"callid{index:03}", "type": "function", "function": {"name": name, "arguments": arguments}}
            for index, (name, arguments) in enumerate(calls)
        ]
    return message


def result(content, index=0):
    return {"role": "tool", "content": content, "tool_call_id": f"callid{index:03}"}


def prompt(messages, tools=(), **fields):
    chat = pb.Chat(messages=map(_message, messages), tools=map(json.dumps, tools), **fields)
    return pb.Prompt(chat=chat)


def _message(message):
    calls = [
        pb.ToolCall(id=call["id"], name=call["function"]["name"], arguments=json.dumps(call["function"]["arguments"]))
        for call in message.get("tool_calls", ())
    ]
    return pb.Message(
        role=message["role"],
        parts=[pb.Part(text=message["content"])] if message["content"] else [],
        reasoning=message.get("reasoning_content", ""),
        tool_calls=calls,
        tool_call_id=message.get("tool_call_id", ""),
    )


def respond(message, form, tokenizer, tokens, end=End.STOP):
    """Returns the messages of a stream in which the model writes the tokens, one in each step."""
    request = Request([1], max_tokens=len(tokens), sampling=Sampling(stop_token_ids=frozenset([tiny.EOS])))
    responder = Responder(message, request, tokenizer.vocabulary, digests=(), eos_ids=tokenizer.eos_ids, reply=form)
    outputs = [StepOutput(request, [token]) for token in tokens]
    outputs.append(StepOutput(request, end=end))
    responses = []
    for output in outputs:
        if not responder.finished:
            responses += responder.messages([output])
    return responses


def read(message, form, tokenizer, tokens, end=End.STOP):
    return join(respond(message, form, tokenizer, tokens, end))


def calls_of(answer):
    return [(call.name, json.loads(call.arguments)) for call in answer.tool_calls]
