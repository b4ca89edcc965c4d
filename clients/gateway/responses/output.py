"""Builds a response's `output` from a Generate call's messages, with the events that tell a stream of each step."""

import secrets

from lorakeet.clients.gateway.choices import Json
from lorakeet.protos import inference_pb2 as pb


class Writing:
    """An item whose one part of text grows as the model writes."""

    id_prefix: str
    part_type: str

    def __init__(self, output_index: int) -> None:
        self._id = _new_id(self.id_prefix)
        self._output_index = output_index
        self._pieces: list[str] = []

    def open(self) -> list[Json]:
        return [
            _item_event("added", self._output_index, self._item("in_progress", content=[])),
            self._part_event("response.content_part.added", part=self._part("")),
        ]

    def write(self, piece: str) -> Json:
        self._pieces.append(piece)
        return self._text_event("delta", delta=piece)

    def close(self, status: str) -> list[Json]:
        text = "".join(self._pieces)
        return [
            self._text_event("done", text=text),
            self._part_event("response.content_part.done", part=self._part(text)),
            _item_event("done", self._output_index, self._item(status, content=[self._part(text)])),
        ]

    def _item(self, status: str, content: list[Json]) -> Json:
        return {"id": self._id, "status": status, "content": content}

    def _part(self, text: str) -> Json:
        return {"type": self.part_type, "text": text}

    def _text_event(self, step: str, **fields: object) -> Json:
        return self._part_event(f"response.{self.part_type}.{step}", **fields)

    def _part_event(self, event_type: str, **fields: object) -> Json:
        place = {"item_id": self._id, "output_index": self._output_index, "content_index": 0}
        return {"type": event_type, **place, **fields}


class Thinking(Writing):
    id_prefix = "rs"
    part_type = "reasoning_text"

    def _item(self, status: str, content: list[Json]) -> Json:
        return super()._item(status, content) | {"type": "reasoning", "summary": []}


class Answer(Writing):
    id_prefix = "msg"
    part_type = "output_text"

    def _item(self, status: str, content: list[Json]) -> Json:
        return super()._item(status, content) | {"type": "message", "role": "assistant"}

    def _part(self, text: str) -> Json:
        return super()._part(text) | {"annotations": [], "logprobs": []}

    def _text_event(self, step: str, **fields: object) -> Json:
        return super()._text_event(step, **fields, logprobs=[])


class Output:
    """Has the reasoning, then the message, then the calls. Each method returns the events of what it did.

    The calls wait for the end, since text may follow one. So the items do not depend on how the tokens were grouped.
    """

    def __init__(self) -> None:
        self.items: list[Json] = []  # those that are done
        self._writing: Writing | None = None
        self._calls: list[pb.ToolCall] = []

    def add(self, message: pb.GenerateResponse) -> list[Json]:
        events = []
        if message.reasoning:
            events += self._write(Thinking, message.reasoning)
        if message.text:
            events += self._write(Answer, message.text)
        self._calls.extend(message.tool_calls)
        return events

    def finish(self, status: str) -> list[Json]:
        """Ends a reply that is "completed" or "incomplete"."""
        events = []
        if status == "completed" and not self._calls:
            events += self._turn_to(Answer)  # An agent ends its loop at a message, even an empty one.
        has_thought_to_the_end = isinstance(self._writing, Thinking) and bool(self._calls)
        events += self.close_item("completed" if has_thought_to_the_end else status)
        for call in self._calls:
            events += self._add_call(call)
        return events

    def close_item(self, status: str) -> list[Json]:
        """Ends the item that is being written, if one is."""
        if self._writing is None:
            return []
        events = self._writing.close(status)
        self.items.append(events[-1]["item"])
        self._writing = None
        return events

    def _write(self, kind: type[Writing], piece: str) -> list[Json]:
        events = self._turn_to(kind)
        assert self._writing is not None
        return [*events, self._writing.write(piece)]

    def _turn_to(self, kind: type[Writing]) -> list[Json]:
        if isinstance(self._writing, kind):
            return []
        events = self.close_item("completed")
        self._writing = kind(output_index=len(self.items))
        return events + self._writing.open()

    def _add_call(self, call: pb.ToolCall) -> list[Json]:
        output_index = len(self.items)
        labels = {"type": "function_call", "id": _new_id("fc"), "call_id": call.id, "name": call.name}
        item = labels | {"arguments": call.arguments, "status": "completed"}
        self.items.append(item)

        place = {"item_id": item["id"], "output_index": output_index}
        return [
            _item_event("added", output_index, labels | {"arguments": "", "status": "in_progress"}),
            {"type": "response.function_call_arguments.delta", **place, "delta": call.arguments},
            {"type": "response.function_call_arguments.done", **place, "name": call.name, "arguments": call.arguments},
            _item_event("done", output_index, item),
        ]


def _item_event(step: str, output_index: int, item: Json) -> Json:
    return {"type": f"response.output_item.{step}", "output_index": output_index, "item": item}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
