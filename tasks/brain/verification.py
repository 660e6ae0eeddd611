"""Tests each model that Pulse would call, for `pulse doctor`."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain

from ...blocks.brain import build_client
from ...blocks.brain.ollama import fetch_context_tokens, is_ollama_url
from ...models.brain.errors import ModelCallError, ModelErrorReason
from ...models.brain.model_settings import DEFAULT_MODEL_NAME, NamedModel
from ...models.brain.settings import BrainSettings, PurposeModels
from ...models.checks.readings import Status
from ...models.common.base import PulseError
from ..runtime.context import Runtime
from ..tools.tool import Tool
from .check_tools import build_all_tools
from .diagnosis import SYSTEM_PROMPT
from .meter import UsageMeter
from .model_caller import ModelCaller, ModelRequest
from .prices import TYPICAL_DIAGNOSIS_USAGE, compute_cost

PURPOSE = "doctor"
PROBE_MAX_TOKENS = 100
PROBE_WORD_COUNT = 6000
"""More than the smallest common context size, 4,096 tokens."""

type _Result = tuple[str, Status, str]


def verify_models(runtime: Runtime, *, call_llm: bool = False) -> list[_Result]:
    """Test each model in use. A model that may cost money is sent a prompt only with `call_llm`."""
    try:
        brain = runtime.resolved.brain
    except PulseError as error:
        return [("brain", Status.ERROR, str(error))]
    models = brain.list_used_models()
    results = list(_check_routing(brain))
    if not models:
        return results
    tools = build_all_tools(runtime)
    with ThreadPoolExecutor(4) as pool:
        verify = partial(_verify_model, runtime, brain, tools, call_llm)
        return [*chain.from_iterable(pool.map(verify, models)), *results]


def _check_routing(brain: BrainSettings) -> Iterator[_Result]:
    hint = f"set {brain.api_key_variable} or brain.base_url"
    if not brain.is_configured:
        yield "brain", Status.OK, f"not configured, so alerts have no diagnosis; {hint}"
    elif brain.models:
        purposes_by_route: dict[str, list[str]] = {}
        for purpose in PurposeModels.model_fields:
            route = ", then ".join(model.name for model in brain.select_models(purpose))
            purposes_by_route.setdefault(route, []).append(purpose)
        for route, purposes in purposes_by_route.items():
            status = Status.OK if route else Status.WARN
            yield "brain purposes", status, f"{', '.join(purposes)}: {route or f'no model; {hint}'}"
        if brain.fallbacks and not brain.has_key_or_url:
            yield "brain", Status.WARN, f"{brain.model} is skipped, since it has no API key; {hint}"
    for name in sorted(brain.models.keys() - {model.name for model in brain.list_used_models()}):
        yield f"brain {name}", Status.WARN, "unused; add it to brain.fallbacks or [brain.purposes]"


def _verify_model(
    runtime: Runtime, brain: BrainSettings, tools: Sequence[Tool], call_llm: bool, model: NamedModel
) -> list[_Result]:
    subject = "brain" if model.name == DEFAULT_MODEL_NAME else f"brain {model.name}"
    settings = model.settings
    tools = tools if settings.tools and brain.max_turns > 1 else ()
    warnings: list[str] = []
    try:
        text = build_client(model).verify_connection([tool.definition for tool in tools])
        server_tokens = fetch_context_tokens(settings)
        warnings += _check_settings(brain, model, server_tokens)
        if context_tokens := settings.context_tokens or server_tokens:
            text += f"; context of {context_tokens:,} tokens"
        # A model that Ollama has loaded into its own memory is free too.
        if call_llm or settings.is_free or server_tokens:
            meter = UsageMeter(runtime, brain, model, is_probe=True)
            summary, probe_warnings = _send_probe(meter, tools, server_tokens)
            text, warnings = f"{text}; {summary}", [*warnings, *probe_warnings]
        else:
            text += "; --call-llm also tests a call"
        status = Status.OK
    except ModelCallError as error:
        status, text = Status.ERROR, str(error)
    return [(subject, status, text), *((subject, Status.WARN, warning) for warning in warnings)]


def _check_settings(brain: BrainSettings, model: NamedModel, server_tokens: int | None) -> Iterator[str]:
    settings = model.settings
    is_detected = settings.context_tokens is None and is_ollama_url(settings)
    if server_tokens and not is_detected and not 0 < (settings.context_tokens or 0) <= server_tokens:
        yield (
            f"the server truncates prompts to {server_tokens:,} tokens without an error; set "
            f"{model.key_path}.context_tokens = {server_tokens}, or raise OLLAMA_CONTEXT_LENGTH on the server"
        )
    price_keys = f"input_usd_per_mtok and output_usd_per_mtok in [{model.key_path}]"
    if compute_cost(settings, TYPICAL_DIAGNOSIS_USAGE) is None:
        limit = f"it is limited to {brain.max_calls_per_day} calls a day"
        yield f"{settings.model} has no known price, so {limit}; set {price_keys}, to 0 if it is free"
    elif server_tokens and settings.input_usd_per_mtok is None:
        yield f"{settings.model} counts at the price of a hosted model with that name; set {price_keys} to 0"


def _send_probe(meter: UsageMeter, tools: Sequence[Tool], server_tokens: int | None) -> tuple[str, list[str]]:
    """Send one call with a diagnosis's system prompt and tools. Return a summary and the warnings."""
    settings = meter.model.settings
    prompt = "This is a test, and nothing has failed. Answer OK."
    if not settings.is_vendor_hosted and not server_tokens:
        prompt = (
            f"{'test ' * PROBE_WORD_COUNT}\n{prompt}"  # a token each, so that the usage reveals truncation
        )
    caller = ModelCaller(meter, ModelRequest(PURPOSE, SYSTEM_PROMPT, prompt, tools, routine=False))
    caller.max_tokens = min(caller.max_tokens, PROBE_MAX_TOKENS)
    initial_context_tokens = caller.context_tokens = settings.context_tokens or server_tokens
    try:
        reply = caller.request_reply(allow_tools=True)
    except ModelCallError as error:
        if error.reason is not ModelErrorReason.BUDGET:
            raise
        return "no call was tested", [f"calls are blocked: {error}"]
    if (error := reply.get_error()) and not reply.is_truncated:
        raise error
    warnings = [text for topic, text in caller.warnings.items() if topic != "evidence"]
    if caller.context_tokens != initial_context_tokens:
        key = f"{meter.model.key_path}.context_tokens"
        warnings.append(f"the server rejected a long prompt; set {key} to its context size")
    if not reply.tokens and not settings.is_free:
        warnings.append("the server reports no usage, so each call counts at its maximum cost")
    has_tools = tools and "tools" not in caller.warnings
    return f"answered{' with tools' if has_tools else ''} ({caller.spend})", warnings
