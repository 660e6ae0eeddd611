"""Tests the configuration and the services that it names. By default, that costs nothing."""

from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import NamedTuple

from ..blocks.channels.base import DeliveryError
from ..models.checks.readings import Status
from ..models.common.base import PulseError
from ..models.common.config_errors import ConfigError
from ..models.common.home import Home
from ..models.common.masking import mask_secrets
from ..models.common.text import format_count
from ..models.relevance.scorer import is_torch_installed
from ..store import StoreError
from ..utils.threads import run_in_thread
from .actions.preflight import diagnose_actions
from .brain.user_tools import list_tool_errors
from .brain.verification import verify_models
from .briefing.diagnostics import diagnose_briefing
from .chat.diagnostics import describe_chat_status
from .chat.listener import get_last_error
from .config import defaults
from .hub.diagnostics import diagnose_hub
from .monitor.anomalies import list_unmatched_patterns
from .monitor.probe import probe_all
from .notifications.diagnostics import send_test_notifications
from .relevance import diagnostics as relevance
from .relevance.module_registry import load_registered_modules
from .runtime.context import Runtime
from .runtime.storage import describe_prefect_corruption, require_writable_home
lazy from .mcp.diagnostics import diagnose_mcp_servers

type _Result = tuple[str, Status, str]


class DiagnosticResult(NamedTuple):
    subject: str
    status: Status
    text: str


def run_diagnostics(
    home: Home, *, send: bool = False, channels: Collection[str] = (), call_llm: bool = False
) -> list[DiagnosticResult]:
    """With `send`, also post a test notification to `channels`, or to every channel if that is empty.

    With `call_llm`, also send one call to each model that may cost money.
    """
    results = _diagnose_all(home, send, channels, call_llm)
    return [DiagnosticResult(subject, status, mask_secrets(text)) for subject, status, text in results]


def _diagnose_all(
    home: Home, send: bool, send_channels: Collection[str], call_llm: bool
) -> Iterator[_Result]:
    try:
        require_writable_home(home)
    except PulseError as error:
        yield "home", Status.ERROR, str(error)
        return
    if corruption := describe_prefect_corruption(home):
        yield "prefect", Status.ERROR, corruption
    try:
        runtime = load_registered_modules(Runtime(home))
        runtime.resolved.validate_all()
        # Probing many checks and reading a large database each take seconds, so they overlap.
        check_results = run_in_thread(lambda: list(_diagnose_checks(runtime)))
        runtime.store.require_integrity()
    except StoreError as error:
        yield "database", Status.ERROR, str(error)
        return
    except PulseError as error:
        for problem in error.problems if isinstance(error, ConfigError) else [str(error)]:
            yield "configuration", Status.ERROR, problem
        return
    source = home.config if home.config.exists() else "the defaults, since there is no pulse.toml yet"
    check_count = format_count(len(runtime.resolved.checks), "check")
    yield "configuration", Status.OK, f"{source}: {check_count}, time zone {runtime.config.timezone}"
    yield from (("note", Status.OK, note) for note in defaults.list_config_warnings(runtime.resolved))
    yield from (("tools", Status.ERROR, problem) for problem in list_tool_errors(runtime))
    if runtime.config.mcp:
        yield from diagnose_mcp_servers(runtime)
    yield from diagnose_actions(runtime)
    yield from _diagnose_relevance(runtime)
    if runtime.config.collectors:
        yield from diagnose_briefing(runtime)
    yield from diagnose_hub(runtime)
    if runtime.config.watchdog_url:
        yield "watchdog", Status.OK, "not tested: a ping would report that Pulse is running"

    with ThreadPoolExecutor(8) as pool:
        brain = pool.submit(verify_models, runtime, call_llm=call_llm)
        channels = pool.map(partial(_diagnose_channel, runtime), runtime.config.routes)
        yield from check_results.result()
        yield from brain.result()
        yield from chain.from_iterable(channels)
    if send:
        yield from send_test_notifications(runtime.resolved, send_channels)


def _diagnose_relevance(runtime: Runtime) -> Iterator[_Result]:
    if not (modules := runtime.resolved.modules):
        return
    with runtime.store.read_transaction() as db:
        warnings = relevance.list_warnings(db)
    if is_torch_installed():
        text = f"{format_count(len(modules), 'module')}; torch is installed, so the model trains on labels"
        yield "relevance", Status.OK, text
    for text in warnings if is_torch_installed() else [relevance.TORCH_MISSING_MESSAGE, *warnings]:
        yield "relevance", Status.WARN, text


def _diagnose_checks(runtime: Runtime) -> Iterator[_Result]:
    """Probe each check. Only `unknown` is an error here: a check that reports a failure is working."""
    results = probe_all(runtime, runtime.resolved.checks)
    unknown = [result for result in results if result.reading.status is Status.UNKNOWN]
    unhealthy = [result for result in results if result.reading.status not in (Status.OK, Status.UNKNOWN)]
    if probed_count := len(results) - len(unknown):
        yield "checks", Status.OK, f"{probed_count} of {len(results)} can be probed"
    for status, group in ((Status.ERROR, unknown), (Status.WARN, unhealthy)):
        yield from ((f"check {result.name}", status, result.reading.message) for result in group)
    for result in results:
        yield from ((f"check {result.name}", Status.WARN, text) for text in list_unmatched_patterns(result))
    for name, check in runtime.resolved.checks.items():
        if runtime.is_local("checks", name):
            yield from ((f"check {name}", Status.WARN, text) for text in check.list_warnings(runtime.home))


def _diagnose_channel(runtime: Runtime, name: str) -> list[_Result]:
    get_channel = runtime.resolved.get_channel
    results = [_run_diagnostic(f"channel {name}", lambda: get_channel(name).verify_settings())]
    with suppress(PulseError):
        channel = get_channel(name)
        with runtime.store.read_transaction() as db:
            if hint := describe_chat_status(db, name, channel):
                results.append((f"chat {name}", Status.WARN if get_last_error(db, name) else Status.OK, hint))
    return results


def _run_diagnostic(subject: str, verify: Callable[[], str]) -> _Result:
    try:
        return subject, Status.OK, verify()
    except (PulseError, DeliveryError) as error:
        return subject, Status.ERROR, str(error)
