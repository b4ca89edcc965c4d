"""The grammar of a whole reply: perhaps a thought, and then a text or calls. ReplyParser must agree with it."""

import json

from llguidance.gbnf_to_lark import any_to_lark

from lorakeet.common.errors import InvalidArgumentError, first_line
from lorakeet.scheduler.decoding.call_grammars import calls_after_opener
from lorakeet.scheduler.decoding.grammars import parse_schema
from lorakeet.scheduler.decoding.harmony_grammars import harmony_reply
from lorakeet.scheduler.decoding.lark import ANY_TEXT, Lark, either, literal, regex
from lorakeet.scheduler.decoding.messages import Rule
from lorakeet.scheduler.replies.form import ReplyForm, Start

AFTER_THOUGHT = regex(r"\n{1,2}") + "?"
STARTS_WITH_SPACE = regex(" (?s:.*)")
STARTS_WITH_BRACE = regex(r"[ \t\r\n]*\{(?s:.*)")


def grammar_of(rule: Rule) -> str:
    if rule.reply is None:
        lark = Lark(marker_ids={})
        return lark.finish(_constrained_text(lark, rule, rule.drops_first_space))
    if rule.reply.is_harmony:
        lark = Lark(rule.reply.marker_ids)
        text = _constrained_text(lark, rule, drops_first_space=False) if rule.texts else lark.terminal(ANY_TEXT)
        return lark.finish(harmony_reply(lark, rule.reply, text))
    return _ReplyGrammar(rule, rule.reply).build()


class _ReplyGrammar:
    def __init__(self, rule: Rule, form: ReplyForm) -> None:
        self._rule = rule
        self._form = form
        self._lark = Lark(form.marker_ids)
        self._calls = calls_after_opener(self._lark, form.calls, form.toolset) if form.calls else ""

    def build(self) -> str:
        answer = self._answer(self._rule.drops_first_space)
        thinking = self._form.thinking
        if thinking is None:
            return self._lark.finish(answer)

        endings = [f"{self._lark.until(thinking.closer)} {AFTER_THOUGHT} {self._answer(drops_first_space=False)}"]
        if self._form.calls:
            endings.append(f"{self._lark.until(self._form.calls.opener)} {self._calls}")
        thought = either(endings)
        if self._form.start is not Start.MAY_THINK:
            return self._lark.finish(thought)
        opener = self._lark.until(thinking.opener, before=regex(" ?" if self._rule.drops_first_space else ""))
        return self._lark.finish(f"{opener} {literal(thinking.opener_tail)} {thought} | {answer}")

    def _answer(self, drops_first_space: bool) -> str:
        lark = self._lark
        call_format = self._form.calls
        if call_format is None:
            return _constrained_text(lark, self._rule, drops_first_space)

        space = '" "?' if drops_first_space else ""
        if call_format.is_unmarked:
            calls = f"{space} ({lark.text(call_format.opener)})? {self._calls}"
        else:
            calls = f"{space} {lark.text(call_format.opener)} {self._calls}"
        if self._form.toolset.must_call:
            return either([calls])
        if self._rule.texts:
            return either([calls, _constrained_text(lark, self._rule, drops_first_space)])
        if call_format.is_unmarked:
            return either([calls, lark.terminal(f"{ANY_TEXT} & ~{STARTS_WITH_BRACE}")])
        return either([f"{lark.until(call_format.opener)} {self._calls}", lark.terminal(ANY_TEXT)])


def _constrained_text(lark: Lark, rule: Rule, drops_first_space: bool) -> str:
    space = '" "?' if drops_first_space else ""
    if rule.field == "json_schema":
        return f"{space} {lark.json(parse_schema(rule.texts[0]))}"
    if rule.field == "grammar":
        return f"{space} {lark.foreign(_as_lark(rule.texts[0]))}"

    text = lark.terminal(regex(rule.texts[0]) if rule.field == "regex" else " | ".join(map(json.dumps, rule.texts)))
    if not drops_first_space:
        return text
    # A text may follow the space that is dropped, and a text that starts with a space must.
    return lark.terminal(f'" " {text} | ({text} & ~{STARTS_WITH_SPACE})')


def _as_lark(grammar: str) -> str:
    try:
        return any_to_lark(grammar)
    except Exception as error:  # Its GBNF parser raises nothing narrower.
        raise InvalidArgumentError(
            f"the grammar is neither Lark with a start rule nor GBNF: {first_line(error)}"
        ) from None
