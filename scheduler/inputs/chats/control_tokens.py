"""The tokens that give a chat its structure, and so must never come from a user's text."""

import re
from collections.abc import Collection, Iterable
from contextlib import suppress

import tokenizers

from lorakeet.common.errors import InvalidArgumentError
from lorakeet.scheduler.text.vocabulary import Vocabulary

BARRED_NAME = re.compile(r"<[|\uff5c].+[|\uff5c]>")  # such as <|fim_prefix|>. DeepSeek's bars are full-width.
WORD_CHARACTER = re.compile(r"\w")
PUNCTUATION = re.compile(r"[^\w\s]")
RARE_CHARACTER = "\U00013000"  # an Egyptian hieroglyph


class Spellings:
    """Finds any of many strings in a text, in one pass and as a tokenizer finds its added tokens."""

    def __init__(self, spellings: Iterable[str]) -> None:
        # Whatever lies between two spellings is one unknown word, with the id 0.
        self._finder = tokenizers.Tokenizer(tokenizers.models.WordLevel({"": 0}, unk_token=""))
        self._finder.add_tokens([tokenizers.AddedToken(spelling, normalized=False) for spelling in spellings])

    def split(self, text: str) -> tuple[list[str], list[str]]:
        """Returns the runs of text around the spellings, and the spellings, of which there is one fewer."""
        encoding = self._finder.encode_batch([text], add_special_tokens=False)[0]  # A batch frees the GIL.
        runs = []
        found = []
        run_start = 0
        for id_, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if id_:
                runs.append(text[run_start:start])
                found.append(text[start:end])
                run_start = end
        runs.append(text[run_start:])
        return runs, found

    def find(self, text: str) -> list[str]:
        _, found = self.split(text)
        return found


class ControlTokens:
    """The control tokens of one vocabulary under one chat format.

    An added token is one if it is marked special, is among the `named`, has the shape <|name|>, or is markup that
    one of the `templates` spells, such as Qwen's <tool_call>. Added words, white space and other markup are text.
    """

    def __init__(self, vocabulary: Vocabulary, templates: Iterable[str], named: Collection[str]) -> None:
        added_tokens = vocabulary.backend.get_added_tokens_decoder().values()
        markup = Spellings(token.content for token in added_tokens if _is_markup(token.content))
        in_use = set(named)
        for template in templates:
            in_use.update(markup.find(template))

        self.by_spelling: dict[str, tokenizers.AddedToken] = {}
        for token in added_tokens:
            is_control = token.special or token.content in in_use or BARRED_NAME.fullmatch(token.content)
            if is_control and token.content.strip():
                self.by_spelling[token.content] = token
        self.spellings = Spellings(self.by_spelling)

        # A text that has none of these characters holds neither the start nor the end of any spelling.
        self.edges: set[str] = set()
        for spelling in map(str.strip, self.by_spelling):
            self.edges.update(spelling[0], spelling[-1])

        # The ids that no ordinary text may give. The unknown token is special too, but it stands for such text.
        self.ids = {vocabulary.token_id(spelling) for spelling in self.by_spelling}
        with suppress(InvalidArgumentError):
            self.ids.difference_update(vocabulary.encode(RARE_CHARACTER, special=False))


def _is_markup(spelling: str) -> bool:
    return bool(WORD_CHARACTER.search(spelling) and PUNCTUATION.search(spelling))
