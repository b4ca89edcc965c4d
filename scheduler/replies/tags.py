"""Finds tags in a text that is still growing."""

from collections.abc import Iterable


def length_before(text: str, tags: Iterable[str]) -> int:
    """Returns where the first tag starts, or an ending that could grow into one."""
    length = len(text)
    for tag in tags:
        start = text.find(tag[0], 0, length)
        while start >= 0 and not tag.startswith(text[start : start + len(tag)]):
            start = text.find(tag[0], start + 1, length)
        if start >= 0:
            length = start
    return length
