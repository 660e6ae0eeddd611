"""Removes the reasoning that some servers return as part of a reply's text."""

import re

_DELIMITERS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
}
_OPENING_TAG = re.compile("|".join(map(re.escape, _DELIMITERS)), re.IGNORECASE)
_CLOSING_TAG = re.compile("|".join(map(re.escape, _DELIMITERS.values())), re.IGNORECASE)
_STATUS_LABEL = re.compile(r"\W*+status\W{0,2}:", re.IGNORECASE)


def strip_reasoning(text: str, *, is_truncated: bool = False) -> str:
    """Return `text` without its leading reasoning. A tag that the answer only quotes is kept.

    The opening tag may be missing, since many chat templates put it in the prompt.
    """
    text = text.strip()
    opening, closing = _OPENING_TAG.match(text), _CLOSING_TAG.search(text)
    if closing is None:
        return "" if opening and is_truncated else text
    prefix = text[: closing.start()]
    last_line = prefix.rpartition("\n")[2]
    is_quoted = prefix.count("```") % 2 or last_line.count("`") % 2 or last_line.count('"') % 2
    is_answer = is_quoted or _OPENING_TAG.search(prefix) or _STATUS_LABEL.match(prefix)
    return text if is_answer and not opening else text[closing.end() :].strip()
