"""Fits a prompt to a model's context size. What is omitted is counted in the prompt itself."""

import json
import re
import string
from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from ..common.text import format_count

TOOL_OUTPUT_HEADING = "Output of the tools that you called, which you need not call again"
OMISSION_MARKER = "[… omitted to fit the context …]"
MIN_SECTION_TOKENS = 60
"""A section with a smaller allocation is omitted, since little more than its heading would fit."""

_PROSE_WEIGHT = 64
_WEIGHT_BY_HEADING = {
    "The request": _PROSE_WEIGHT,
    "The user's": _PROSE_WEIGHT,
    "A message": _PROSE_WEIGHT,
    "There is no alert": 16,
    "Alerts": 16,
    "Output of the tools": 12,
    "Current output": 12,
    "The message that the user replies to": 12,
    "Evidence": 8,
    "Your latest notifications": 8,
    "Actions": 4,
    "The thread": 4,
    "The conversation": 4,
    "The check": 3,
}
"""The relative importance of a section of JSON lines, by the start of its heading. The default is 1."""
_OLDEST_FIRST_HEADING = re.compile(r"so far|latest last|oldest first|^Your notifications|^Output of the")
_SECTION_START = re.compile(r"(?:\A|\n\n)(?=## )")
_LETTERS, _DIGITS = string.ascii_letters.encode(), string.digits.encode()
_PUNCTUATION = string.punctuation.encode()


def estimate_tokens(text: str) -> int:
    """Estimate the token count without a tokenizer. It assumes a small vocabulary, as small models have."""
    data = text.encode(errors="replace")
    letters, digits, punctuation, spaces = (
        len(data) - len(data.translate(None, characters))
        for characters in (_LETTERS, _DIGITS, _PUNCTUATION, b" ")
    )
    others = len(data) - letters - digits - punctuation - spaces
    return ceil(0.3 * letters + 1.2 * digits + 0.8 * punctuation + 0.05 * spaces + 0.8 * others)


class _Section(NamedTuple):
    heading: str
    """Without `## `, and empty for the text before the first heading."""
    body: str

    @property
    def is_prose(self) -> bool:
        return not (self.body.startswith("{") or "\n{" in self.body)

    @property
    def weight(self) -> int:
        weights = (weight for start, weight in _WEIGHT_BY_HEADING.items() if self.heading.startswith(start))
        return _PROSE_WEIGHT if self.is_prose else next(weights, 1)

    @property
    def text(self) -> str:
        return f"## {self.heading}\n{self.body}" if self.heading else self.body


def fit_prompt(prompt: str, max_tokens: int) -> str:
    """Return `prompt` within `max_tokens` by `estimate_tokens`, shortening the least important text most.

    Sections, which start with `## `, share the tokens by weight. Prose is an instruction or a question, and
    has the highest weight. A section of JSON lines keeps its first lines, or its last if the oldest is first.
    """
    if estimate_tokens(prompt) <= max_tokens:
        return prompt
    sections, omitted = _split_sections(prompt), list[_Section]()
    while True:
        note = _format_omitted_sections(omitted)
        sizes = [estimate_tokens(section.text) + 2 for section in sections]
        weights = [section.weight for section in sections]
        allocations = _allocate_tokens(sizes, weights, max_tokens - estimate_tokens(note) - 2)
        too_small = [
            index for index, size in enumerate(sizes) if allocations[index] < min(size, MIN_SECTION_TOKENS)
        ]
        if not too_small or len(sections) == 1:
            break
        # Half of them in each round, so that the time does not grow with the square of their count.
        too_small.sort(key=lambda index: (-weights[index], index))
        dropped = set(too_small[len(too_small) // 2 :])
        omitted += (sections[index] for index in sorted(dropped))
        sections = [section for index, section in enumerate(sections) if index not in dropped]
    texts = [_fit_section(section, size - 2) for section, size in zip(sections, allocations, strict=True)]
    # A section of the highest weight is often the question, so the note does not follow it.
    return shorten_text("\n\n".join(filter(None, [note, *texts])), max_tokens)


def shorten_text(text: str, max_tokens: int) -> str:
    """Replace the middle of `text` with `OMISSION_MARKER`, if that is necessary to fit `max_tokens`."""
    result, length = text, len(text)
    while (size := estimate_tokens(result)) > max_tokens:
        length = min(int(length * max_tokens / size * 0.97), length - 1)
        if length < 1:
            return ""
        tail_length = length // 3
        result = f"{text[: length - tail_length]}{OMISSION_MARKER}{text[len(text) - tail_length :]}"
    return result


def _split_sections(prompt: str) -> list[_Section]:
    first, *rest = _SECTION_START.split(prompt)
    sections = [_Section("", first)] if first else []
    for text in rest:
        heading, _, body = text.removeprefix("## ").partition("\n")
        section = _Section(heading, body)
        if sections and section.is_prose and sections[-1].is_prose and sections[-1].heading:
            previous = sections.pop()  # a heading within the user's own Markdown
            section = _Section(previous.heading, f"{previous.body}\n\n{text}")
        sections.append(section)
    return sections


def _allocate_tokens(sizes: Sequence[int], weights: Sequence[int], total: int) -> list[int]:
    """Divide `total` by weighted max-min fairness: what one item does not need goes to the others."""
    allocations, weight_sum = [0] * len(sizes), sum(weights)
    for index in sorted(range(len(sizes)), key=lambda index: sizes[index] / weights[index]):
        allocations[index] = min(sizes[index], max(total, 0) * weights[index] // weight_sum)
        total -= allocations[index]
        weight_sum -= weights[index]
    return allocations


def _fit_section(section: _Section, max_tokens: int) -> str:
    if estimate_tokens(section.text) <= max_tokens:
        return section.text
    available = max_tokens - estimate_tokens(section._replace(body="").text)
    if section.is_prose:
        return section._replace(body=shorten_text(section.body, available)).text
    step = -1 if _OLDEST_FIRST_HEADING.search(section.heading) else 1
    lines = section.body.split("\n")[::step]
    available -= estimate_tokens(_format_omitted_lines(len(lines))) + 1
    sizes = [estimate_tokens(line) + 1 for line in lines]
    # One long line may not displace all the others, and many lines may not reduce each other to fragments.
    line_limit = max(
        *_allocate_tokens(sizes, [1] * len(lines), available), available // 3, MIN_SECTION_TOKENS
    )
    kept: list[str] = []
    for line, size in zip(lines, sizes, strict=True):
        if kept and available < min(size, MIN_SECTION_TOKENS):
            break
        kept.append(shorten_text(line, min(line_limit, available) - 1))
        available -= estimate_tokens(kept[-1]) + 1
    if omitted_count := len(lines) - len(kept):
        kept.append(_format_omitted_lines(omitted_count))
    return section._replace(body="\n".join(kept[::step])).text


def _format_omitted_lines(line_count: int) -> str:
    return json.dumps({"omitted_to_fit_the_context": format_count(line_count, "line")})


def _format_omitted_sections(sections: Sequence[_Section]) -> str:
    if not sections:
        return ""
    names = [section.heading.partition(",")[0][:40] for section in sections[:4]]
    record = {"omitted_to_fit_the_context": format_count(len(sections), "section"), "such_as": names}
    return json.dumps(record, ensure_ascii=False)
