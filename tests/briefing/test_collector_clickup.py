from datetime import date, timedelta

import pytest
from login_helpers import list_titles, make_context, make_paste_prompt

from fakes.accounts import install_ca
from fakes.clickup import OTHER_USER, FakeClickUp
from fakes.server import Response
from prefect_pulse.blocks.collectors.clickup import ClickUpCollector
from prefect_pulse.blocks.collectors.errors import CollectorError, SignInExpiredError, TransientError


@pytest.fixture
def clickup(tmp_path, monkeypatch):
    install_ca(tmp_path, monkeypatch)
    monkeypatch.delenv("CLICKUP_API_TOKEN", raising=False)
    with FakeClickUp() as clickup:
        yield clickup


@pytest.fixture
def collect_items(clickup, home):
    return lambda **settings: ClickUpCollector(**clickup.settings | settings).collect_items(
        make_context(home)
    )


def test_clickup_lists_own_open_tasks_by_due_date(clickup, collect_items):
    clickup.add_task("Some day")
    clickup.add_task("Subtask", "2027-01-04T23:30Z", parent="9001x0", text_content="Two\nlines")
    clickup.add_task("Overdue", "2027-01-01T03:00Z", workspace="9002")
    clickup.add_task("Hers", assignees=[OTHER_USER])
    clickup.add_task("Done", status=("shipped", "done"))
    clickup.add_task("Closed", status=("closed", "closed"))
    output = collect_items()
    assert list_titles(output) == ["Overdue", "Subtask", "Some day"]
    assert [item.due for item in output.items] == [date(2027, 1, 1), date(2027, 1, 5), None]
    task = output.items[1]
    assert (task.detail, task.who, task.where) == ("to do: Two lines", "Ada Lovelace", "Sprint")
    assert "Hers" in list_titles(collect_items(only_mine=False))
    assert list_titles(collect_items(days=1)) == ["Overdue"]


def test_clickup_parses_priority_object_number_and_null(clickup, collect_items):
    for priority in ({"id": "1", "priority": "urgent"}, 2, None, {"id": "4", "priority": "low"}):
        clickup.add_task("Task", priority=priority)
    assert [item.priority for item in collect_items().items] == ["urgent", "high", "normal", "low"]


def test_clickup_filters_by_workspace_list_and_status(clickup, collect_items):
    clickup.add_task("First", list={"id": "16", "name": "Bugs"})
    clickup.add_task("Second", workspace="9002", status=("review", "custom"))
    assert list_titles(collect_items(lists=16)) == list_titles(collect_items(workspaces=[9001])) == ["First"]
    assert (
        list_titles(collect_items(statuses="review"))
        == list_titles(collect_items(workspaces="team 9002"))
        == ["Second"]
    )
    with pytest.raises(CollectorError, match="no workspace 'Acme'; choose from Team 9001, Team 9002"):
        collect_items(workspaces="Acme")


@pytest.mark.parametrize("sends_last_page", [False, True])
def test_clickup_paginates_until_max_items(clickup, collect_items, sends_last_page):
    clickup.sends_last_page = sends_last_page
    for number in range(300):
        clickup.add_task(f"Task {number}")
    assert len(collect_items().items) == 300
    clickup.requests.clear()
    assert collect_items(max_items=50).warnings == ("Further items were omitted: max_items is 50.",)
    assert len(clickup.find_requests("/task")) == 1


def test_clickup_counts_malformed_task(clickup, collect_items):
    clickup.add_task("Odd", due_date="soon")
    clickup.add_task("Fine")
    output = collect_items()
    assert (list_titles(output), output.warnings) == (["Fine"], ("1 task could not be read.",))


def test_clickup_rate_limit_sets_retry_after(clickup, collect_items):
    clickup.quota = 2
    with pytest.raises(TransientError, match="Rate limit reached") as raised:
        collect_items()
    assert timedelta(seconds=20) < raised.value.retry_after <= timedelta(seconds=42)


def test_clickup_page_without_task_list_is_transient_error(clickup, collect_items):
    clickup.faults["/task"] = Response({"err": "Internal error"})
    with pytest.raises(TransientError, match="without a result list"):
        collect_items()


def test_clickup_denied_workspace_is_not_token_error(clickup, collect_items):
    clickup.faults["/task"] = clickup.build_error(401, "Team not authorized", "OAUTH_027")
    with pytest.raises(CollectorError, match="denied access to a workspace") as raised:
        collect_items()
    assert not isinstance(raised.value, SignInExpiredError)


def test_clickup_token_error_names_its_source(collect_items, monkeypatch):
    with pytest.raises(SignInExpiredError, match="renew the token in its settings"):
        collect_items(token="pk_183_REVOKED")
    monkeypatch.setenv("CLICKUP_API_TOKEN", "pk_183_REVOKED\n")
    with pytest.raises(SignInExpiredError, match="renew the token in CLICKUP_API_TOKEN"):
        collect_items(token=None)
    with pytest.raises(CollectorError, match="invalid character"):
        collect_items(token="pk_183\nREVOKED")


def test_clickup_login_stores_only_valid_token(clickup, collect_items, home):
    collector = ClickUpCollector(base_url=clickup.settings["base_url"])
    with pytest.raises(SignInExpiredError, match="copy it again"):
        collector.log_in(make_context(home), make_paste_prompt(lambda _: "pk_183_MISTYPED"))
    with pytest.raises(SignInExpiredError, match="not signed in"):
        collect_items(token=None)
    collector.log_in(make_context(home), make_paste_prompt(lambda _: f" {clickup.token}\r"))
    assert collect_items(token=None).items == ()
    clickup.token = "pk_183_REGENERATED"
    with pytest.raises(SignInExpiredError, match="pulse login work"):
        collect_items(token=None)


def test_clickup_warns_without_workspaces(clickup, collect_items):
    clickup.workspaces.clear()
    assert "no workspace" in collect_items().warnings[0]


def test_clickup_duplicate_tasks_do_not_hide_max_items(clickup, collect_items):
    clickup.add_task("First")
    clickup.add_task("Second", workspace="9002")
    assert "max_items is 1" in collect_items(workspaces=["9001", "9001", "9002"], max_items=1).warnings[0]
