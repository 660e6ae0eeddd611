"""The `upkeep` flow."""

from ..models.common.run_result import RunResult
from ..models.common.times import get_utc_now
from ..models.deployment_names import UPKEEP
from ..store import events
from ..tasks.orchestration.client import get_run_client
from ..tasks.runtime.context import Runtime
from ..tasks.upkeep import RUN_RETENTION, purge_runs, purge_store
from ._flow import pulse_flow


@pulse_flow(UPKEEP)
def upkeep() -> RunResult:
    """Delete expired data from Pulse's database and from Prefect's."""
    runtime, now = Runtime.get_current(), get_utc_now()
    deleted = purge_store(runtime, now)
    if client := get_run_client():
        deleted["Prefect runs"] = purge_runs(client, now - min(RUN_RETENTION, runtime.config.keep))
    summary = ", ".join(f"{category}: {row_count:,}" for category, row_count in deleted.items() if row_count)
    text = f"Deleted expired data ({summary})." if summary else "No data has expired."
    with runtime.store.write_transaction() as db:
        events.add_event(db, "upkeep.finished", "upkeep", text, get_utc_now(), deleted=deleted)
    return RunResult("Completed", text)
