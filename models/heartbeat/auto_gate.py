"""What `auto_gate` stores about an LLM run, and the rules that compare it with the present."""

import json
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from ..common.base import Model
from ..common.text import truncate_text

MAX_NAMES_LENGTH = 200


class RecordedCall(Model):
    """A tool call of the LLM."""

    name: str
    arguments: dict[str, Any]
    result_hash: str
    """The hash of the result that the LLM received, after masking, truncation and normalization."""

    @property
    def key(self) -> str:
        return build_call_key(self.name, self.arguments)


class InputHashes(Model):
    """The hashes of a run's inputs, except the time, its earlier notifications and its tool results."""

    prompt: str
    model: str
    tools: dict[str, str]
    checks: dict[str, str]

    def describe_change(self, previous: InputHashes) -> str:
        """Return the first difference from `previous`, or "" if there is none."""
        if self.prompt != previous.prompt:
            return "the prompt changed"
        if self.model != previous.model:
            return "the LLM's settings changed"
        if names := _format_changed_names(self.tools, previous.tools):
            return f"the definition of {names} changed"
        if names := _format_changed_names(self.checks, previous.checks):
            return f"the state of {names} changed"
        return ""


class GateRecord(Model):
    """The inputs on which the last LLM run based its reply."""

    hashes: InputHashes
    calls: tuple[RecordedCall, ...] = ()
    notification_ids: tuple[int, ...] = ()
    """The notifications that the run queued, or that its prompt listed as sent."""
    invalid_reason: str = ""
    """Why the run cannot justify a skip. Empty if it can."""


def compute_hash(value: object) -> str:
    return sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def build_call_key(name: str, arguments: Mapping[str, Any]) -> str:
    return json.dumps([name, arguments], sort_keys=True)


def _format_changed_names(current: Mapping[str, str], previous: Mapping[str, str]) -> str:
    names = sorted(name for name in current.keys() | previous if current.get(name) != previous.get(name))
    return truncate_text(", ".join(names), MAX_NAMES_LENGTH)
