"""Calls one model: fits the request to its context, meters it, and adapts to what its server rejects."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from ...models.brain.calls import Spend
from ...models.brain.context import TOOL_OUTPUT_HEADING, estimate_tokens, fit_prompt
from ...models.brain.errors import ModelCallError, ModelErrorReason
from ...models.brain.model_settings import MIN_CONTEXT_TOKENS
from ...models.brain.settings import FALLBACK_MAX_TOKENS
from ...models.brain.transcript import AssistantMessage, Exchange, ToolDefinition, ToolOutput, Transcript
from ...models.common.masking import mask_data
from ...models.common.text import format_count
from ..tools.tool import Tool
from .meter import UsageMeter
lazy from ...blocks.brain import build_client
lazy from ...blocks.brain.ollama import DEFAULT_CONTEXT_TOKENS, fetch_context_tokens, is_ollama_url

LAST_TURN_PROMPT = "No more tools can be used. Answer now, from what you have."
MAX_TOOLS = 128
"""The limit of the Chat Completions API."""
MAX_CONTEXT_REDUCTIONS = 3
OUTPUT_CONTEXT_FRACTION, TOOL_CONTEXT_FRACTION = 0.25, 0.3
TEMPLATE_TOKENS = 150
"""Reserved for the server's chat template, and for the notes that are added to a prompt."""

_TOOLS_ERROR = re.compile(r"\btool|function.call", re.IGNORECASE)
_MAX_TOKENS_ERROR = re.compile(r"max_(?:\w+_)?tokens|context (?:length|size|window)", re.IGNORECASE)
_CONTEXT_ERROR = re.compile(r"context.(?:length|size|window)|(?:prompt|input) is too long", re.IGNORECASE)
_CONTEXT_SIZE = re.compile(
    r"context.(?:length|size|window)\D{0,12}(\d{3,8})|> (\d{3,8}) maximum", re.IGNORECASE
)


@dataclass(frozen=True)
class ModelRequest:
    purpose: str
    """The label in `pulse cost`, such as `diagnosis` or `heartbeat`. Its first word selects the models."""
    system: str
    prompt: str
    """Fitted to a small context as `fit_prompt` describes."""
    tools: Sequence[Tool] = ()
    routine: bool = True
    """False for an incident, which may use the budget that routine calls must leave."""
    wake_id: int | None = None
    max_calls: int | None = None
    """Default: `brain.max_turns`."""
    is_untrusted: bool = False
    """Whether the author could provoke a refusal or an empty reply. Those then raise no internal alert."""


class ModelCaller:
    """One model's part of a conversation. `request` must already be masked."""

    def __init__(self, meter: UsageMeter, request: ModelRequest, outputs: Sequence[ToolOutput] = ()) -> None:
        """`outputs` are those of the tools that another model has already called."""
        self.meter, self._request = meter, request
        self._settings, self._client = meter.model.settings, build_client(meter.model)
        self.context_tokens = self._settings.context_tokens
        self.max_tokens = self._settings.max_tokens
        self.spend = Spend()
        self.warnings: dict[str, str] = {}
        """What the model did not get, by topic."""
        self._tools = request.tools if self._settings.tools and meter.settings.max_turns > 1 else ()
        self._quoted_outputs = list(outputs)
        """Tool outputs quoted in the prompt, where every model accepts them and they can be shortened."""
        self._exchanges: list[Exchange] = []
        self._prompt = ""
        """The prompt that `_exchanges` answer."""
        self._supports_tool_choice = True
        self._context_reduction_count = 0

    @property
    def tool_outputs(self) -> list[ToolOutput]:
        return [*self._quoted_outputs, *chain.from_iterable(outputs for _, outputs in self._exchanges)]

    def add_exchange(self, exchange: Exchange) -> None:
        self._exchanges.append(exchange)

    def request_reply(self, *, allow_tools: bool) -> AssistantMessage:
        """Return the next reply, which may be unusable. Raise `ModelCallError` if there is none."""
        request, meter = self._request, self.meter
        if self.context_tokens is None and is_ollama_url(self._settings):
            meter.check_limits({}, routine=request.routine)  # no request is made during a backoff
            self.context_tokens = fetch_context_tokens(self._settings) or DEFAULT_CONTEXT_TOKENS
        while True:
            transcript = self._build_transcript(allow_tools)
            body = self._client.build_request(transcript)
            call, body = meter.reserve_call(body, request.purpose, request.wake_id, routine=request.routine)
            try:
                reply = self._client.send_request(body)
            except ModelCallError as failure:
                should_retry = self._adapt_to_rejection(transcript, body, failure)
                meter.record_failure(call, failure, is_outage=not should_retry)
                if should_retry:
                    continue
                raise
            call = meter.record_reply(call, reply, alert_on_error=not request.is_untrusted)
            self.spend = self.spend.add_call(call)
            self._detect_truncation(transcript, reply)
            return reply

    def _build_transcript(self, allow_tools: bool) -> Transcript:
        transcript = Transcript(
            self._request.system,
            self._prompt,
            self.max_tokens,
            self._select_tools(),
            tuple(self._exchanges),
            allow_tools or not self._supports_tool_choice,
        )
        context = self.context_tokens
        max_input = context and context - min(self.max_tokens, int(context * OUTPUT_CONTEXT_FRACTION))
        if not self._exchanges or (max_input and _estimate_input(transcript) > max_input):
            self._quote_exchanges()
            tools = transcript.tools if allow_tools else ()
            transcript = replace(transcript, prompt="", tools=tools, exchanges=())
            self._prompt = self._build_prompt(max_input and max_input - _estimate_input(transcript))
            if self._quoted_outputs and not tools:
                self._prompt += f"\n\n{LAST_TURN_PROMPT}"
            transcript = replace(transcript, prompt=self._prompt)
        elif not allow_tools and self._exchanges[-1].outputs:
            # For servers that ignore `tool_choice`. A separate text block can cause an empty reply.
            *earlier, (reply, (*outputs, last)) = self._exchanges
            outputs.append(last._replace(text=f"{last.text}\n\n{LAST_TURN_PROMPT}"))
            transcript = replace(transcript, exchanges=(*earlier, Exchange(reply, outputs)))
        max_output = max(context - _estimate_input(transcript), 1) if context else self.max_tokens
        return replace(transcript, max_tokens=min(self.max_tokens, max_output))

    def _quote_exchanges(self) -> None:
        self._quoted_outputs, self._exchanges = self.tool_outputs, []

    def _build_prompt(self, max_tokens: int | None) -> str:
        prompt = self._request.prompt
        if lines := "\n".join(map(_format_tool_output, self._quoted_outputs)):
            prompt += f"\n\n## {TOOL_OUTPUT_HEADING}\n{lines}"
        if max_tokens is None or (size := estimate_tokens(prompt)) <= max_tokens:
            return prompt
        if max_tokens < TEMPLATE_TOKENS:
            message = f"a context of {self.context_tokens:,} tokens is too small for the evidence"
            raise ModelCallError(ModelErrorReason.ERROR, message)
        self.warnings["evidence"] = (
            f"{max_tokens / size:.0%} of the evidence fit the context of {self.context_tokens:,} tokens"
        )
        return fit_prompt(prompt, max_tokens)

    def _select_tools(self) -> list[ToolDefinition]:
        """Return the tools that fit, preferring those that the prompt names, and then the user's own."""
        prompt = f"{self._request.system}\n{self._request.prompt}"
        available = self.context_tokens * TOOL_CONTEXT_FRACTION if self.context_tokens else float("inf")
        names: set[str] = set()
        for tool in sorted(self._tools, key=lambda tool: (tool.name not in prompt, not tool.is_user_defined)):
            size = estimate_tokens(json.dumps(tool.definition))
            if size <= available and len(names) < MAX_TOOLS:
                names.add(tool.name)
                available -= size
        if omitted := [tool.name for tool in self._tools if tool.name not in names]:
            self.warnings["tools"] = (
                f"{format_count(len(omitted), 'tool')} did not fit: {', '.join(omitted[:20])}"
            )
        return list({tool.name: tool.definition for tool in self._tools if tool.name in names}.values())

    def _adapt_to_rejection(self, sent: Transcript, body: dict[str, Any], failure: ModelCallError) -> bool:
        """Avoid what `failure` names in later requests, and return whether they will differ from `body`."""
        if failure.reason is not ModelErrorReason.ERROR or failure.maybe_billed:
            return False
        if self._client.adapt_to_rejection(body, failure):
            return True
        message = str(failure)
        if body["max_tokens"] > FALLBACK_MAX_TOKENS and _MAX_TOKENS_ERROR.search(message):
            self.max_tokens = FALLBACK_MAX_TOKENS
            return True
        if _CONTEXT_ERROR.search(message):
            return self._reduce_context(_estimate_input(sent) + body["max_tokens"], message)
        if not sent.tools or not _TOOLS_ERROR.search(message):
            return False
        if "tool_choice" in body:
            self._supports_tool_choice = False
            return True
        if self._settings.is_vendor_hosted and "support" not in message:
            return False  # a tool's definition is invalid, which the user must correct
        self._tools = ()
        self._quote_exchanges()
        self.warnings["tools"] = f"the model gets no tools, because {failure}"
        return True

    def _reduce_context(self, rejected_tokens: int, message: str) -> bool:
        match = _CONTEXT_SIZE.search(message)
        reported = int(match[1] or match[2]) if match else rejected_tokens
        # If the reported size is not below the estimate, the estimate was too low for this text.
        context_tokens = reported if reported < rejected_tokens else rejected_tokens * 2 // 3
        self._context_reduction_count += 1
        self.context_tokens = max(context_tokens, MIN_CONTEXT_TOKENS // 2)
        self._quote_exchanges()
        return self._context_reduction_count <= MAX_CONTEXT_REDUCTIONS

    def _detect_truncation(self, sent: Transcript, reply: AssistantMessage) -> None:
        """Warn if the server counted fewer tokens than the prompt has words, which no tokenizer does."""
        outputs = (output.text for exchange in sent.exchanges for output in exchange.outputs)
        word_count = sum(len(text.split()) for text in (sent.system, sent.prompt, *outputs))
        counted = reply.tokens.input if reply.tokens else word_count
        if not self._settings.is_vendor_hosted and MIN_CONTEXT_TOKENS // 4 <= counted < word_count:
            problem = (
                f"the server truncated a prompt of {word_count:,} words to {counted:,} tokens; "
                f"set {self.meter.model.key_path}.context_tokens to its context size"
            )
            self.warnings["truncation"] = problem
            if not self.meter.is_probe:
                self.meter.record_truncation(problem)


def _estimate_input(transcript: Transcript) -> int:
    texts = [transcript.system, transcript.prompt, *map(json.dumps, transcript.tools)]
    for reply, outputs in transcript.exchanges:
        texts += (json.dumps(reply.turn, ensure_ascii=False), *(output.text for output in outputs))
    return TEMPLATE_TOKENS + sum(map(estimate_tokens, texts))


def _format_tool_output(output: ToolOutput) -> str:
    request, text_key = output.request, "error" if output.failed else "output"
    record = mask_data({"tool": request.name, "arguments": request.input}) | {text_key: output.text}
    return json.dumps(record, ensure_ascii=False)
