"""Sends the test notifications of `pulse doctor --send`. They bypass the outbox, and are not retried."""

import socket
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain

from ...blocks.channels.base import DeliveryError
from ...blocks.channels.terminal import TerminalChannel
from ...models.checks.readings import Status
from ...models.common.base import PulseError
from ...models.common.config_errors import format_unknown_name
from ...models.failover import format_queue_name
from ...models.notifications.notification import Message, MessageSection
from ..config.resolved_config import ResolvedConfig

type _Result = tuple[str, Status, str]


def send_test_notifications(resolved: ResolvedConfig, channels: Collection[str]) -> list[_Result]:
    """Post to each destination of `channels`, or of every channel if that is empty."""
    routes = resolved.config.routes
    for name in channels:
        if name not in routes:
            raise PulseError(f"--channel: {format_unknown_name('channel', name, routes)}")
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(partial(_send_to_channel, resolved), dict.fromkeys(channels or routes))
        return list(chain.from_iterable(results))


def _send_to_channel(resolved: ResolvedConfig, name: str) -> list[_Result]:
    try:
        channel = resolved.get_channel(name)
    except Exception as error:
        return [(f"send {name}", Status.ERROR, str(DeliveryError.from_exception(error)))]
    if isinstance(channel, TerminalChannel):  # its post would corrupt the output of `--json`
        return [(f"send {name}", Status.WARN, "not sent: this channel prints in the terminal of `pulse up`")]
    message = Message(
        title="Test notification from Pulse",
        sections=(MessageSection(text=f"The channel {name} works. No action is needed."),),
        footer=f"{socket.gethostname()} · pulse doctor --send",
    )
    results: list[_Result] = []
    for number, destination in enumerate(channel.list_destinations(), 1):
        subject = f"send {format_queue_name(name, number)}"
        try:
            for part in destination.split_message(message):
                destination.post_message(part)
        except Exception as error:
            results.append((subject, Status.ERROR, str(DeliveryError.from_exception(error))))
        else:
            results.append((subject, Status.OK, "the service accepted a test notification"))
    return results
