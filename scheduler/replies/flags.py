"""Tells a marker's token from the same characters in ordinary tokens, which a model writes when it quotes a user.

In a reply's text, the token's first character is swapped for half of a surrogate pair, which no bytes decode to.
"""

from lorakeet.scheduler.replies.form import ReplyForm

FIRST_FLAG = 0xD800
FLAGS = 0x800
UNFLAGGED = {FIRST_FLAG + code: code for code in range(FLAGS)}


def flagged_markers(form: ReplyForm) -> dict[str, str]:
    """Returns how each of the form's markers looks in the text."""
    looks = {}
    for marker in form.markers:
        code = ord(marker[0])
        is_flagged = marker in form.marker_ids and code < FLAGS
        looks[marker] = chr(FIRST_FLAG + code) + marker[1:] if is_flagged else marker
    return looks


def unflagged(text: str) -> str:
    return text.translate(UNFLAGGED)
