"""Chat formats, rendered here and in the sandbox, against transformers."""

import asyncio
from contextlib import closing

import pytest

from lorakeet.common.errors import AdapterError, InvalidArgumentError
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.chat.format import MAX_ADAPTER_TEMPLATE, ChatFormat
from lorakeet.scheduler.chat.messages import read_chat
from lorakeet.scheduler.chat.rendering import ChatRenderer
from lorakeet.scheduler.workers.prompts import Prompts
from tests.support import tiny

BASE = ChatFormat(tiny.TEMPLATE, {"bos_token": "<s>", "eos_token": "</s>"})
OWN_TEMPLATE = "{{ bos_token }}{% for m in messages %}Q: {{ m.content }}{{ eos_token }}{% endfor %}A:"
MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "A fox?"}]


def render(messages, chat_format):
    chat = pb.Chat()
    for message in messages:
        chat.messages.add(role=message["role"]).parts.add(text=message["content"])
    with closing(Prompts(max_size=1000)) as prompts, closing(ChatRenderer(prompts)) as renderer:
        return asyncio.run(renderer.render(read_chat(chat, prompts.check_size), chat_format, in_parts=False))


def test_the_models_format_gives_transformers_text():
    expected = tiny.make_tokenizer().apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)
    assert render(MESSAGES, BASE) == expected


def test_an_adapters_format_gives_transformers_text():
    oracle = tiny.make_tokenizer()
    oracle.add_special_tokens({"eos_token": "<|done|>"})
    expected = oracle.apply_chat_template(MESSAGES, chat_template=OWN_TEMPLATE, tokenize=False)
    assert render(MESSAGES, BASE.for_adapter(OWN_TEMPLATE, {"eos_token": "<|done|>"})) == expected


def test_only_the_models_own_template_is_trusted():
    assert BASE.for_adapter(None, {"eos_token": "<|done|>"}).is_trusted
    assert BASE.for_adapter(tiny.TEMPLATE, {}).is_trusted
    assert not BASE.for_adapter(OWN_TEMPLATE, {}).is_trusted


def test_an_adapters_template_has_a_size_limit():
    with pytest.raises(AdapterError, match="past the limit"):
        BASE.for_adapter("x" * (MAX_ADAPTER_TEMPLATE + 1), {})


@pytest.mark.parametrize(
    ("messages", "chat_format", "cause"),
    [
        ([], BASE, "no messages"),
        (MESSAGES, ChatFormat(None, {}), "no chat template"),
        ([{"role": "", "content": "x"}], BASE, "needs a role"),
        ([{"role": "user", "content": "x" * 1000}], BASE, "--max-prompt"),
        (MESSAGES, ChatFormat("{{ raise_exception('no system role') }}", {}), "refused the messages: no system role"),
    ],
)
def test_a_chat_that_cannot_be_rendered_is_refused_by_cause(messages, chat_format, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        render(messages, chat_format)
