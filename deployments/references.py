"""Keeps references in Prefect valid: the deployment IDs in automations, and the links to artifacts."""

import json
import logging
import re
from itertools import count
from math import inf
from time import monotonic
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.events.schemas.automations import AutomationCore

from ..models.common.times import get_utc_now
from ..store import Store, events
from ..store.prefect_state import DEPLOYMENT_IDS
from ..tasks.orchestration.artifacts import create_placeholders
from ..tasks.orchestration.client import format_api_error
from .registration import PAGE_SIZE, RegisteredDeployments

log = logging.getLogger(__name__)

REPAIR_INTERVAL_S = 300
"""`upkeep` or a user may delete the last artifact of a key at any time."""
MAX_IDS_PER_DEPLOYMENT = 10
_ARTIFACT_LINK = re.compile(r"/artifacts/key/([a-z0-9-]+)")


class ReferenceRepairer:
    def __init__(self, client: SyncPrefectClient, store: Store) -> None:
        self._client, self._store = client, store
        self._deployment_ids: set[UUID] = set()
        self._next_repair_at = -inf

    def repair_if_due(self, registered: RegisteredDeployments) -> None:
        """Repair the references if the deployments have changed, or `REPAIR_INTERVAL_S` has elapsed."""
        deployment_ids = {deployment.id for deployment in registered.values()}
        if deployment_ids == self._deployment_ids and monotonic() < self._next_repair_at:
            return
        descriptions = " ".join(deployment.description or "" for deployment in registered.values())
        try:
            create_placeholders(self._client, _ARTIFACT_LINK.findall(descriptions))
            relink_automations(self._client, self._store, registered)
        except httpx.HTTPStatusError as error:
            if error.response.is_server_error:
                raise
            # A key that may not edit automations must still be able to run flows.
            log.warning("Cannot update Prefect's automations or artifacts: %s", format_api_error(error))
        self._deployment_ids, self._next_repair_at = deployment_ids, monotonic() + REPAIR_INTERVAL_S


def relink_automations(client: SyncPrefectClient, store: Store, registered: RegisteredDeployments) -> None:
    """Record the deployments' IDs, and replace their former IDs in every automation.

    A deployment that is deleted and registered again gets a new ID, and Prefect keeps using the old one.
    """
    with store.read_transaction() as db:
        previous = DEPLOYMENT_IDS.get(db) or {}
    updated, replacements = dict(previous), dict[str, str]()
    for name, deployment in registered.items():
        current_id = str(deployment.id)
        former_ids = [former_id for former_id in previous.get(name, []) if former_id != current_id]
        updated[name] = [*former_ids, current_id][-MAX_IDS_PER_DEPLOYMENT:]
        replacements |= dict.fromkeys(former_ids, current_id)
    if updated == previous:
        return
    automation_names = _replace_ids(client, replacements) if replacements else []
    with store.write_transaction() as db:
        DEPLOYMENT_IDS.put(db, updated)
        for name in automation_names:
            text = f"The automation {name!r} referred to a deleted deployment, and now uses its replacement."
            events.add_event(db, "prefect.relinked", "prefect", text, get_utc_now(), automation=name)


def _replace_ids(client: SyncPrefectClient, replacements: dict[str, str]) -> list[str]:
    """Apply `replacements` to the triggers and actions of all automations. Return the changed ones' names."""
    pattern, changed_names = re.compile("|".join(replacements)), list[str]()
    for offset in count(step=PAGE_SIZE):
        # Raw JSON, because Prefect's client cannot parse the action types that only a newer server has.
        body = {"sort": "NAME_ASC", "offset": offset, "limit": PAGE_SIZE}
        page = client.request("POST", "/automations/filter", json=body).json()
        for automation in page:
            fields = {key: automation[key] for key in AutomationCore.model_fields if key in automation}
            text, match_count = pattern.subn(lambda match: replacements[match[0]], json.dumps(fields))
            if match_count:
                path_params = {"id": automation["id"]}
                client.request("PUT", "/automations/{id}", path_params=path_params, json=json.loads(text))
                changed_names.append(automation["name"])
        if len(page) < PAGE_SIZE:
            break
    return changed_names
