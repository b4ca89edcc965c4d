"""Makes up scenes: a few tools, and several conversations that start from them.

Results are random, even those of sums, so that the only way to state one is to read it.
"""

import json
import random
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from scripts.demo_adapters.tools.words import INTEGER_RANGES, Row, Schema, Words, in_words

Message = dict[str, Any]
FINAL_DESCRIPTION = "The final response which ends this conversation"
RECORD_NAMES = {
    "person": "User|Person|UserInfo|Contact|extract_person|UserDetail",
    "city": "City|CityInfo|Weather|Place|record_city",
    "product": "Product|Item|Listing|save_product",
    "title": "Book|Work|extract_book",
    "company": "Company|Firm|CompanyProfile",
}
RECORD_KEYS = {"person": "name", "city": "city|name", "product": "name|product", "title": "title", "company": "name"}

WORD_KINDS = ("job", "email", "animal", "condition", "country")
WEATHER_FIELDS = ["temperature|temp|celsius:small", "conditions|sky:condition"]


class Parameter(NamedTuple):
    name: str
    kind: str
    schema: Schema
    required: bool = True
    phrases: str = ""  # The sentences that give it, if the tool's questions do not.


@dataclass
class Tool:
    name: str
    description: str
    parameters: list[Parameter]
    questions: list[str] = field(default_factory=list)
    topic: str = ""  # what its result is
    result_kind: str = ""
    is_lookup: bool = False

    def definition(self) -> dict[str, Any]:
        properties = {parameter.name: parameter.schema for parameter in self.parameters}
        required = [parameter.name for parameter in self.parameters if parameter.required]
        schema = {"type": "object", "properties": properties, "required": required}
        return {
            "type": "function",
            "function": {"name": self.name, "description": self.description, "parameters": schema},
        }


class Use(NamedTuple):
    """One use of a tool, from the question to the answer."""

    question: str
    call: Message
    result: str
    answer: str
    facts: dict[str, Any]  # what the result says, which the answer must state


class Conversation(NamedTuple):
    skill: str
    messages: list[Message]
    stated: tuple[str, ...] = ()  # what its last message must contain, if that states results
    schema: Schema | None = None  # what its last message is held to, which no prompt shows


class Scene(NamedTuple):
    tools: list[dict[str, Any]]
    conversations: list[Conversation]


def say(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def call_of(name: str, arguments: dict[str, Any]) -> Message:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls: Message) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": list(calls)}


class Scenes:
    def __init__(self, seed: int, held_out: bool = False) -> None:
        self._rng = random.Random(seed)
        self._words = Words(self._rng, held_out)

    def draw(self) -> Scene:
        make = self._rng.choices([self._toolbox, self._extraction, self._typed_output], weights=[68, 14, 18])[0]
        tools, conversations = make()
        self._rng.shuffle(tools)
        if self._chance(0.4):
            system = say("system", self._words.wording("system"))
            conversations = [each._replace(messages=[system, *each.messages]) for each in conversations]
        return Scene([tool.definition() for tool in tools], conversations)

    def _toolbox(self) -> tuple[list[Tool], list[Conversation]]:
        """Some tools, with questions for one, for two and for none of them."""
        *tools, absent = self._distinct_tools(self._rng.choice([1, 2, 2, 3, 3, 4]) + 1)
        conversations = []
        if self._chance(0.45):
            conversations += self._two_calls(tools)

        history: list[Message] = []
        for tool in tools[: 1 if conversations else 3]:
            use = self._use(tool)
            asked = [*history, say("user", self._reworded(use.question)), calling(use.call)]
            conversations.append(Conversation("call in a later turn" if history else "call", asked))
            history = []
            if self._chance(0.65):
                answered = [*asked, say("tool", use.result), say("assistant", use.answer)]
                conversations.append(Conversation("answer", answered, tuple(map(str, use.facts.values()))))
                if self._chance(0.3):
                    history = answered

        if self._chance(0.7):
            question, answer = self._rng.choice(self._rng.choice([self._words.facts, self._words.small_talk]))
            if not any(tool.topic in question for tool in tools):
                conversations.append(Conversation("chat", [*history, say("user", question), say("assistant", answer)]))
        if self._chance(0.3):
            refusal = [say("user", self._use(absent).question), say("assistant", self._words.wording("no_tool"))]
            conversations.append(Conversation("missing tool", refusal))
        return tools, conversations

    def _two_calls(self, tools: list[Tool]) -> list[Conversation]:
        first_tool, second_tool = self._rng.choices(tools, k=2)
        first = self._use(first_tool)
        second = self._use(second_tool)
        if first.call == second.call:
            return []
        question = self._words.wording("pair").format(first.question, second.question)
        if first_tool is second_tool and len(first_tool.parameters) == 1 and first_tool.is_lookup:
            (one,) = first.call["function"]["arguments"].values()
            (other,) = second.call["function"]["arguments"].values()
            both = self._words.one_of("{0} and {1}|{0} and {1}|{0} and in {1}|both {0} and {1}").format(one, other)
            question = self._rng.choice(first_tool.questions).format(both)
        elif self._chance(0.4):
            question = (
                f"{first.question.rstrip('.?')}{self._words.one_of(', and| and')} {_uncapitalized(second.question)}"
            )

        asked = [say("user", question), calling(first.call, second.call)]
        conversations = [Conversation("two calls", asked)]
        if self._chance(0.6):
            results = [say("tool", first.result), say("tool", second.result)]
            answer = say("assistant", f"{first.answer} {second.answer}")
            stated = tuple(map(str, [*first.facts.values(), *second.facts.values()]))
            conversations.append(Conversation("two answers", [*asked, *results, answer], stated))
        return conversations

    def _extraction(self) -> tuple[list[Tool], list[Conversation]]:
        """A tool that stands for a record, which is filled in from the user's text."""
        record = self._rng.choice(self._words.fields)["record"]
        rows = [row for row in self._words.fields if row["record"] == record]
        rows = self._rng.sample(rows, min(len(rows), self._rng.randint(1, 3)))
        key = self._parameter(f"{RECORD_KEYS[record]}:{record}")
        fields = [self._parameter(f"{row['names']}:{row['kind']}", phrases=row["phrases"]) for row in rows]
        name = self._words.one_of(RECORD_NAMES[record])
        tool = Tool(name, self._words.wording("record_description").format(name), [key, *fields])
        if self._chance(0.35):
            tool = Tool("final_result", FINAL_DESCRIPTION, tool.parameters)

        conversations = []
        for _ in range(3):
            values = {each.name: self._words.value(each.kind, each.schema) for each in tool.parameters}
            clauses = [self._words.one_of(each.phrases).format(values[each.name].spoken) for each in fields]
            self._rng.shuffle(clauses)
            article = "The " if record == "product" else ""
            text = f"{article}{values[key.name].spoken} {in_words(clauses)}{self._words.one_of('.|.|')}"
            call = call_of(tool.name, {name: value.data for name, value in values.items()})
            question = self._words.wording("extraction").format(text)
            conversations.append(Conversation("extraction", [say("user", question), calling(call)]))
        if self._chance(0.2):
            return [], [_in_json("extraction as JSON", each, tool) for each in conversations]
        return [tool], conversations

    def _typed_output(self) -> tuple[list[Tool], list[Conversation]]:
        """A tool to call first, and `final_result`, which takes what it returned."""
        tool = self._lookup(self._rng.choice(self._words.lookups)) if self._chance(0.75) else self._tool()
        result_name = self._words.one_of(f"{_snake(tool.topic)}|{_snake(tool.topic)}|response|answer|value|summary")
        echoed = [each for each in tool.parameters[:1] if tool.is_lookup and self._chance(0.75)]
        reported = [self._parameter(f"{result_name}:{tool.result_kind}")]
        if tool.result_kind in ("sky", "degrees"):
            if self._chance(0.5):
                reported = [self._parameter(spec) for spec in WEATHER_FIELDS]
        elif self._chance(0.25):
            # A number and a word, which a result may give without labels and in any order.
            numbers = [row for row in self._words.fields if row["kind"] in INTEGER_RANGES]
            words = [row for row in self._words.fields if row["kind"] in WORD_KINDS]
            chosen = [self._rng.choice(numbers), self._rng.choice(words)]
            reported = [self._parameter(f"{row['names']}:{row['kind']}") for row in chosen]
        kept = self._rng.sample(reported, self._rng.randint(1, len(reported)))
        final = Tool("final_result", FINAL_DESCRIPTION, [*echoed, *kept])

        calls = []
        reports = []
        for _ in range(2):
            use = self._use(tool)
            facts = {each.name: self._words.scalar(each.kind) for each in reported}
            known = {**use.call["function"]["arguments"], **facts}
            asked = [say("user", self._reworded(use.question)), calling(use.call)]
            filled = calling(call_of(final.name, {each.name: known[each.name] for each in final.parameters}))
            calls.append(Conversation("call before typed output", asked))
            reports.append(Conversation("final_result", [*asked, say("tool", self._report(tool, facts)), filled]))
        if self._chance(0.25):
            return [tool], calls + [_in_json("answer as JSON", report, final) for report in reports]
        return [tool, final], calls + reports

    def _report(self, tool: Tool, facts: dict[str, Any]) -> str:
        if self._chance(0.35):
            return json.dumps(facts, separators=self._rng.choice([(",", ":"), (", ", ": ")]), ensure_ascii=False)
        values = [str(value) for value in facts.values()]
        if tool.result_kind in ("sky", "degrees") and len(values) == len(WEATHER_FIELDS):
            values[0] += self._words.one_of("°C| degrees|C")
        self._rng.shuffle(values)
        value = self._words.one_of(", | and ").join(values)
        if self._chance(0.5):
            return value
        return self._words.wording("sentence").format(subject=tool.topic, value=value)

    def _distinct_tools(self, count: int) -> list[Tool]:
        tools: list[Tool] = []
        while len(tools) < count:
            tool = self._tool()
            if all(tool.topic != other.topic and tool.name != other.name for other in tools):
                tools.append(tool)
        return tools

    def _tool(self) -> Tool:
        # The first rows are the tools that people try first, such as the weather and sums.
        rows = 4 if self._chance(0.12) else None
        if self._chance(0.5):
            tool = self._lookup(self._rng.choice(self._words.lookups[:rows]))
        else:
            tool = self._action(self._rng.choice(self._words.actions[:rows]))
        if self._chance(0.12):
            tool.name = re.sub(r"_(.)", lambda match: match[1].upper(), tool.name)
        if self._chance(0.15):
            tool.description = ""
        return tool

    def _lookup(self, row: Row) -> Tool:
        topic = row["topic"]
        name = _snake(self._words.wording("lookup_name").format(**row))
        description = self._words.wording("lookup_description").format(**row)
        parameters = [self._parameter(self._words.owners[row["owner"]])]
        if self._chance(0.25):
            option, phrases = self._rng.choice(self._words.options)
            parameters.append(self._parameter(option, required=self._chance(0.4), phrases=phrases))
        questions = [self._words.wording("lookup_question").format("{0}", topic=topic) for _ in range(2)]
        questions += row["questions"].split("|")
        return Tool(name, description, parameters, questions, topic, row["result"], is_lookup=True)

    def _action(self, row: Row) -> Tool:
        specs = re.split(r" (?=[\w|]+:)", row["parameters"]) if row["parameters"] else []
        naming = self._rng.randrange(2)  # Names go together: a with b, and x with y.
        parameters = [self._parameter(spec)._replace(name=re.split("[|:]", spec)[naming]) for spec in specs]
        name = self._words.one_of(row["names"])
        return Tool(name, row["description"], parameters, row["questions"].split("|"), row["subject"], row["result"])

    def _parameter(self, spec: str, required: bool = True, phrases: str = "") -> Parameter:
        names, kind = spec.split(":")
        return Parameter(self._words.one_of(names), kind, self._words.schema(kind), required, phrases)

    def _use(self, tool: Tool) -> Use:
        given = [parameter for parameter in tool.parameters if parameter.required or self._chance(0.5)]
        values = [self._words.value(parameter.kind, parameter.schema) for parameter in given]
        question = self._rng.choice(tool.questions).format(*(value.spoken for value in values))
        arguments = {}
        for parameter, value in zip(given, values, strict=True):
            arguments[parameter.name] = value.data
            if parameter.phrases:
                question += " " + self._words.one_of(parameter.phrases).format(value.spoken)
        owner = values[0].spoken if tool.is_lookup else ""
        return Use(question, call_of(tool.name, arguments), *self._outcome(tool, owner))

    def _outcome(self, tool: Tool, owner: str) -> tuple[str, str, dict[str, Any]]:
        """Returns a result in one of the forms that tools use, the answer that states it, and its facts."""
        value = self._words.scalar(tool.result_kind)
        facts = {tool.topic: value}
        subject = tool.topic
        if owner:
            subject += f" {'in' if tool.result_kind in ('sky', 'degrees', 'time') else 'of'} {owner}"
        answer = f"The {subject} is {value}."

        form = self._rng.choices(["bare", "sentence", "object", "error"], weights=[45, 27, 24, 4])[0]
        if form == "bare":
            return str(value), answer, facts
        if form == "error":
            error = self._words.wording("error")
            return f"Error: {error}", f"The tool failed: {error}.", {"error": error}
        if form == "sentence":
            wording = self._words.wording("owner_sentence" if owner and self._chance(0.5) else "sentence")
            sentence = wording.format(subject=subject, value=value, owner=owner)
            return sentence, sentence if sentence[-1] in ".!" else f"{sentence}.", facts

        key = self._words.one_of(f"{_snake(tool.topic)}|{_snake(tool.topic)}|result|value")
        result = {tool.parameters[0].name: owner} if owner and self._chance(0.4) else {}
        result[key] = value
        if self._chance(0.45):
            row = self._rng.choice([row for row in self._words.fields if row["kind"].isalpha()])
            extra = self._words.one_of(row["names"])
            if extra not in result:
                facts[extra] = result[extra] = self._words.scalar(row["kind"])
                answer = f"{answer[:-1]}, and the {extra.replace('_', ' ')} is {facts[extra]}."
        separators = self._rng.choice([(",", ":"), (", ", ": ")])
        return (
            self._rng.choice([json.dumps(result, separators=separators, ensure_ascii=False), str(result)]),
            answer,
            facts,
        )

    def _reworded(self, question: str) -> str:
        if self._chance(0.12):
            question = _uncapitalized(question).rstrip(".?")
        return self._words.wording("question").format(question)

    def _chance(self, probability: float) -> bool:
        return self._rng.random() < probability


def _in_json(skill: str, conversation: Conversation, record: Tool) -> Conversation:
    """Replaces the last message, a call of `record`, by its arguments: the reply that a JSON Schema would force."""
    *asked, reply = conversation.messages
    (call,) = reply["tool_calls"]
    text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    schema = {**record.definition()["function"]["parameters"], "additionalProperties": False}
    return Conversation(skill, [*asked, say("assistant", text)], schema=schema)


def _snake(words: str) -> str:
    return words.replace(" ", "_")


def _uncapitalized(sentence: str) -> str:
    """Lowers a first word such as "What", but not "I" or a name."""
    return re.sub(
        r"^(What|How|Who|When|Where|Which|Is|Tell|Can|Get|Find|Set|Add)\b", lambda word: word[0].lower(), sentence
    )
