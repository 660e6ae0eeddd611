"""Creates a flow run's Prefect artifacts, and updates them in place."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, NamedTuple
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactCollectionFilter
from prefect.exceptions import ObjectNotFound
from pydantic_core import to_json

from ...models.common.text import truncate_text

MAX_ROWS = 500
MAX_CELL_LENGTH = 200
PLACEHOLDER_TEXT = "No data yet. The next run that has a result publishes it here."
_VOLATILE_COLUMNS = ("Reading", "Problem")


class Panel(NamedTuple):
    """One artifact. Prefect renders `description` as Markdown, so untrusted text goes only into tables."""

    key: str
    type: Literal["table", "image", "markdown"]
    description: str
    data: str
    fingerprint: object
    """A change of this value is published immediately. It omits volatile readings, such as a latency."""


class Dashboard:
    """The artifacts of one flow run. Each is updated only when it changes."""

    def __init__(self, client: SyncPrefectClient, run_id: UUID) -> None:
        self._client, self._run_id = client, run_id
        self._published: dict[str, tuple[UUID, Panel]] = {}

    def publish_panels(self, panels: Sequence[Panel], *, include_volatile: bool = True) -> None:
        self._discard_superseded_artifacts()
        for panel in panels:
            artifact_id, published = self._published.get(panel.key, (None, panel))
            if artifact_id is None:
                artifact = ArtifactCreate(
                    key=panel.key,
                    type=panel.type,
                    description=panel.description,
                    data=panel.data,
                    flow_run_id=self._run_id,
                )
                artifact_id = self._client.create_artifact(artifact).id
            elif panel.fingerprint != published.fingerprint or (include_volatile and panel != published):
                update = ArtifactUpdate(data=panel.data, description=panel.description)
                self._client.update_artifact(artifact_id, update)
            else:
                continue
            self._published[panel.key] = artifact_id, panel

    def _discard_superseded_artifacts(self) -> None:
        """Discard each artifact that is no longer the latest of its key, so that it is created again.

        Prefect displays the most recently created artifact of a key, not the most recently updated one.
        """
        latest_ids = _read_latest_ids(self._client, self._published.keys())
        for key, (artifact_id, _) in list(self._published.items()):
            if latest_ids.get(key) != artifact_id:
                with suppress(ObjectNotFound):
                    self._client.delete_artifact(artifact_id)
                del self._published[key]


def create_placeholders(client: SyncPrefectClient, keys: Collection[str]) -> None:
    """Create an artifact for each of `keys` that has none. The UI crashes on the page of such a key."""
    for key in set(keys) - _read_latest_ids(client, keys).keys():
        client.create_artifact(ArtifactCreate(key=key, type="markdown", data=PLACEHOLDER_TEXT))


def build_table_panel(key: str, description: str, rows: Sequence[Mapping[str, str]]) -> Panel:
    truncated = [
        {name: truncate_text(cell, MAX_CELL_LENGTH) for name, cell in row.items()} for row in rows[:MAX_ROWS]
    ]
    suffix = f" The worst {MAX_ROWS} are listed." if len(rows) > MAX_ROWS else ""
    stable_cells = [
        [cell for name, cell in row.items() if name not in _VOLATILE_COLUMNS] for row in truncated
    ]
    return Panel(key, "table", description + suffix, to_json(truncated).decode(), (description, stable_cells))


def _read_latest_ids(client: SyncPrefectClient, keys: Collection[str]) -> dict[str, UUID]:
    if not keys:
        return {}
    key_filter: Any = ArtifactCollectionFilter.model_validate({"key": {"any_": list(keys)}})
    return {item.key: item.latest_id for item in client.read_latest_artifacts(artifact_filter=key_filter)}
