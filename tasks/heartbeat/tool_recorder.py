"""Records the tool calls of an LLM run, and replays those of the previous run."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from time import monotonic
from typing import Any

from ...models.brain.transcript import ToolRequest
from ...models.common.base import PulseError
from ...models.common.times import MINUTE, SECOND, format_duration
from ...models.heartbeat.auto_gate import RecordedCall, build_call_key, compute_hash
from ..tools.tool import Tool, ToolResult, execute_tool

REPLAY_TIMEOUT = 2 * MINUTE
"""The limit for all the calls of one replay."""
_TIMEOUT_MARGIN = 5 * SECOND


class ToolRecorder:
    def __init__(self, tools: Sequence[Tool]) -> None:
        self.calls: list[RecordedCall] = []
        self.failed_names: list[str] = []
        self._tools = {tool.name: tool for tool in tools}
        self._replayed: dict[str, ToolResult] = {}

    def wrap_tools(self) -> list[Tool]:
        """Return the tools for the LLM. The original timeout expires first, so that it is recorded too."""
        return [
            replace(tool, function=partial(self._call_tool, name), timeout=tool.timeout + _TIMEOUT_MARGIN)
            for name, tool in self._tools.items()
        ]

    def replay_calls(self, calls: Sequence[RecordedCall]) -> str:
        """Repeat `calls` in order, up to the first difference. Return that difference, or ""."""
        deadline = monotonic() + REPLAY_TIMEOUT.total_seconds()
        timeout_reason = f"the tool calls took longer than {format_duration(REPLAY_TIMEOUT)}"
        for call in calls:
            if (result := self._replayed.get(call.key)) is None:
                if (remaining := timedelta(seconds=deadline - monotonic())) <= timedelta():
                    return timeout_reason
                tool = self._tools[call.name]
                result = _execute_call(replace(tool, timeout=min(tool.timeout, remaining)), call.arguments)
                if result.failed:
                    return timeout_reason if monotonic() >= deadline else f"the tool {call.name} failed"
                self._replayed[call.key] = result
            if _hash_result(self._tools[call.name], call.arguments, result) != call.result_hash:
                return f"the result of {call.name} changed"
        return ""

    def _call_tool(self, name: str, /, **arguments: Any) -> str:
        # A tool may report a change only once, so the LLM receives the result that opened the gate.
        replayed = self._replayed.pop(build_call_key(name, arguments), None)
        result = replayed or _execute_call(self._tools[name], arguments)
        result_hash = _hash_result(self._tools[name], arguments, result)
        self.calls.append(RecordedCall(name=name, arguments=arguments, result_hash=result_hash))
        if result.failed:
            self.failed_names.append(name)
            raise PulseError(result.text)
        return result.text


def _hash_result(tool: Tool, arguments: dict[str, Any], result: ToolResult) -> str:
    normalize = None if result.failed else tool.normalize_result
    return compute_hash(normalize(result.text, arguments) if normalize else result.text)


def _execute_call(tool: Tool, arguments: dict[str, Any]) -> ToolResult:
    return execute_tool({tool.name: tool}, ToolRequest(id="", name=tool.name, input=arguments))
