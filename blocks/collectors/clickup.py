"""Open tasks in ClickUp, through its API v2."""

import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from functools import partial
from itertools import chain
from typing import Annotated, cast
from urllib.parse import quote

from pydantic import BeforeValidator, Field, SecretStr

from ...models.briefing.items import BriefingItem, Priority, get_due_sort_key
from ...models.common.config_errors import format_suggestion
from ...models.common.masking import register_secret
from ...models.common.secret_variables import DEFAULT_SECRET_VARIABLES
from ...models.common.times import MINUTE, SECOND, get_utc_now
from .account import AccountCollector, format_login_hint
from .api import Json, JsonApiClient, SecureUrl, convert_rows, get_text, parse_error_body
from .base import CollectorContext
from .errors import CollectorError, TransientError
from .http_client import CollectorResponse
from .login_prompt import LoginPrompt

TOKEN_VARIABLE = DEFAULT_SECRET_VARIABLES["clickup"]["token"]

_PRIORITIES: dict[str, Priority] = {"1": "urgent", "2": "high", "3": "normal", "4": "low"}


def _coerce_to_strings(value: object) -> list[str]:
    """Accept numbers too: ClickUp ids look numeric, so users write them without quotes."""
    return [str(element) for element in (cast(list[object], value) if isinstance(value, list) else [value])]


StringList = Annotated[list[str], BeforeValidator(_coerce_to_strings)]


class ClickUpCollector(AccountCollector):
    """Open tasks in ClickUp."""

    _block_type_name = "Pulse ClickUp Collector"

    token: SecretStr | None = None
    """A personal API token. Default: CLICKUP_API_TOKEN, then the token that `pulse login` saved."""
    workspaces: StringList = []
    """Workspace names or ids. Default: all."""
    lists: StringList = []
    """List ids. Default: all."""
    statuses: StringList = []
    """Only tasks with one of these statuses."""
    only_mine: bool = True
    """Whether to include only tasks that are assigned to the token's owner."""
    days: int | None = Field(default=None, ge=1, le=3660)
    """Only tasks that are overdue, or due within this many days, starting with today."""
    base_url: SecureUrl = "https://api.clickup.com/api/v2"
    """The base URL of the API."""

    @property
    def issuer(self) -> str:
        return f"clickup {self.base_url}"

    def acquire_secret(self, context: CollectorContext, prompt: LoginPrompt) -> str:
        if self._get_configured_token():
            raise CollectorError(f"no sign-in is needed: the collector uses {self._describe_token_source()}")
        prompt.print_text("In ClickUp, open Settings, then Apps, and copy your API token.")
        token = prompt.read_secret("Paste the token (it is not shown): ").strip()
        with self._connect_api(context, token, "copy it again") as api:
            api.get(f"{self.base_url}/user")
        return token

    def run_preflight(self, context: CollectorContext) -> None:
        if not self._get_configured_token():
            self.load_credentials(context)

    def read_items(self, context: CollectorContext) -> Iterator[BriefingItem | str]:
        token = self._get_configured_token()
        hint = f"renew {self._describe_token_source()}" if token else format_login_hint(context)
        with self._connect_api(context, token or self.load_credentials(context).secret, hint) as api:
            query: Json = {"subtasks": "true", "list_ids[]": self.lists, "statuses[]": self.statuses}
            if self.only_mine:
                query["assignees[]"] = api.get(f"{self.base_url}/user")["user"]["id"]
            if self.days:
                query["due_date_lt"] = int(context.get_midnight(self.days).timestamp() * 1000)
            if not (workspace_ids := self._resolve_workspace_ids(api)):
                yield "No task was read: the token has access to no workspace."
            rows = chain.from_iterable(self._iter_task_rows(api, key, query) for key in workspace_ids)
            tasks: dict[str, BriefingItem] = {}  # by id, so that overlapping pages do not hide the limit
            for result in convert_rows(rows, partial(_parse_task, context.zone), "task"):
                if isinstance(result, str):
                    yield result
                    continue
                tasks.setdefault(result.id, result)
                if len(tasks) > self.max_items:
                    break
        yield from sorted(tasks.values(), key=get_due_sort_key)

    def _get_configured_token(self) -> str:
        return (self.token.get_secret_value() if self.token else os.environ.get(TOKEN_VARIABLE, "")).strip()

    def _describe_token_source(self) -> str:
        return "the token in its settings" if self.token else f"the token in {TOKEN_VARIABLE}"

    def _connect_api(self, context: CollectorContext, token: str, hint: str) -> JsonApiClient:
        register_secret(token)
        if not (token and token.isascii() and token.isprintable()) or " " in token:
            raise CollectorError(f"the token is empty or contains an invalid character: {hint}")
        # A personal token is sent without the Bearer scheme, and an OAuth token with it.
        scheme = "" if token.startswith("pk_") else "Bearer "
        build_error = partial(_build_api_error, hint)
        return JsonApiClient("ClickUp", context, [self.base_url], lambda _: token, build_error, scheme=scheme)

    def _resolve_workspace_ids(self, api: JsonApiClient) -> list[str]:
        teams = api.get(f"{self.base_url}/team")["teams"]
        names_by_id = {str(team["id"]): get_text(team, "name") for team in teams}
        selected_ids: list[str] = []
        for workspace in self.workspaces:
            ids = [key for key, name in names_by_id.items() if workspace.casefold() in (key, name.casefold())]
            if not ids:
                hint = format_suggestion(workspace, names_by_id.values())
                raise CollectorError(f"there is no workspace {workspace!r}{hint}")
            selected_ids += ids
        return selected_ids or list(names_by_id)

    def _iter_task_rows(self, api: JsonApiClient, workspace: str, query: Json) -> Iterator[Json]:
        def fetch_page(page_number: int) -> tuple[object, int | None]:
            url = f"{self.base_url}/team/{quote(workspace, safe='')}/task"
            tasks = api.get(url, query | {"page": page_number}).get("tasks")
            return tasks, page_number + 1 if tasks else None  # `last_page` is not always present

        return api.iter_rows(0, fetch_page)


def _build_api_error(hint: str, response: CollectorResponse) -> CollectorError:
    body = parse_error_body(response)
    error = response.to_error(get_text(body, "err"), login_hint=hint)
    if response.status == 429:
        retry_after = MINUTE
        with suppress(KeyError, ValueError, OverflowError, OSError):
            reset_at = datetime.fromtimestamp(float(response.headers["x-ratelimit-reset"]), UTC)
            # The rate limit is per minute, so any other value indicates clock skew.
            retry_after = min(max(reset_at - get_utc_now(), SECOND), MINUTE)
        return TransientError(str(error), retry_after)
    if get_text(body, "ECODE") == "OAUTH_027":  # HTTP 401, although the token is valid
        return CollectorError(f"ClickUp denied access to a workspace or list: {get_text(body, 'err')}")
    return error


def _parse_task(zone: tzinfo, row: Json) -> BriefingItem | None:
    # The API omits closed tasks, but not done ones.
    if get_text(row, "status", "type") in ("done", "closed"):
        return None
    due, assignees = row.get("due_date"), cast(list[Json], row.get("assignees") or [])
    return BriefingItem(
        id=str(row["id"]),
        kind="task",
        title=get_text(row, "name") or "(no title)",
        detail=": ".join(filter(None, (get_text(row, "status", "status"), get_text(row, "text_content")))),
        who=", ".join(get_text(user, "username") or get_text(user, "email") for user in assignees),
        where=get_text(row, "list", "name"),
        url=get_text(row, "url"),
        due=datetime.fromtimestamp(int(due) / 1000, zone).date() if due else None,
        priority=_parse_priority(row.get("priority")),
    )


def _parse_priority(raw_value: object) -> Priority:
    """Accept an object, a number or null."""
    number = cast(Json, raw_value).get("id") if isinstance(raw_value, dict) else raw_value
    return _PRIORITIES.get(str(number), "normal")
