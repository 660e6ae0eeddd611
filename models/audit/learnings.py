"""Finds learnings that repeat or contradict each other, by comparing their subjects and instructions."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from ..common.masking import mask_secrets
from ..common.text import truncate_text
from ..common.times import parse_time_of_day
from .markdown_parser import strip_non_prose
from .report import AuditFinding, AuditTopic

_STANCES = {
    word: stance
    for stance, words in {
        "skip": "skip skipped skipping ignore ignored drop dropped hide hidden omit exclude excluded noise "
        "unimportant irrelevant",
        "dispatch": "dispatch dispatched delegate delegated",
        "prep": "prep prepped",
        "yours": "yours mine",
        "show": "show shown include included keep kept surface mention important urgent matter matters flag",
    }.items()
    for word in words.split()
}
_NEGATIONS = {"not", "no", "never", "cannot", "dont", "avoid", "stop"}
_STOP_WORDS = (
    "a an the any all every always please is are be it its them they as in into to under of from by for and "
    "do does should must can will put go goes sort treat mark classify belong belongs my me i that this at on"
)
_SYNONYMS = {"email": "mail", "message": "mail"}
_TIME_OF_DAY = re.compile(r"\d{1,2}(?:[:.]\d\d)?\s?[ap]\.?m\b\.?|\d{1,2}:\d\d(?::\d\d)?|noon\b|midnight\b")
_WORD = re.compile(rf"{_TIME_OF_DAY.pattern}|\w+(?:[@.'-]\w+)*")
_BULLET = re.compile(r"\s*(?:[-*+]|\d+[.)])\s+")
_DATE_PREFIX = re.compile(r"^(?:\[.\]\s*)?(?:[\[(*]*\d{4}-\d\d-\d\d[\])*]*\s*[:—-]?\s*)?")


class Learning(NamedTuple):
    note: str
    line: int
    text: str


class _Statement(NamedTuple):
    subject: frozenset[str]
    stances: frozenset[str]
    is_negated: bool
    times: tuple[str, ...]


def parse_learnings(note: str, text: str) -> list[Learning]:
    """Return each list item with its wrapped lines, and each other line. Skip headings, comments and code."""
    learnings: list[Learning] = []
    in_item = False
    for line_number, line in enumerate(strip_non_prose(text).splitlines(), 1):
        bullet = _BULLET.match(line)
        if not line.strip() or re.match(r"\s*#+\s", line):
            in_item = False
        elif in_item and not bullet:
            joined = truncate_text(f"{learnings[-1].text} {line.strip()}", 2000)
            learnings[-1] = learnings[-1]._replace(text=joined)
        else:
            content = line[bullet.end() if bullet else 0 :].strip()
            learnings.append(Learning(note, line_number, _DATE_PREFIX.sub("", content)))
            in_item = bool(bullet)
    return learnings


def find_conflicts(learnings: Iterable[Learning]) -> Iterator[AuditFinding]:
    """Compare each learning only with the first of each statement on its subject, for linear run time."""
    seen: dict[frozenset[str], dict[_Statement, Learning]] = {}
    for learning in learnings:
        statement = _parse_statement(learning.text)
        if not statement.subject:
            continue
        earlier = seen.setdefault(statement.subject, {})
        if statement in earlier:
            yield _build_finding(learning, "repeats", earlier[statement], "Delete one of them.")
        elif other := next((known for known in earlier if _is_contradiction(statement, known)), None):
            yield _build_finding(learning, "contradicts", earlier[other], "Keep the one that is true.")
        earlier.setdefault(statement, learning)


def _parse_statement(text: str) -> _Statement:
    normalized = re.sub(r"n['\u2019]t\b", " not", text.casefold().replace("can't", "cannot"))
    words: list[str] = _WORD.findall(normalized)
    times = [word for word in words if _TIME_OF_DAY.fullmatch(word)]
    stances = {_STANCES[word] for word in words if word in _STANCES}
    ignored = {*_STOP_WORDS.split(), *_NEGATIONS, *_STANCES, *times}
    singulars = (word.removesuffix("s") for word in words if word not in ignored)
    return _Statement(
        subject=frozenset(_SYNONYMS.get(word, word) for word in singulars),
        stances=frozenset(stances - {"show"} or stances),
        is_negated=sum(word in _NEGATIONS for word in words) % 2 == 1,
        times=tuple(map(_normalize_time, times)),
    )


def _normalize_time(text: str) -> str:
    """Return the same string for `9am` and `09:00`."""
    with suppress(ValueError):
        return parse_time_of_day(text).isoformat()
    return text


def _is_contradiction(first: _Statement, second: _Statement) -> bool:
    if first.times != second.times:  # a fact has one time, but a rule can apply to several
        is_rule = any((first.stances, second.stances, first.is_negated, second.is_negated))
        return bool(first.times and second.times) and not is_rule
    if first.stances == second.stances:
        return first.is_negated != second.is_negated
    if first.is_negated or second.is_negated or len(first.stances) != 1 or len(second.stances) != 1:
        return False
    stances = first.stances | second.stances
    return "show" not in stances or "skip" in stances


def _build_finding(learning: Learning, verb: str, other: Learning, proposal: str) -> AuditFinding:
    location = f"line {other.line}" + ("" if other.note == learning.note else f" of {other.note}")
    quote, other_quote = (truncate_text(mask_secrets(item.text), 120) for item in (learning, other))
    return AuditFinding(
        topic=AuditTopic.LEARNINGS,
        subject=learning.note,
        fingerprint=f"{quote}/{other_quote}",
        text=f'Line {learning.line}, "{quote}", {verb} {location}, "{other_quote}".',
        proposal=proposal,
    )
