"""Parses `STATUS`, `REASON` and `CONTENT` from an LLM reply. A reply that can't be parsed is sent as is."""

import json
import re
from dataclasses import dataclass, field
from enum import StrEnum
from textwrap import dedent
from typing import NamedTuple, cast

from ..brain.reasoning import strip_reasoning


class ReplyStatus(StrEnum):
    OK = "HEARTBEAT_OK"
    YES = "CHAT_YES"


class HeartbeatReply(NamedTuple):
    status: ReplyStatus | None
    """None if the reply did not follow the protocol."""
    text: str = ""
    """The notification's text. Empty if there is nothing to send."""
    reason: str = ""


_FIELDS = ("status", "reason", "content")
_FIELD_PATTERN = "|".join(_FIELDS)
_STATUS_PATTERN = r"heartbeat[\\_ -]{0,2}ok|chat[\\_ -]{0,2}yes"
_LABEL = re.compile(
    rf"(?:[\s#>+•-]|\d[.)]|\*\s)*+(?P<mark>[*_`]*+)(?P<name>{_FIELD_PATTERN})"
    r"(?P<closed>[*_`]*+)\s*+(?:[:\uff1a=](?P<value>.*))?",
    re.IGNORECASE,
)
_NEXT_LABEL = re.compile(r"(?<=[\s|])[*_`]{0,2}(?:REASON|CONTENT)[*_`]{0,2}:")
_STATUS_VALUE = re.compile(rf"[\W_]*+(?P<word>{_STATUS_PATTERN})(?![^\W_])(?P<rest>.*)", re.IGNORECASE)
_STATUS_COMMENT = re.compile(r"[*_`\s]*+(?:[-\u2013\u2014]++(?P<dashed>.*)|\((?P<bracketed>[^()]*)\)\W*)")
_FENCE = re.compile(r"\s*(?:`{3,}|~{3,})[\w-]*\s*")
_TRAILING_OK = re.compile(r"(?<=[.!?])\s[*_`\s]{0,9}HEARTBEAT_OK[*_`.\s]{0,9}\Z")


def parse_reply(reply: str) -> HeartbeatReply:
    """Parse `reply`. Only a status in a valid position suppresses it, never a mention of one in prose."""
    full_text = "\n".join(strip_reasoning(reply.removeprefix("\ufeff")).splitlines())
    text = _strip_code_fence(full_text)
    if parsed := _parse_json_reply(text):
        return parsed
    parser = _ReplyParser()
    for line in text.split("\n"):
        parser.parse_line(line)
    return parser.build_reply(text) or HeartbeatReply(None, _strip_ok_token(text))


@dataclass
class _ReplyParser:
    """Groups the lines of a reply by field."""

    statuses: set[ReplyStatus | None] = field(default_factory=set[ReplyStatus | None])
    """Every status in the reply. None represents an unknown status."""
    leading: list[str] = field(default_factory=list[str])
    reason: list[str] = field(default_factory=list[str])
    content: list[str] = field(default_factory=list[str])
    trailing: list[str] = field(default_factory=list[str])
    labels: set[str] = field(default_factory=set[str])
    current_field: str = ""
    is_fenced: bool = False
    """Whether the fields are inside a code block."""

    def parse_line(self, line: str) -> None:
        if (label := _parse_label(line)) and self._is_field_start(*label):
            self._parse_fields(*label)
        elif self.current_field == "content":
            self.content.append(line)
        elif _FENCE.fullmatch(line):
            self.is_fenced, self.current_field = not self.is_fenced, ""
        elif self.current_field == "status" and line.strip():
            self._parse_fields("status", line)
        elif status := _match_bare_status(line):
            self.statuses.add(status)
            self.current_field = ""
        elif self.current_field == "reason" and (line.strip() or not self.reason):
            self._parse_field("reason", line)  # the reason ends with its paragraph
        elif self.current_field != "status":
            self.current_field = ""
            (self.trailing if self.statuses or self.labels else self.leading).append(line)

    def build_reply(self, full_text: str) -> HeartbeatReply | None:
        """Return the parsed reply, or None if it does not follow the protocol."""
        reason, content = _join_lines(self.reason), self._get_content()
        if None in self.statuses or not self.statuses:
            return None
        leading, trailing = _join_lines(self.leading), _join_lines(self.trailing)
        if ReplyStatus.YES in self.statuses:
            fallback = _join_paragraphs(reason or leading, trailing)
            return HeartbeatReply(ReplyStatus.YES, content or fallback, reason)
        if ReplyStatus.YES in map(_find_status, self.content):
            return HeartbeatReply(None, full_text)  # contradictory statuses
        if not self.labels and leading:
            return None
        # Text before a status with a reason is the LLM's reasoning. Any other text may be a finding.
        if any(map(str.isalnum, "".join(self.trailing if reason else self.leading + self.trailing))):
            return HeartbeatReply(None, _join_paragraphs(leading, trailing), reason)
        return HeartbeatReply(ReplyStatus.OK, "", _join_paragraphs(reason, content))

    def _is_field_start(self, name: str, value: str) -> bool:
        """Return whether a label starts a field. The content itself may have lines such as "Status: down"."""
        if self.current_field != "content":
            return True
        if name.lower() == "status":
            return not self.statuses and _match_bare_status(value) is not None
        return name == "REASON" and "reason" not in self.labels

    def _parse_fields(self, name: str, value: str) -> None:
        """Parse the field `name`, and any further fields on the same line."""
        while name.lower() != "content" and (next_label := _NEXT_LABEL.search(value)):
            label = _parse_label(value[next_label.start() :])
            if not label or label[0].lower() in (name.lower(), *self.labels):
                break
            self._parse_field(name.lower(), value[: next_label.start()].rstrip(" |,;"))
            name, value = label
        self._parse_field(name.lower(), value)

    def _parse_field(self, name: str, value: str) -> None:
        self.labels.add(name)
        self.current_field = name
        if name == "content":
            self.content.append(value)
        elif name == "reason":
            self.reason += [value] if value.strip() else []
        elif value.strip():
            status, comment = _parse_status(value)
            self.statuses.add(status)
            self.reason += [comment] if comment else []
            self.current_field = ""

    def _get_content(self) -> str:
        fences = [index for index, line in enumerate(self.content) if _FENCE.fullmatch(line)]
        end = fences[-1] if self.is_fenced and len(fences) % 2 else None  # drop the closing fence
        return _strip_code_fence(_join_lines(self.content[:end]))


def _parse_label(line: str) -> tuple[str, str] | None:
    """Return the field name at the start of `line`, in its original case, and the rest of the line."""
    if not (match := _LABEL.fullmatch(line.rstrip())):
        return None
    value, mark = (match["value"] or "").strip(), match["mark"]
    if mark and not match["closed"]:  # **STATUS:** value, or **STATUS: value**
        value = value.removeprefix(mark) if value.startswith(mark) else value.removesuffix(mark)
    return match["name"], value.strip()


def _match_bare_status(text: str) -> ReplyStatus | None:
    normalized = re.sub(r"[\W_]", "", text).upper()
    return next((status for status in ReplyStatus if status.replace("_", "") == normalized), None)


def _parse_status(value: str) -> tuple[ReplyStatus | None, str]:
    """Return the status in `value` and any comment after it. "HEARTBEAT_OK, but…" is not a status."""
    if status := _match_bare_status(value):
        return status, ""
    match = _STATUS_VALUE.fullmatch(value)
    if match and (comment := _STATUS_COMMENT.fullmatch(match["rest"])):
        return _match_bare_status(match["word"]), (comment["dashed"] or comment["bracketed"] or "").strip()
    return None, ""


def _find_status(line: str) -> ReplyStatus | None:
    label = _parse_label(line)
    return _parse_status(label[1] if label else line)[0]


def _parse_json_reply(text: str) -> HeartbeatReply | None:
    try:
        document = json.loads(text)
    except ValueError, RecursionError:
        return None
    if not isinstance(document, dict):
        return None
    values = {key.lower(): value or "" for key, value in cast(dict[str, object], document).items()}
    if values.keys() - _FIELDS or not all(isinstance(value, str) for value in values.values()):
        return None
    status, reason, content = (str(values.get(name, "")).strip() for name in _FIELDS)
    if (parsed_status := _match_bare_status(status)) is ReplyStatus.OK:
        return HeartbeatReply(parsed_status, "", _join_paragraphs(reason, content))
    return parsed_status and HeartbeatReply(parsed_status, content or reason, reason)


def _strip_ok_token(text: str) -> str:
    """Remove a standalone trailing `HEARTBEAT_OK`, unless a colon introduces it as a quotation."""
    body, _, last = text.rpartition("\n")
    if _match_bare_status(last) is ReplyStatus.OK and not body.rstrip().endswith(":"):
        return body.strip()
    return _TRAILING_OK.sub("", text).strip()


def _strip_code_fence(text: str) -> str:
    lines = text.split("\n")
    fences = [index for index, line in enumerate(lines) if _FENCE.fullmatch(line)]
    is_wrapped = fences == [0, len(lines) - 1]
    return dedent("\n".join(lines[1:-1])).strip() if is_wrapped else text


def _join_lines(lines: list[str]) -> str:
    """Join `lines`, and dedent the continuation lines, which LLMs often align with the first."""
    return "\n".join([*lines[:1], dedent("\n".join(lines[1:]))]).strip()


def _join_paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
