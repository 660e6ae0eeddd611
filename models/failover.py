"""Selects the failover channel for an alert whose channel is down."""

from collections.abc import Collection, Sequence

from .config.settings import TERMINAL, Config
from .notifications.notification import ACTION_REPORT_PREFIX, Notification, NotificationState


def format_queue_name(channel: str, number: int) -> str:
    """Return the queue name of a channel's destination `number` (1-based): `phone`, `phone#2`."""
    return channel if number == 1 else f"{channel}#{number}"


def parse_queue_name(config: Config, name: str) -> tuple[str, int]:
    """Return the channel and the destination number of the queue `name`."""
    channel, _, number = name.rpartition("#")
    if name not in config.routes and channel in config.routes and number.isdecimal():
        return channel, int(number)
    return name, 1


def is_user_facing(config: Config, name: str) -> bool:
    """Return whether the queue `name` reaches the user. A terminal does only if it is the only channel."""
    others = [channel for channel, route in config.routes.items() if route.type != TERMINAL]
    return parse_queue_name(config, name)[0] in (others or config.routes)


def select_failover_channel(
    config: Config, duplicates: Sequence[Notification], down_channels: Collection[str]
) -> str | None:
    """Return the channel for a failover copy, or None if none is needed or available.

    `duplicates` are all notifications with the alert's key. No channel gets a key twice, which prevents loops
    between failing channels.
    """
    used_channels = {duplicate.channel for duplicate in duplicates}
    user_copies = [copy for copy in duplicates if is_user_facing(config, copy.channel)]
    pending = [copy for copy in user_copies if copy.state is NotificationState.PENDING]
    deliverable_copies = [copy for copy in user_copies if copy.state is NotificationState.SENT]
    deliverable_copies += [copy for copy in pending if copy.channel not in down_channels]
    if any(duplicate.failover_from for duplicate in deliverable_copies):
        return None
    candidates = [name for name in config.routes if is_user_facing(config, name)]
    candidates = [
        name for name in candidates if name not in used_channels and not _is_restricted(config, name)
    ]
    # A module may receive signals from peers, so a peer's reply would trigger the next decision.
    is_from_module = any(copy.checks and config.modules.keys() >= set(copy.checks) for copy in duplicates)
    if is_from_module or any(copy.key.startswith(ACTION_REPORT_PREFIX) for copy in duplicates):
        candidates = [name for name in candidates if not config.routes[name].is_peer]
    if candidates:
        return min(sort_by_preference(config, candidates), key=lambda name: name in down_channels)
    terminal = next((name for name, route in config.routes.items() if route.type == TERMINAL), TERMINAL)
    return None if deliverable_copies or terminal in used_channels else terminal


def sort_by_preference(config: Config, channels: Collection[str]) -> list[str]:
    """Return `channels` with the default channel first, and the escalation channels last."""
    return sorted(
        channels, key=lambda name: (name != config.main_channel, bool(config.routes[name].escalate_after))
    )


def _is_restricted(config: Config, channel: str) -> bool:
    """Return whether `channel` is a peer that may see only some checks. An alert's evidence quotes others."""
    access = config.get_peer_access(channel)
    return bool(access and "*" not in access.checks)
