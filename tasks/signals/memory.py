"""Reads and writes memories. Each change commits in one transaction with its signal."""

from ...models.common.base import PulseError
from ...models.common.masking import mask_data, mask_secrets
from ...models.common.times import get_utc_now
from ...models.signals.event import SignalEvent
from ...models.signals.memory import MAX_NAME_LENGTH, MAX_VALUE_LENGTH, Memory
from ...store.signals import memory
from ..runtime.context import Runtime
from . import ingest


def set_memory(runtime: Runtime, namespace: str, key: str, value: str) -> SignalEvent | None:
    """Store `value` with secrets masked. Return the signal, or None if the value is unchanged."""
    if len(value) > MAX_VALUE_LENGTH:
        raise PulseError(f"value has {len(value):,} characters; the maximum is {MAX_VALUE_LENGTH:,}")
    now, (stored_namespace, name) = get_utc_now(), _normalize_address(namespace, key)
    [masked] = mask_data({name: mask_secrets(value)}).values()
    with runtime.store.write_transaction() as db:
        previous = memory.get_memory(db, stored_namespace, name)
        # A masked value cannot be compared, so it always counts as changed.
        if previous and previous.value == value:
            return None
        memory.put_memory(db, Memory(namespace=stored_namespace, key=name, value=masked, changed_at=now))
        before = previous.value if previous else None
        signal = SignalEvent.from_memory(namespace, name, before, masked, now.timestamp())
        ingest.enqueue_signals(db, runtime.resolved, [signal], now)
    return signal


def delete_memory(runtime: Runtime, namespace: str, key: str) -> SignalEvent | None:
    """Delete a memory. Return the signal, or None if the memory does not exist."""
    now, (stored_namespace, name) = get_utc_now(), _normalize_address(namespace, key)
    with runtime.store.write_transaction() as db:
        if not (previous := memory.get_memory(db, stored_namespace, name)):
            return None
        memory.delete_memory(db, stored_namespace, name)
        signal = SignalEvent.from_memory(namespace, name, previous.value, None, now.timestamp())
        ingest.enqueue_signals(db, runtime.resolved, [signal], now)
    return signal


def get_memory(runtime: Runtime, namespace: str, key: str) -> str | None:
    with runtime.store.read_transaction() as db:
        stored = memory.get_memory(db, *_normalize_address(namespace, key))
    return stored.value if stored else None


def list_memories(runtime: Runtime, namespace: str | None = None) -> list[Memory]:
    with runtime.store.read_transaction() as db:
        return memory.find_memories(db, namespace and mask_secrets(namespace))


def _normalize_address(namespace: str, key: str) -> tuple[str, str]:
    """Validate and mask `namespace` and `key`, and strip the namespace's trailing slash."""
    for field_name, name in (("namespace", namespace), ("key", key)):
        if not name.strip() or len(name) > MAX_NAME_LENGTH or not name.isprintable():
            raise PulseError(f"a memory's {field_name} must have 1 to {MAX_NAME_LENGTH} printable characters")
    return mask_secrets(namespace).rstrip("/") or "/", mask_secrets(key)
