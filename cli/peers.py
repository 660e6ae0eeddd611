"""`pulse peers`, `pulse send` and `pulse broadcast`."""

import sys
from typing import Annotated

from cyclopts import Parameter

from ..blocks.hub_client import HubClient
from ..models.common.base import PulseError
from ..models.common.home import Home
from ..models.hub.api_responses import SendReceipt, build_peer_records, format_peer_lines
from ..models.hub.envelope import MAX_MESSAGE_BYTES, HubDeliveryState
from ..models.hub.validation_errors import find_typo
from .plain_output import JsonFlag, print_escaped, print_json_lines
lazy from ..tasks.hub.diagnostics import describe_hub_status

MessageWord = Annotated[str, Parameter(allow_leading_hyphen=True)]

_OPTIONS = ("--subject", "--conversation", "--json")
_DELIVERY_DESCRIPTIONS = {
    HubDeliveryState.QUEUED: "queued until the peer is reachable",
    HubDeliveryState.HOOKED: "accepted by the peer's gateway",
    HubDeliveryState.FORWARDED: "accepted by the peer's gateway",
    HubDeliveryState.REFUSED: "refused",
}


def peers(*, json: JsonFlag = False) -> None:
    """List the hub's peers, with their connection status, latency and backlog."""
    statuses = HubClient.locate().peers()
    if json:
        print_json_lines(build_peer_records(statuses))
    else:
        print_escaped(*format_peer_lines(statuses))


def print_hub_status(home: Home, *, json: bool) -> None:
    records, lines = describe_hub_status(home)
    if json:
        print_json_lines(records)
    else:
        print_escaped(*lines)


def send(
    agent: str,
    type: str,
    /,
    *message: MessageWord,
    subject: str | None = None,
    conversation: str | None = None,
    json: JsonFlag = False,
) -> int:
    """Send a message. It is queued while the peer is unreachable. Exits with 1 if the peer refuses it.

    Parameters
    ----------
    agent
        A peer or a group.
    type
        The message type, such as request, response or notification.
    message
        The message text, or - to read it from standard input.
    subject
        A subject line.
    conversation
        The id of the conversation to continue. Default: a new one.
    """
    payload = _build_payload(message, subject, 'pulse send AGENT TYPE "MESSAGE"')
    receipt = HubClient.locate().send(agent, type, payload, conversation_id=conversation)
    return _print_receipt("Sent", receipt, json)


def broadcast(*message: MessageWord, subject: str | None = None, json: JsonFlag = False) -> int:
    """Send a notification to every peer.

    Parameters
    ----------
    message
        The message text, or - to read it from standard input.
    subject
        A subject line.
    """
    payload = _build_payload(message, subject, 'pulse broadcast "MESSAGE"')
    return _print_receipt("Broadcast sent", HubClient.locate().broadcast(payload), json)


def _build_payload(words: tuple[str, ...], subject: str | None, usage: str) -> dict[str, str]:
    if not words:
        raise PulseError(f"The message is missing. Usage: {usage}")
    options = (word.partition("=")[0] for word in words if word.startswith("--"))
    if "--" not in sys.argv and (typo_error := find_typo(options, _OPTIONS, "option")):
        raise PulseError(f"Nothing was sent: {typo_error} If it is message text, put -- before it.")
    if words == ("-",):
        words = (sys.stdin.buffer.read(MAX_MESSAGE_BYTES + 4).decode("utf-8-sig", errors="replace"),)
    return ({"subject": subject} if subject else {}) | {"body": " ".join(words)}


def _print_receipt(title: str, receipt: SendReceipt, json: bool) -> int:
    statuses = receipt.statuses or {}
    if json:
        print_json_lines([receipt.model_dump(mode="json", exclude_none=True)])
    else:
        print_escaped(f"{title}: {receipt.message_id}")
        print_escaped(f"Conversation: {receipt.conversation_id}")
        if receipt.results is None:
            print_escaped(f"Delivered: {_format_delivery(bool(receipt.delivered), receipt.status)}")
        else:
            print_escaped("Results:" if receipt.results else "Results: none (no peers are configured)")
            for name, delivered in receipt.results.items():
                print_escaped(f"  {name}: {_format_delivery(delivered, statuses.get(name))}")
    return int(HubDeliveryState.REFUSED in (receipt.status, *statuses.values()))


def _format_delivery(delivered: bool, status: HubDeliveryState | None) -> str:
    description = status and _DELIVERY_DESCRIPTIONS.get(status)
    return str(delivered).lower() + (f" ({description})" if description else "")
