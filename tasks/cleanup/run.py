"""The steps of a `cleanup` run."""

from collections.abc import Sequence
from functools import partial

from ...models.cleanup import CacheReport, CleanupResult, CleanupSettings, CleanupState
from ...models.common.base import PulseError
from ...models.common.quantities import format_size
from ...models.common.times import get_utc_now
from ...models.deployment_names import CLEANUP
from ...models.notifications.notification import Message, MessageSection
from ...store import events
from ...store.cleanup import NOTIFIED_STATE
from ..notifications.enqueue import enqueue_report
from ..orchestration.task import run_as_task
from ..runtime.context import Runtime
from ..vault import Vault
from .cache_tools import MANUAL_COMMANDS, clean_with_tool, find_process_using
from .caches import CacheDirectory
from .files import CacheUsage, delete_unused, scan_cache


def clean_cache(runtime: Runtime, cache: CacheDirectory, *, dry_run: bool) -> CacheReport:
    """Measure `cache` and delete its unused files if allowed, in a task named after the cache."""
    summarize = partial(CacheReport.format_summary, age=runtime.config.cleanup.older_than)
    return run_as_task(cache.kind.name, partial(_clean_cache, runtime, cache, dry_run=dry_run), summarize)


def record_reports(
    runtime: Runtime, reports: Sequence[CacheReport], *, dry_run: bool, scheduled: bool
) -> CleanupResult:
    """Record the `cleanup.finished` event, and queue a notification if one is due and `dry_run` is false."""
    settings = runtime.config.cleanup
    message = _build_message(reports, settings)
    lines = [f"{section.heading}: {section.text}." for section in message.sections]
    with runtime.store.write_transaction() as db:
        should_notify, state = (NOTIFIED_STATE.get(db) or CleanupState()).apply_reports(reports, settings)
        if dry_run:
            lines.append("This was a dry run.")
        else:
            NOTIFIED_STATE.put(db, state)
            if should_notify:
                channel = enqueue_report(runtime, db, CLEANUP, message, settings.channel, scheduled=scheduled)
                lines.append(f"Queued for {channel}.")
            else:
                lines.append("No notification sent: no new error, and the change is below report_over.")
        summary = "\n".join([f"{message.title}.", *lines])
        events.add_event(db, "cleanup.finished", CLEANUP, summary, get_utc_now(), caches=reports)
    success_name = "Cleaned" if any(report.freed for report in reports) else "Measured"
    return CleanupResult("Failed" if state.errors else success_name, summary, reports)


def _clean_cache(runtime: Runtime, cache: CacheDirectory, *, dry_run: bool) -> CacheReport:
    settings = runtime.config.cleanup
    cutoff = (get_utc_now() - settings.older_than).timestamp()
    build_report = partial(CacheReport, name=cache.kind.name, path=str(cache.path))
    try:
        if cache.path.is_absolute() and not cache.path.exists():
            return build_report(skip_reason=f"directory not found; check cleanup.paths.{cache.kind.name}")
        if reason := cache.get_rejection_reason([runtime.home.path, Vault.from_runtime(runtime).root]):
            return build_report(error=f"refused as no cache, since {reason}")
        before = scan_cache(cache, cutoff)
        build_report = partial(build_report, size=before.size, unused=before.unused)
        if not before.unused:
            return build_report()
        if skip_reason := _get_skip_reason(cache, before, settings):
            return build_report(skip_reason=skip_reason)
        if dry_run:
            return build_report(skip_reason="not deleted in a dry run")
        used_tool = not before.has_external_link and clean_with_tool(cache, settings.older_than)
        if not used_tool:
            delete_unused(cache, before.deletable_parts, cutoff)
        after = scan_cache(cache, cutoff)
        note = f"not removed by the {cache.kind.name} cleanup command" if used_tool and after.unused else ""
        freed = max(before.size - after.size, 0)
        return build_report(size=after.size, unused=after.unused, freed=freed, skip_reason=note)
    except PulseError as error:
        return build_report(error=str(error))
    except OSError as error:
        return build_report(error=f"{error.filename or 'it'}: {error.strerror}")


def _get_skip_reason(cache: CacheDirectory, usage: CacheUsage, settings: CleanupSettings) -> str | None:
    """Return why the unused files are kept, or None. Raise `PulseError` if the user must fix the cause."""
    name = cache.kind.name
    if not usage.deletable_parts:
        return f"partly in use, and {name} can only clear the entire cache, with: {MANUAL_COMMANDS[name]}"
    if name not in settings.delete:
        return f'to enable deletion, add "{name}" to cleanup.delete'
    if cache.has_symlink_in_path:
        real_path = cache.path.resolve()
        raise PulseError(f"nothing is deleted through a link; set cleanup.paths.{name} to {real_path}")
    return f"skipped: in use by {process}" if (process := find_process_using(cache)) else None


def _build_message(reports: Sequence[CacheReport], settings: CleanupSettings) -> Message:
    freed, unused = sum(report.freed for report in reports), sum(report.unused for report in reports)
    parts = [f"freed {format_size(freed)}"] if freed else []
    parts += [f"{format_size(unused)} could be freed"] if unused else []
    title = f"Caches: {', and '.join(parts) or ('nothing to free' if reports else 'none found')}"
    sections = tuple(
        MessageSection(heading=f"{cache.name} ({cache.path})", text=cache.format_summary(settings.older_than))
        for cache in sorted(reports, key=lambda report: -report.unused - report.freed)
    )
    return Message(title=title, sections=sections)
