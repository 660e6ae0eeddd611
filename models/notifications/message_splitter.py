"""Splits a message into parts that fit a service's size limits, without losing text."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from .notification import Message, MessageSection

MAX_TITLE_LENGTH = 120
MAX_FOOTER_LENGTH = 500


@dataclass(frozen=True)
class MessageLimits:
    """Limits on the sections of one post. They must leave capacity for a title and a footer."""

    measure_size: Callable[[str], int]
    """Returns the size of a text after escaping, which is at least its length."""
    max_field_size: int
    """The maximum size of one heading, text or quote."""
    max_total_size: int
    max_fields: int


class _Chunk(NamedTuple):
    section_number: int
    field: str
    text: str


def count_utf16_units(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2


def split_into_parts(message: Message, limits: MessageLimits) -> list[Message]:
    """Split `message`. The first part has the severity, and the last the footer, URL and buttons."""
    title, footer, sections = message.title, message.footer, list(message.sections)
    if limits.measure_size(title) > MAX_TITLE_LENGTH:
        sections.insert(0, MessageSection.model_construct(text=title))
        title = next(_split_text(title, MAX_TITLE_LENGTH - 1, limits.measure_size)).rstrip() + "…"
    if limits.measure_size(footer) > MAX_FOOTER_LENGTH:
        sections.append(MessageSection.model_construct(text=footer))
        footer = ""
    posts = _pack_chunks(sections, limits)
    # Skip validation: masking secrets in a fragment could change its size.
    return [
        Message.model_construct(
            title=title if len(posts) == 1 else f"{title} ({number}/{len(posts)})",
            severity=message.severity if number == 1 else None,
            sections=tuple(_join_chunks(chunks)),
            footer=footer if number == len(posts) else "",
            url=message.url if number == len(posts) else "",
            buttons=message.buttons if number == len(posts) else (),
        )
        for number, chunks in enumerate(posts, 1)
    ]


def _pack_chunks(sections: list[MessageSection], limits: MessageLimits) -> list[list[_Chunk]]:
    posts: list[list[_Chunk]] = [[]]
    used_size = 0
    for chunk in _iter_chunks(sections, limits):
        size = limits.measure_size(chunk.text)
        if used_size + size > limits.max_total_size or len(posts[-1]) == limits.max_fields:
            posts.append([])
            used_size = 0
        posts[-1].append(chunk)
        used_size += size
    return posts


def _iter_chunks(sections: list[MessageSection], limits: MessageLimits) -> Iterator[_Chunk]:
    number = 0
    for section in sections:
        number += 1
        for field in ("heading", "text", "quote"):
            texts = _split_text(getattr(section, field), limits.max_field_size, limits.measure_size)
            for index, text in enumerate(texts):
                number += bool(index)  # the remainder of a field continues in a new section
                if text.strip():
                    yield _Chunk(number, field, text)


def _join_chunks(chunks: list[_Chunk]) -> Iterator[MessageSection]:
    for _, group in groupby(chunks, key=lambda chunk: chunk.section_number):
        yield MessageSection().model_copy(update={chunk.field: chunk.text for chunk in group})


def _split_text(text: str, max_size: int, measure_size: Callable[[str], int]) -> Iterator[str]:
    """Split `text` at a line or word boundary, unless that would leave over half of `max_size` unused."""
    start = 0
    while start < len(text):
        window = text[start : start + max_size]
        end = bisect_right(range(1, len(window) + 1), max_size, key=lambda stop: measure_size(window[:stop]))
        if start + end < len(text):
            end = window.rfind("\n", end // 2, end) + 1 or window.rfind(" ", end // 2, end) + 1 or end
        yield window[:end]
        start += end
