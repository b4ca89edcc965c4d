"""Special tokens and truncation, against transformers."""

import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from lorakeet.common.errors import InvalidArgumentError
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.chat.format import ChatFormat
from lorakeet.scheduler.text.tokenizer import Tokenizer
from lorakeet.scheduler.text.vocabulary import Vocabulary
from tests.support import tiny
from tests.support.tool_chats import QUESTION, prompt

BACKEND = tiny.make_tokenizer().backend_tokenizer
BACKEND.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 1), ("</s>", 2)])
SERVED = Tokenizer(Vocabulary(tokenizers.Tokenizer.from_str(BACKEND.to_str())), frozenset(), ChatFormat("<s>hi", {}))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("length", [3, 9, 500])
def test_a_text_is_cut_as_transformers_cuts_it(door, side, special, length):
    oracle = PreTrainedTokenizerFast(tokenizer_object=BACKEND, truncation_side=side)
    expected = oracle.encode(tiny.CORPUS, add_special_tokens=special, truncation=True, max_length=length)
    truncation = pb.Truncation(max_tokens=length, keep_start=side == "right")
    assert door.ids(pb.Prompt(text=tiny.CORPUS, add_special_tokens=special, truncation=truncation), SERVED) == expected


def test_a_prompt_that_is_cut_may_be_far_longer_than_the_context(door):
    truncation = pb.Truncation(max_tokens=4)
    assert len(door.open(pb.Prompt(text=tiny.CORPUS * 500, truncation=truncation), SERVED, context=8)) == 4
    tokens = pb.TokenIds(ids=range(100))
    assert door.open(pb.Prompt(tokens=tokens, truncation=truncation), SERVED, context=8) == [96, 97, 98, 99]


def test_a_chat_gets_special_tokens_only_if_it_asks(door):
    message = prompt([QUESTION])
    as_written = door.ids(message, SERVED)
    message.add_special_tokens = True
    assert door.ids(message, SERVED) == [1, *as_written, 2]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (pb.Prompt(text="a", truncation=pb.Truncation()), "at least 1"),
        (pb.Prompt(text="a", truncation=pb.Truncation(max_tokens=1)), "adds 2 tokens"),
        (pb.Prompt(tokens=pb.TokenIds(ids=[5]), add_special_tokens=True), "not with tokens"),
        (pb.Prompt(embeddings=pb.Tensor(), truncation=pb.Truncation(max_tokens=1)), "cannot be truncated"),
    ],
)
def test_what_cannot_be_done_is_refused(door, message, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        door.open(message, SERVED, context=8)
