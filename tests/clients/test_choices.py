"""Which tokens a choice lists and where it puts them, from the server's responder to OpenAI's fields."""

from types import SimpleNamespace

import pytest
import tokenizers

from lorakeet.clients.gateway.choices import ChatChoice, TextChoice
from lorakeet.clients.gateway.display import Display, ShownPrompt
from lorakeet.clients.gateway.offsets import prompt_offsets
from lorakeet.protos import inference_pb2 as pb
from lorakeet.scheduler.policy.request import End
from lorakeet.scheduler.services.responses import Responder
from lorakeet.scheduler.text.vocabulary import Vocabulary

PIECES = ["<s>", "</s>", "▁", "▁Go", "▁on", "▁King", "▁of", "▁the", "▁a", "<0xC3>", "<0xA9>", *"thea"]
SCORE = SimpleNamespace(logprob=-1.0, top_ids=[], top_logprobs=[])


def make_vocabulary():
    backend = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in PIECES]))
    steps = tokenizers.decoders
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    backend.add_special_tokens(["<s>", "</s>"])
    return Vocabulary(backend)


def answer(choice, reply, prompt="", stop=(), chat=None):
    """Feeds the choice one message for each token. Returns it whole, once its chunks are seen to add up to that."""
    prompt_ids = [PIECES.index(piece) for piece in prompt.split()]
    outputs = [SimpleNamespace(tokens=[], scores=[], prompt_scores=[SCORE], end=None) for _ in prompt_ids[1:]]
    for piece in reply.split():
        outputs.append(SimpleNamespace(tokens=[PIECES.index(piece)], scores=[SCORE], prompt_scores=[], end=None))
    outputs[-1].end = End.STOP if reply.endswith("</s>") else End.LENGTH

    message = pb.GenerateRequest(prompt=pb.Prompt(chat=chat), stopping=pb.Stopping(stop=stop), logprobs=0)
    request = SimpleNamespace(
        prompt=prompt_ids,
        prompt_length=len(prompt_ids),
        sampling=SimpleNamespace(min_tokens=0, stop_token_ids=frozenset()),
        progress=SimpleNamespace(cached_tokens=0, scored=0),
    )
    responder = Responder(message, request, make_vocabulary(), digests=())
    chunks = []
    while not responder.finished:
        chunks += [choice.add(response) for response in responder.messages([outputs.pop(0)])]

    whole = choice.whole()
    for name, values in whole["logprobs"].items():
        assert [value for chunk in chunks for value in chunk["logprobs"][name]] == values
    return whole


@pytest.mark.parametrize(
    ("reply", "stop", "content", "listed"),
    [
        ("▁King ▁of ▁the", [" of the"], "King", [b" King"]),
        ("▁King ▁of ▁the", ["f the"], "King o", [b" King", b" of"]),
        ("▁King ▁of", ["ng"], "Ki", [b" King"]),
        ("▁King ▁of ▁a </s>", [" of the"], "King of a", [b" King", b" of", b" a"]),
        ("▁ t <s> h </s>", [], "th", [b"t", b"h"]),
        ("t <0xC3> <0xA9> h", ["h"], "té", [b"t", b"\xc3", b"\xa9"]),
        ("t <0xC3> <0xA9> h", ["éh"], "t", [b"t"]),
        ("t <0xC3> h", ["h"], "t\ufffd", [b"t", b"\xc3"]),
        ("t <0xC3>", [], "t\ufffd", [b"t", b"\xc3"]),
    ],
)
def test_a_chat_lists_the_tokens_that_gave_its_content(reply, stop, content, listed):
    choice = ChatChoice(0, Display(logprobs=0, has_stop_strings=bool(stop)), ShownPrompt())
    whole = answer(choice, reply, stop=stop, chat=pb.Chat())
    assert whole["message"]["content"] == content
    assert [bytes(entry["bytes"]) for entry in whole["logprobs"]["content"]] == listed


def test_a_continued_message_keeps_its_space():
    choice = ChatChoice(0, Display(logprobs=0), ShownPrompt())
    whole = answer(choice, "▁King", chat=pb.Chat(continue_final_message=True))
    assert whole["message"]["content"] == " King"


@pytest.mark.parametrize(
    ("reply", "stop", "text", "offsets"),
    [
        ("", [], "", []),
        ("▁King <s> ▁of </s>", [], " King of", [0, 5, 5, 8]),
        ("▁King ▁of ▁the", [" of the"], " King", [0, 5, 5]),
        ("<0xC3> <0xA9> t", [], "ét", [0, 0, 1]),
    ],
)
def test_a_completions_offsets_are_places_in_its_text(reply, stop, text, offsets):
    choice = TextChoice(0, Display(logprobs=0, echo=True), ShownPrompt((0, 3, 4), "Go on", first_token=b"<s>"))
    whole = answer(choice, reply, prompt="<s> ▁Go ▁on", stop=stop)
    assert whole["text"] == "Go on" + text
    assert whole["logprobs"]["text_offset"] == [0, 0, 2, *(len("Go on") + offset for offset in offsets)]


@pytest.mark.parametrize(
    ("text", "tokens", "offsets"),
    [
        ("<s>Go", [b"<s>", b"<s>", b" Go"], [0, 0, 3]),
        (" Go", [b"<s>", b" ", b" Go"], [0, 0, 0]),
        ("a b</s>1", [b" a", b" b", b"</s>", b" ", b"1"], [0, 1, 3, 7, 7]),
        ("Go on", [b"Go", b" on", b"</s>"], [0, 2, 5]),
        ("aéb", [b"a\xc3", b"\xa9", b"b"], [0, 1, 2]),
        ("a\ufffdb", [b"a", b"\xc3", b"b"], [0, 1, 2]),
        ("a e\u0301 b", [b"a", " é".encode(), b" b"], [0, 1, 4]),
        ("a<|end|>\n\nb", [b"a", b"<|end|>", b"b"], [0, 1, 10]),
    ],
)
def test_a_prompts_tokens_are_found_in_its_text(text, tokens, offsets):
    assert prompt_offsets(text, tokens) == offsets
