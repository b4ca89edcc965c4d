"""The grammar of a reply in harmony's channels: perhaps a thought, and then an answer or one call."""

from lorakeet.scheduler.chat import harmony
from lorakeet.scheduler.chat.calls.formats import Syntax
from lorakeet.scheduler.decoding.call_grammars import one_call
from lorakeet.scheduler.decoding.lark import Lark, either
from lorakeet.scheduler.replies.form import ReplyForm, Start


def harmony_reply(lark: Lark, form: ReplyForm, text: str) -> str:
    """`text` is the expression that an answer must match."""
    endings = []
    if form.calls:
        endings += [one_call(lark, Syntax.HARMONY, name, form.toolset) for name in form.toolset.parameters]
    if not form.toolset.must_call:
        endings.append(f"{lark.text(f'{harmony.CHANNEL}final{harmony.MESSAGE}')} {text}")
    ending = lark.rule(either(endings))

    next_message = f"{lark.until(harmony.END)} {lark.text(f'{harmony.START}assistant')}"
    if form.start is Start.ANSWERING:  # The caller has begun the answer.
        return f"{next_message} {ending}" if form.toolset.must_call else text
    thought = f"{lark.text(harmony.CHANNEL + harmony.ANALYSIS + harmony.MESSAGE)} {next_message}"
    return f"({thought})? {ending}"
