"""Composes one message from today's windows, commitments and system summary, with at most one LLM call."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ...models.brain.errors import ModelCallError, ModelErrorReason
from ...models.briefing.classification import (
    ClassificationReport,
    ClassificationRequest,
    build_system_prompt,
    classify_by_rules,
)
from ...models.briefing.document import MAX_UI_LINES, BriefingDocument
from ...models.briefing.entries import (
    COMMITMENTS_SOURCE,
    BriefingEntry,
    compute_fingerprint,
    mark_conflicts,
    sort_by_urgency,
)
from ...models.briefing.items import BriefingItem
from ...models.briefing.settings import SECRETARY
from ...models.briefing.windows import CollectionResult, CollectorWindow
from ...models.common.run_result import RunResult
from ...models.common.text import format_count, format_exception, truncate_text
from ...models.common.times import get_utc_now
from ...models.deployment_names import BRIEFING
from ...models.schedules.digest import Digest
from ...store import Db, events, nag
from ...store.briefing.state import BRIEFING_STATE, BRIEFING_VARIANTS, LATEST_BRIEFING, load_briefing_state
from ...store.schedules import DIGEST_STATE
from ..brain.conversation import ModelRequest, call_model
from ..schedules import digest as digests
from .collector_run import BriefingContext
from .vault_notes import load_learnings, write_note


@dataclass(frozen=True)
class BriefingResult(RunResult):
    """`message` holds only counts and names, never an item's content."""

    markdown: str = ""
    """The briefing for the Prefect UI, or empty if there is no new briefing."""


@dataclass(frozen=True)
class _Classification:
    note: str = ""
    explanation: str = ""
    cost: str = "no LLM call"


def compose_briefing(
    briefing: BriefingContext, windows: Sequence[CollectorWindow], llm_error: ModelCallError | None = None
) -> BriefingResult:
    """Compose and queue the briefing. If `llm_error` is set, classify by rules without calling the LLM."""
    runtime, day, config = briefing.runtime, briefing.day, briefing.setup.config
    missing = [source.collector for source in windows if source.result is not CollectionResult.OK]
    with digests.digest_lock:
        with runtime.store.read_transaction() as db:
            state, digest_state = load_briefing_state(db), DIGEST_STATE.get(db)
            entries = [
                BriefingEntry(window.collector, item, day, config.timezone, window.private)
                for window in windows
                for item in window.items
            ]
            entries += _iter_commitment_entries(briefing, db)
            digest = digests.build_digest(runtime, db, get_utc_now())
        if state.day == day and state.fingerprint == compute_fingerprint(entries, missing):
            reason = "the items and missing sources are unchanged since today's last briefing"
            with runtime.store.write_transaction() as db:
                return _record_skip(db, "Unchanged", reason)
        mark_conflicts(entries)
        for entry in entries:
            state.apply_history(entry)
            entry.bucket = classify_by_rules(entry)
        entries = sort_by_urgency(entries)
        classification = _classify_entries(briefing, entries, digest, llm_error)
        is_update = state.day == day and state.sent
        system_sections = digest.build_sections() if digest.items else []
        document = BriefingDocument(
            day, windows, entries, system_sections, classification.explanation, classification.note, is_update
        )
        note = write_note(runtime, SECRETARY, day, document.to_markdown())
        message = document.to_message(f"The full list is in the vault: {note}" if note else "")
        if not note:
            message = message.with_footnote(f"The vault has no copy; see `pulse why {BRIEFING}`.")
        has_warnings = any(window.warnings for window in windows)
        should_send = bool(entries or missing or digest.new_items or is_update or has_warnings)
        public_markdown = document.to_markdown(redact_private=True, max_lines=MAX_UI_LINES)
        private_markdown = document.to_markdown(max_lines=MAX_UI_LINES)
        markdown = private_markdown if config.briefing.private_in_ui else public_markdown
        with runtime.store.write_transaction() as db:
            if load_briefing_state(db) != state:
                return _record_skip(db, "Skipped", "another process wrote the briefing concurrently")
            BRIEFING_STATE.put(db, state.build_next_state(entries, missing, day, sent=should_send))
            LATEST_BRIEFING.put(db, (get_utc_now(), markdown))
            BRIEFING_VARIANTS.put(db, (_format_for_other_conversations(document), private_markdown))
            if DIGEST_STATE.get(db) == digest_state:
                explained = digest.unexplained_items if classification.explanation else ()
                DIGEST_STATE.put(db, digest.build_next_state(explained))
            if not should_send:
                reason = f"no source has an item, and nothing is new {digest.period}"
                return _record_skip(db, "Quiet", reason, markdown)
            contents = format_count(len(entries), "item") + (
                f", without {', '.join(missing)}" if missing else ""
            )
            channel = briefing.enqueue_message(db, message)
            summary = (
                f"Queued for {channel}: {contents} ({classification.cost}). {classification.note}".strip()
            )
            event_data = {"items": len(entries), "missing": missing, "note": note}
            events.add_event(db, "briefing.done", BRIEFING, summary, get_utc_now(), **event_data)
    return BriefingResult("Sent", summary, markdown)


def _format_for_other_conversations(document: BriefingDocument) -> str:
    """Return the Markdown without private items and commitments, which belong to their own conversation."""
    entries = [
        replace(entry, private=True) if entry.source == COMMITMENTS_SOURCE else entry
        for entry in document.entries
    ]
    return replace(document, entries=entries).to_markdown(redact_private=True, max_lines=MAX_UI_LINES)


def _iter_commitment_entries(briefing: BriefingContext, db: Db) -> Iterator[BriefingEntry]:
    """Yield open commitments, except those from a direct message. Those of other channels are private."""
    config = briefing.setup.config
    private = bool(config.briefing.channel)
    for commitment in nag.list_open(db):
        if not commitment.address and (private or commitment.channel in ("", config.briefing_channel)):
            due = commitment.due_at.astimezone(config.timezone)
            title = commitment.text if commitment.all_day else f"{commitment.text}, by {due:%H:%M}"
            item = BriefingItem(id=str(commitment.id), kind="task", title=title, due=due.date())
            yield BriefingEntry(COMMITMENTS_SOURCE, item, briefing.day, config.timezone, private)


def _classify_entries(
    briefing: BriefingContext,
    entries: Sequence[BriefingEntry],
    digest: Digest,
    llm_error: ModelCallError | None,
) -> _Classification:
    """Reclassify `entries` with the LLM. Entries that it is not sent keep their rule-based bucket."""
    request = ClassificationRequest(entries)
    evidence = (
        truncate_text(item.evidence, digests.MAX_EVIDENCE_LENGTH) for item in digest.unexplained_items
    )
    findings = [json.dumps({"system": text}, ensure_ascii=False) for text in evidence]
    if not entries and not findings:
        return _Classification()
    if llm_error:
        return _build_rules_fallback(llm_error)
    system = build_system_prompt(load_learnings(briefing.runtime, briefing.setup.config.collectors))
    prompt = "\n".join([f"Today is {briefing.day:%A, %Y-%m-%d}.", *request.lines, *findings])
    try:
        response = call_model(briefing.runtime, ModelRequest(BRIEFING, system, prompt, max_calls=1))
    except ModelCallError as error:
        return _build_rules_fallback(error)
    except Exception as error:
        return _build_rules_fallback(ModelCallError(ModelErrorReason.ERROR, format_exception(error)))
    if not (report := request.apply_response(response.text)):
        note = "Classified by rules: the LLM returned an invalid classification."
        return _Classification(note, cost=str(response.spend))
    note = _describe_classification(report, len(request.entries_by_id), len(entries)) if entries else ""
    return _Classification(note, report.explanation if findings else "", str(response.spend))


def _build_rules_fallback(error: ModelCallError) -> _Classification:
    is_disabled = error.reason is ModelErrorReason.NO_MODEL
    return _Classification("Classified by rules." if is_disabled else f"Classified by rules: {error}.")


def _describe_classification(report: ClassificationReport, prompt_count: int, total: int) -> str:
    text = "Classified by the LLM"
    if total > prompt_count:
        text = f"The LLM classified the {prompt_count} most urgent items, and rules the rest"
    if report.unclassified_count:
        text += f"; {format_count(report.unclassified_count, 'item')} that it did not classify went to YOURS"
    if report.overridden_count:
        text += f"; {format_count(report.overridden_count, 'urgent item')} that it skipped went to YOURS"
    if report.unknown_id_count:
        text += f"; it returned {format_count(report.unknown_id_count, 'unknown id')}"
    return f"{text}."


def _record_skip(db: Db, state_name: str, reason: str, markdown: str = "") -> BriefingResult:
    message = f"Nothing was sent: {reason}."
    events.add_event(db, "briefing.skip", BRIEFING, message, get_utc_now(), reason=state_name.lower())
    return BriefingResult(state_name, message, markdown)
