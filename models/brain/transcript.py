"""The input and the reply of an LLM call, in a form that belongs to no API."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..common.base import Model
from .calls import TokenUsage
from .errors import ModelCallError, ModelErrorReason

TRUNCATED_STOP_REASONS = ("max_tokens", "model_context_window_exceeded")

Turn = dict[str, Any]
"""One message of a conversation, in the format of the model's API."""
ToolDefinition = dict[str, Any]
"""The `name`, `description` and `input_schema` of a tool."""


class ToolRequest(Model):
    id: str
    name: str
    input: Any


class AssistantMessage(Model):
    text: str
    tool_requests: tuple[ToolRequest, ...]
    stop_reason: str
    """In the terms of the Messages API, whichever API responded."""
    model: str
    """The model that responded. Behind a proxy, it may differ from the requested one."""
    tokens: TokenUsage | None
    """None if the server reported no usage."""
    turn: Turn
    """The reply as it must be sent back: thinking blocks are signed, and may not be edited."""

    def get_error(self, key_path: str = "brain") -> ModelCallError | None:
        """Return an error if this reply is unusable. `key_path` is the model's table."""
        if self.stop_reason == "refusal":
            return ModelCallError(ModelErrorReason.REFUSED, "the LLM refused to answer")
        if self.stop_reason == "schema_enforcement_failed":
            return ModelCallError(ModelErrorReason.ERROR, "the LLM's reply was malformed")
        if self.text or self.needs_next_turn:
            return None
        if self.stop_reason == "max_tokens":
            return ModelCallError(ModelErrorReason.EMPTY, f"no answer within {key_path}.max_tokens; raise it")
        return ModelCallError(ModelErrorReason.EMPTY, "the LLM's reply was empty")

    @property
    def is_truncated(self) -> bool:
        return self.stop_reason in TRUNCATED_STOP_REASONS

    @property
    def needs_next_turn(self) -> bool:
        # The stop reason is not enough: some compatible servers return `end_turn` with a tool call.
        return self.stop_reason == "pause_turn" or (bool(self.tool_requests) and not self.is_truncated)


class ToolOutput(NamedTuple):
    request: ToolRequest
    text: str
    failed: bool


class Exchange(NamedTuple):
    """A reply that did not end the conversation, and the output of each tool that it requested."""

    reply: AssistantMessage
    outputs: Sequence[ToolOutput]


@dataclass(frozen=True)
class Transcript:
    system: str
    prompt: str
    max_tokens: int
    tools: Sequence[ToolDefinition] = ()
    exchanges: Sequence[Exchange] = ()
    """Replies of the model that is called, and of no other: only their author accepts their signatures."""
    allow_tools: bool = True
