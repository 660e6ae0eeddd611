"""Each collector's directory in the vault: its windows, and the user's template and learnings."""

from collections.abc import Iterable
from datetime import date

from ...models.briefing.settings import SECRETARY
from ...models.briefing.template import render_window
from ...models.briefing.windows import CollectorWindow
from ...models.common.markdown import to_file_name
from ...models.common.times import get_utc_now
from ...models.deployment_names import BRIEFING
from ...store import events
from ...store.briefing import windows
from ..runtime.context import Runtime
from ..vault import Vault, VaultError

TEMPLATE, LEARNINGS = "TEMPLATE.md", "LEARNINGS.md"
MAX_GUIDE_LENGTH = 50_000


def get_guide_path(vault: Vault, name: str, file: str) -> str:
    """Return the path of the user's `TEMPLATE` or `LEARNINGS` for `name`, matched case-insensitively."""
    return vault.resolve_case(f"Agents/{to_file_name(name)}/{file}")


def write_window_note(runtime: Runtime, window: CollectorWindow) -> None:
    if not runtime.has_vault:
        return  # the briefing writes the copy on the host that has the vault
    text = render_window(window, _read_guide(runtime, window.collector, TEMPLATE), runtime.config.timezone)
    note = write_note(runtime, window.collector, window.day, text)
    with runtime.store.write_transaction() as db:
        windows.set_note(db, window, note)


def write_note(runtime: Runtime, name: str, day: date, text: str) -> str:
    """Return the note's path, or an empty string on failure. A vault error never fails the briefing."""
    path = f"Agents/{to_file_name(name)}/windows/{day}.md"
    try:
        return Vault.from_runtime(runtime).write_unique_note(path, text)
    except VaultError as error:
        _record_error(runtime, name, error)
        return ""


def load_learnings(runtime: Runtime, collectors: Iterable[str]) -> dict[str, str]:
    names = {"all items": SECRETARY} | {f"the source {source}": source for source in collectors}
    texts = {label: _read_guide(runtime, name, LEARNINGS) for label, name in names.items()}
    return {label: text.strip() for label, text in texts.items() if text.strip()}


def _read_guide(runtime: Runtime, name: str, file: str) -> str:
    vault = Vault.from_runtime(runtime)
    try:
        return vault.read_note(get_guide_path(vault, name, file), MAX_GUIDE_LENGTH) or ""
    except VaultError as error:
        _record_error(runtime, name, error)
        return ""


def _record_error(runtime: Runtime, name: str, error: VaultError) -> None:
    with runtime.store.write_transaction() as db:
        events.add_event(db, "vault.failed", (name, BRIEFING), f"{error}.", get_utc_now())
