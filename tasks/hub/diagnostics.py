"""The hub's part of `pulse status`, `pulse doctor` and `pulse why`."""

from collections.abc import Iterator
from datetime import datetime
from functools import partial
from pathlib import Path

from ...blocks.hub_client import HubClient, HubError, HubNotRunningError
from ...hub import tls
from ...models.checks.readings import Status
from ...models.common.base import PulseError
from ...models.common.home import Home
from ...models.common.text import format_count
from ...models.common.times import SECOND, format_duration
from ...models.hub.api_responses import build_peer_records, format_peer_lines
from ...models.hub.inbound_message import format_peer_location
from ...models.hub.peer_access import PeerUsage
from ...models.hub.registry import AgentRegistry
from ...models.hub.registry_file import load_registry
from ...store import Db
from ...store.hub.conversations import load_import_state
from ...store.hub.inbound_messages import ACTIVE_REQUEST, PEER_USAGE
from ..runtime.context import Runtime
from .peer_usage import get_peer_access
lazy from . import signals

HUB = "hub"
MAX_LISTED_FILES = 10

HubDiagnostic = tuple[str, Status, str]


def describe_hub_status(home: Home) -> tuple[list[dict[str, object]], list[str]]:
    """Return the JSON records and text lines for `pulse status`. A hub error is reported, not raised."""
    try:
        hub = HubClient.locate(home, timeout=5).status()
    except PulseError as error:
        return [{"kind": HUB, "running": False, "error": str(error)}], f"Hub: {error}".splitlines()
    records: list[dict[str, object]] = [{"kind": HUB, "running": True, **hub.model_dump(exclude={"peers"})}]
    records += [{"kind": "peer", **record} for record in build_peer_records(hub.peers)]
    ports = f"peer port {hub.ws_port}, API port {hub.api_port}"
    heading = f"Hub: {hub.agent}, {ports}, uptime {format_duration(hub.uptime * SECOND)}"
    return records, [heading, *(f"  {line}" for line in format_peer_lines(hub.peers))]


def diagnose_hub(runtime: Runtime) -> Iterator[HubDiagnostic]:
    """Yield the `pulse doctor` results for the registry, certificates, import and connections."""
    if not (file := runtime.home.registry):
        return
    try:
        registry = load_registry(runtime.home)
    except PulseError as error:
        yield from (("registry", Status.ERROR, line) for line in str(error).splitlines())
        return
    address = f"on {registry.listen_host or 'every interface'}, port {registry.port}"
    peer_count = format_count(len(registry.peers), "peer")
    yield "registry", Status.OK, f"{file}: {registry.agent}, {peer_count}, {address}"
    yield from (("registry", Status.WARN, text) for text in _list_registry_warnings(file, registry))
    yield from (("registry", Status.ERROR, text) for text in _list_certificate_errors(registry))
    yield from (("conversations", Status.WARN, text) for text in _list_import_errors(runtime, registry))
    yield from _diagnose_connections(runtime)


def explain_peer(runtime: Runtime, name: str, now: datetime) -> tuple[list[str], list[str]]:
    """Return the `pulse why` lines for `name`, a peer or `hub`, and the valid names for suggestions."""
    try:
        registry = load_registry(runtime.home)
    except PulseError as error:
        is_relevant = name == HUB or name in runtime.config.peers
        return [f"Failed to load the registry: {error}"] if is_relevant else [], [HUB]
    valid_names = [HUB, *registry.peers]
    if name not in registry.peers:
        return [_describe_connection(runtime, None)] if name == HUB else [], valid_names
    reasons = [_describe_connection(runtime, name)]
    with runtime.store.read_transaction() as db:
        usage = PEER_USAGE.get(db, name) or PeerUsage()
        if registry.can_ask(name):
            reasons += _describe_requests(runtime, db, name, usage, now)
        else:
            reasons.append('LLM requests are disabled. Set `"mayAsk": true` in its registry entry.')
        reasons += _describe_signals(runtime, db, name)
    for reason, counter in usage.no_replies.items():
        latest = f"the last was {counter.last_id}, {format_duration(now - counter.last_at)} ago"
        reasons.append(f"{format_count(counter.count, 'message')} {reason.description}; {latest}.")
    return reasons, valid_names


def _list_registry_warnings(file: Path, registry: AgentRegistry) -> Iterator[str]:
    if file.stat().st_mode & 0o077 and (registry.peers or registry.api_token):
        yield f"other users can read its tokens; run `chmod 600 {file}`"
    if ignored := list(registry.iter_ignored_keys()):
        yield f"Pulse ignores these keys: {', '.join(ignored)}"
    remote = {name: peer.socket_url or "" for name, peer in registry.peers.items() if peer.is_remote}
    if unencrypted := ", ".join(name for name, url in remote.items() if url.startswith("ws:")):
        yield f"messages and tokens are sent unencrypted to {unencrypted}; use a VPN, or a wss:// `url`"
    if registry.api_without_token:
        yield "apiWithoutToken lets every user of this machine send and read messages"


def _list_certificate_errors(registry: AgentRegistry) -> Iterator[str]:
    ca_files = {registry.tls.ca, *(peer.ca for peer in registry.peers.values())}
    client_loaders = (partial(tls.create_client_context, ca) for ca in ca_files if ca)
    for load_context in (partial(tls.create_server_context, registry.tls), *client_loaders):
        try:
            load_context()
        except PulseError as error:
            yield str(error)


def _list_import_errors(runtime: Runtime, registry: AgentRegistry) -> Iterator[str]:
    with runtime.store.read_transaction() as db:
        errors = list(load_import_state(db, registry.conversations_dir).problems.items())
    yield from (f"{name} was not imported: {reason}" for name, reason in errors[:MAX_LISTED_FILES])
    if omitted_count := len(errors[MAX_LISTED_FILES:]):
        yield f"and {omitted_count:,} more; `pulse conversations import` lists them all"


def _diagnose_connections(runtime: Runtime) -> Iterator[HubDiagnostic]:
    try:
        peers = HubClient.locate(runtime.home, timeout=5).peers()
    except PulseError as error:
        yield HUB, Status.WARN if isinstance(error, HubNotRunningError) else Status.ERROR, str(error)
        return
    offline = {name: peer for name, peer in peers.items() if not peer.connected}
    connected_count = len(peers) - len(offline)
    yield HUB, Status.OK, f"running; {connected_count} of {format_count(len(peers), 'peer')} connected"
    for name, peer in offline.items():
        backlog = format_count(peer.backlog, "message")
        yield f"peer {name}", Status.WARN, f"{peer.error or peer.status}; {backlog} queued"


def _describe_connection(runtime: Runtime, peer: str | None) -> str:
    try:
        statuses = HubClient.locate(runtime.home, timeout=3).peers()
    except HubError as error:
        return str(error)
    if peer is None:
        connected = sum(status.connected for status in statuses.values())
        return f"The hub is running, with {connected} of {format_count(len(statuses), 'peer')} connected."
    if not (status := statuses.get(peer)):
        return f"The hub has not loaded the registry entry of {peer} yet."
    cause = f": {status.error}" if status.error and not status.connected else ""
    return f"The peer {peer} is {status.status}{cause}."


def _describe_requests(runtime: Runtime, db: Db, peer: str, usage: PeerUsage, now: datetime) -> Iterator[str]:
    access = get_peer_access(runtime, peer)
    consecutive = f"{usage.get_streak(now)} of {access.answers_in_a_row} consecutive"
    daily = f"{len(usage.list_recent_replies(now))} of {access.answers_a_day} in the last 24 hours"
    yield f"LLM requests are enabled. Replies used: {consecutive}, {daily}."
    if reason := usage.get_rejection_reason(access, now, now):
        yield f"A request sent now would have {reason.description}."
    if (active := ACTIVE_REQUEST.get(db)) and active.message.peer == peer:
        state = "is waiting for the LLM" if active.reply is None else "has a reply pending for the hub"
        yield f"{active.message.message_id} {state}."


def _describe_signals(runtime: Runtime, db: Db, peer: str) -> Iterator[str]:
    matching = signals.list_matching_modules(runtime.resolved, peer)
    excluded = signals.list_peer_notifying_modules(runtime.resolved)
    if not matching:
        yield f'No module receives its messages. Set locations = ["{format_peer_location(peer)}"] in one.'
    if receiving := [name for name in matching if name not in excluded]:
        yield f"Its messages are signals for {', '.join(receiving)}."
        if signals.is_backlog_full(db, runtime.resolved):
            yield f"They are deferred, because {signals.MAX_PENDING_SIGNALS:,} signals are unscored."
    for name in sorted(excluded.intersection(matching)):
        yield f"The module {name} does not receive its messages: it notifies a peer, which could loop."
