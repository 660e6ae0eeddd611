"""Caches each server's tool definitions in the database, so that building a prompt starts no server."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, wait
from datetime import timedelta
from functools import partial
from time import monotonic

from ...models.common.home import Home
from ...models.common.text import format_user_error, truncate_text
from ...models.common.times import DAY, MINUTE, SECOND, format_duration, get_utc_now
from ...models.mcp import McpToolDefinition, McpToolListing
from ...store import events
from ...store.mcp import TOOL_LISTINGS
from ...utils.threads import run_in_thread
from ..runtime.context import Runtime
from ..tools.mcp_settings import McpClientSettings
lazy from . import pool
lazy from .definitions import select_tools

MAX_LISTING_AGE, RETRY_INTERVAL = DAY, MINUTE
MAX_RETRY_WAIT = 3 * SECOND
"""How long a prompt waits for a server whose last start failed."""

_lock = threading.Lock()
_refreshes: dict[tuple[Home, str, str], Future[McpToolListing]] = {}


def get_listings(runtime: Runtime, max_wait: timedelta) -> dict[str, McpToolListing]:
    """Return the listing of each server that has one, and refresh outdated ones in the background.

    It waits up to `max_wait` in total, and only for servers whose tools are unknown.
    """
    start_time, now, servers = monotonic(), get_utc_now(), runtime.resolved.mcp_servers
    with runtime.store.read_transaction() as db:
        stored = {name: TOOL_LISTINGS.get(db, _get_state_key(runtime, name)) for name in servers}
    listings: dict[str, McpToolListing] = {}
    awaited: list[tuple[str, Future[McpToolListing], timedelta]] = []
    for name, settings in servers.items():
        listing = stored[name]
        if not listing or listing.settings_hash != settings.compute_hash():
            awaited.append((name, start_refresh(runtime, name, settings), max_wait))
            continue
        listings[name] = listing
        max_age = RETRY_INTERVAL if listing.error else MAX_LISTING_AGE
        if not listing.listed_at <= now < listing.listed_at + max_age:
            future = start_refresh(runtime, name, settings)
            if listing.error:
                awaited.append((name, future, min(max_wait, MAX_RETRY_WAIT)))
    for name, future, timeout in awaited:
        wait([future], max(start_time + timeout.total_seconds() - monotonic(), 0))
        if future.done() and not future.exception():
            listings[name] = future.result()
    return {name: listings[name] for name in servers if name in listings}


def start_refresh(runtime: Runtime, name: str, settings: McpClientSettings) -> Future[McpToolListing]:
    """List and store the server's tools in a thread, unless that is already in progress."""
    key = runtime.home, name, settings.compute_hash()
    with _lock:
        if key not in _refreshes or _refreshes[key].done():
            _refreshes[key] = run_in_thread(partial(_refresh_listing, runtime, name, settings))
        return _refreshes[key]


def save_listing(
    runtime: Runtime,
    name: str,
    settings: McpClientSettings,
    available: Sequence[McpToolDefinition] = (),
    error: str = "",
) -> McpToolListing:
    """Store the allowlisted tools among `available`, or `error`. A change of the problems is an event."""
    tools, problems = ([], []) if error else select_tools(available, settings.tools)
    now, key = get_utc_now(), _get_state_key(runtime, name)
    listing = McpToolListing(
        settings_hash=settings.compute_hash(),
        listed_at=now,
        tools=tuple(tools),
        problems=tuple(problems),
        error=error,
    )
    with runtime.store.write_transaction() as db:
        previous = TOOL_LISTINGS.get(db, key)
        TOOL_LISTINGS.put(db, key, listing)
        previous_state = (bool(previous.error), previous.problems) if previous else (False, ())
        if previous_state != (bool(error), listing.problems):
            if cause := error or "; ".join(problems):
                text = (
                    f"The MCP server {name} offers {len(tools)} of its {len(settings.tools)} tools: {cause}"
                )
                events.add_event(db, "mcp.failed", name, truncate_text(text, 1000), now)
            else:
                events.add_event(db, "mcp.recovered", name, f"The MCP server {name} is available again.", now)
    return listing


def _refresh_listing(runtime: Runtime, name: str, settings: McpClientSettings) -> McpToolListing:
    timeout = pool.START_TIMEOUT + settings.timeout
    deadline = monotonic() + timeout.total_seconds()
    try:
        with pool.POOL.borrow_session(runtime.home, settings, deadline, keep_alive=False) as (_, available):
            pass
    except TimeoutError:
        return save_listing(runtime, name, settings, error=f"no tool list within {format_duration(timeout)}")
    except Exception as error:
        return save_listing(runtime, name, settings, error=truncate_text(format_user_error(error), 1000))
    return save_listing(runtime, name, settings, available)


def _get_state_key(runtime: Runtime, name: str) -> str:
    return f"{runtime.host or ''}/{name}"
