"""Answers peer requests, one at a time. Neither a request nor its reply is parsed for commands.

Each step (claim, generate, send) is stored. After a crash, the LLM is called again only if its reply was not
stored, and the hub deduplicates a resent reply by its id.
"""

from datetime import datetime
from typing import Any

from ...blocks.hub_client import HubClient, HubError
from ...models.brain.errors import ModelCallError, ModelErrorReason
from ...models.common.times import get_utc_now
from ...models.deployment_names import RESPOND
from ...models.hub import registry_file
from ...models.hub.inbound_message import ActivePeerRequest, PeerMessage, extract_masked_text
from ...models.hub.peer_access import MAX_REQUEST_AGE, NoReplyReason, derive_stable_id
from ...models.hub.registry import AgentRegistry
from ...store import events, pause_state
from ...store.hub.inbound_messages import ACTIVE_REQUEST, get_envelope
from ..brain.conversation import call_model
from ..brain.outages import BRAIN_SUBJECT
from ..runtime.context import Runtime
from .cursor import POLL_INTERVAL_S, HubMessageCursor
from .peer_usage import get_peer_access, open_usage_cache
from .prompt import build_model_request

CURSOR = HubMessageCursor("requests")
REQUEST, RESPONSE = "request", "response"
MAX_ATTEMPTS = 2
RETRY_DELAY_S = 2.0


def process_requests(runtime: Runtime) -> float:
    """Run the next step, and return the seconds until the following one."""
    with runtime.store.read_transaction() as db:
        active = ACTIVE_REQUEST.get(db)
        if not (active or CURSOR.is_behind(db)):
            return POLL_INTERVAL_S
    # Reload the registry, so that revoking `mayAsk` takes effect immediately.
    registry = registry_file.load_registry(runtime.home)
    if active is None:
        return _claim_next_request(runtime, registry, get_utc_now())
    if not registry.can_ask(active.message.peer):
        return _drop_request(runtime, active.message, NoReplyReason.NOT_ALLOWED)
    if active.reply is not None:
        return _send_reply(runtime, active.message, active.reply)
    if get_utc_now() - active.message.received_at > MAX_REQUEST_AGE:
        return _drop_request(runtime, active.message, NoReplyReason.STALE)
    return _generate_reply(runtime, active)


def _claim_next_request(runtime: Runtime, registry: AgentRegistry, now: datetime) -> float:
    with runtime.store.read_transaction() as db:
        requests, through = CURSOR.read_batch(db, now, REQUEST)
    with runtime.store.write_transaction() as db, open_usage_cache(db, now) as usage:
        for message in requests:
            reason, access = NoReplyReason.NOT_ALLOWED, get_peer_access(runtime, message.peer)
            if registry.can_ask(message.peer):
                reason = usage[message.peer].get_rejection_reason(access, message.received_at, now)
            if not (reason or extract_masked_text(get_envelope(db, message.serial))):
                reason = NoReplyReason.EMPTY
            if reason:
                usage[message.peer] = usage[message.peer].with_request(message.received_at)
                usage.record_no_reply(message, reason)
            else:
                usage[message.peer] = usage[message.peer].with_accepted_request(message.received_at, now)
                ACTIVE_REQUEST.put(db, ActivePeerRequest(message=message))
                CURSOR.advance_to(db, message.serial)
                return 0
        return CURSOR.advance_to(db, through)


def _generate_reply(runtime: Runtime, active: ActivePeerRequest) -> float:
    message, subjects = active.message, (active.message.peer, BRAIN_SUBJECT)
    with runtime.store.write_transaction() as db:
        ACTIVE_REQUEST.put(db, active.model_copy(update={"attempts": active.attempts + 1}))
    name, access = f"{message.message_id} from {message.peer}", get_peer_access(runtime, message.peer)
    try:
        if active.attempts >= MAX_ATTEMPTS:
            raise ModelCallError(ModelErrorReason.TOO_MANY_ATTEMPTS, f"{MAX_ATTEMPTS} attempts were aborted")
        with runtime.store.read_transaction() as db:
            if pause_state.is_paused(db, RESPOND):
                raise ModelCallError(ModelErrorReason.PAUSED, f"{RESPOND} is paused")
            model_request = build_model_request(runtime, db, message, access, get_utc_now())
        response = call_model(runtime, model_request)
    except ModelCallError as failure:
        # The peer gets only the reason code. Costs, URLs and the provider's error text are private.
        reply = {"body": f"There is no answer: {failure.reason}.", "error": failure.reason}
        event_type, text = "peer.declined", f"{name} was declined with an error response: {failure}."
        data: dict[str, Any] = {"reason": failure.reason}
    else:
        reply = {"body": response.text}
        event_type, text = "peer.answered", f"{name} was answered ({response.spend})."
        data = {"tools": response.tools_used, "calls": response.spend.calls, "usd": response.spend.usd}
    reply["inReplyTo"] = message.message_id
    with runtime.store.write_transaction() as db:
        ACTIVE_REQUEST.put(db, ActivePeerRequest(message=message, reply=reply))
        events.add_event(db, event_type, subjects, text, get_utc_now(), **message.ids, **data)
    return 0


def _send_reply(runtime: Runtime, message: PeerMessage, reply: dict[str, Any]) -> float:
    """Submit `reply` to the hub, which queues it until it is delivered."""
    reply_id = derive_stable_id("msg", RESPONSE, message.peer, message.message_id)
    try:
        HubClient.locate(runtime.home).send(
            message.peer, RESPONSE, reply, conversation_id=message.conversation_id, message_id=reply_id
        )
    except HubError as error:
        # A 401 or 404 means that the hub has not reloaded an edited registry yet.
        is_transient = error.status in (None, 401, 404, 503)
        if is_transient and get_utc_now() - message.received_at <= MAX_REQUEST_AGE:
            return RETRY_DELAY_S
        return _drop_request(runtime, message, NoReplyReason.UNSENT, str(error))
    with runtime.store.write_transaction() as db:
        ACTIVE_REQUEST.delete(db)
        with open_usage_cache(db, now := get_utc_now()) as usage:
            usage[message.peer] = usage[message.peer].with_reply(now)
    return 0


def _drop_request(runtime: Runtime, message: PeerMessage, reason: NoReplyReason, detail: str = "") -> float:
    with runtime.store.write_transaction() as db, open_usage_cache(db, get_utc_now()) as usage:
        ACTIVE_REQUEST.delete(db)
        usage.record_no_reply(message, reason, detail)
    return 0
