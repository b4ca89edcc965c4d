"""Real text on which to judge a model: the Python language reference, which every Python has."""

from pydoc_data.topics import topics

from tokenizers import Tokenizer

from lorakeet.loading.spec import ModelSpec

WINDOW_TOKENS = 512


def windows(spec: ModelSpec, count: int) -> list[list[int]]:
    """Returns the start of the text, as `count` runs of token ids."""
    words = " ".join(topics.values()).split()
    tokenizer = Tokenizer.from_file(str(spec.folder / "tokenizer.json"))
    ids = tokenizer.encode(" ".join(words)).ids
    wanted = count * WINDOW_TOKENS
    if wanted > len(ids):
        raise ValueError(f"the text has {len(ids)} tokens, which is fewer than {wanted}")
    return [ids[start : start + WINDOW_TOKENS] for start in range(0, wanted, WINDOW_TOKENS)]
