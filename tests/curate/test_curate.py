import io
import json
import os
import re
import threading
import time
import tracemalloc
from datetime import timedelta
from uuid import uuid4

import pytest
import time_machine
from hypothesis import given, settings
from hypothesis import strategies as st

from fakes.anthropic import FakeAnthropic, build_error_response, build_text_reply
from prefect_pulse.deployments.catalogue import find_deployment
from prefect_pulse.flows import RunContext, current_run_context
from prefect_pulse.flows.curate import curate as curate_flow
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.curate.settings import CurateSettings, SessionSummary
from prefect_pulse.models.curate.transcripts import (
    MAX_HEAD_LENGTH,
    MAX_LINE_BYTES,
    MAX_MIDDLE_LENGTH,
    MAX_TAIL_LENGTH,
    TranscriptExcerpt,
    TurnSample,
)
from prefect_pulse.store import events

REPLY = """TITLE: Choose the database
SUMMARY: They compared two.
DECISION: Use PostgreSQL, for its locks.
LESSON: SQLite has one writer.
OPEN: Write the migration."""


def build_line(role, content, cwd="/code/shop", **fields):
    message = {"role": role, "content": content}
    record = {"cwd": cwd, "gitBranch": "main", "type": role, "message": message, "uuid": str(uuid4())}
    return json.dumps(record | fields) + "\n"


def build_exchange(topic, **fields):
    answer = [{"type": "text", "text": f"About {topic}: I would use PostgreSQL, since it has row locks."}]
    return build_line("user", f"Which database suits {topic}?", **fields) + build_line(
        "assistant", answer, **fields
    )


def parse_excerpt(text):
    return TranscriptExcerpt(io.BytesIO(text if isinstance(text, bytes) else text.encode()))


@pytest.fixture(scope="module")
def server():
    with FakeAnthropic() as model:
        yield model


@pytest.fixture
def harness(configure, server, tmp_path, monkeypatch, now):
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / "claude"))
    server.calls.clear()
    server.default_reply = REPLY
    with time_machine.travel(now) as clock:
        yield CurateHarness(configure, server, tmp_path / "claude/projects", clock)


class CurateHarness:
    def __init__(self, configure, model, directory, clock):
        self.configure, self.model, self.directory, self.clock = configure, model, directory, clock

    def append_transcript(self, name, text, hours=5):
        file = self.directory / "-code-shop" / f"{name}.jsonl"
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a") as stream:
            stream.write(text)
        os.utime(file, (time.time() - hours * 3600,) * 2)
        return file

    def run_curate(self, table="", brain="", stop=None, **options):
        brain = f'[brain]\nbase_url = "{self.model.url}"\napi_key = "{self.model.key}"\n{brain}'
        self.runtime = self.configure(f'timezone = "UTC"\n[curate]\n{table}\n{brain}')
        self.vault = self.runtime.home.path / "vault"
        with current_run_context.set(RunContext(stop=stop or threading.Event())):
            return curate_flow.fn(**options)

    def advance_day(self):
        self.clock.shift(timedelta(days=1))

    @property
    def prompts(self):
        return [call["messages"][0]["content"] for call in self.model.calls]

    @property
    def notes(self):
        """The notes by path. Asserts that every link resolves."""
        notes = {str(file.relative_to(self.vault)): file.read_text() for file in self.vault.rglob("*.md")}
        for target in re.findall(r"\[\[([^|\]]+)", "".join(notes.values())):
            assert f"{target}.md" in notes
        return notes

    def list_events(self, event_type):
        with self.runtime.store.read_transaction() as db:
            return events.find_events(db, types=[event_type])


def test_curate_is_disabled_until_configured(configure):
    with pytest.raises(PulseError, match=r"\[curate\]"):
        find_deployment(configure().resolved, "curate")
    assert find_deployment(configure("[curate]").resolved, "curate").load_flow() is curate_flow


def test_curate_writes_linked_notes_once(harness):
    harness.append_transcript("a", build_exchange("orders"), hours=9)
    harness.append_transcript("b", build_exchange("stock"))
    harness.append_transcript("live", build_exchange("today"), hours=0.5)
    harness.append_transcript("agent-1", build_exchange("a subagent"))
    harness.append_transcript("a/subagents/agent-2", build_exchange("a subagent"))
    harness.append_transcript("hello", build_line("user", "hi") + build_line("assistant", "Hello"))
    assert harness.run_curate().state_name == "Curated"
    assert curate_flow.fn().state_name == "Unchanged"
    assert len(harness.prompts) == 2
    first = "Sessions/shop/2027-01-04 Choose the database"
    second = harness.notes[f"{first} (2).md"]
    assert f"Previous session: [[{first}|" in second
    assert "Project: [[Projects/shop|shop]]" in second
    assert (
        "## Decisions\n\n- Use PostgreSQL, for its locks.\n\n## Lessons\n\n- SQLite has one writer." in second
    )
    assert "## Open ends\n\n- Write the migration." in second
    assert f"[[{first} (2)|" in harness.notes["Projects/shop.md"]


def test_resumed_session_sends_only_new_turns(harness):
    harness.append_transcript("a", build_exchange("orders"))
    harness.run_curate()
    harness.append_transcript("a", build_line("user", "/exit"), hours=4)
    harness.run_curate()
    harness.append_transcript("a", build_exchange("refunds", cwd="/code/shop/src"), hours=3)
    harness.run_curate()
    _, resumed = harness.prompts
    assert "refunds" in resumed and "orders" not in resumed
    assert sum("Continues: [[Sessions/shop/" in text for text in harness.notes.values()) == 1


def test_forked_or_rewritten_transcript_skips_summarized_turns(harness):
    history = build_exchange("orders")
    original = harness.append_transcript("a", history + build_exchange("stock") + build_exchange("prices"))
    harness.run_curate()
    harness.append_transcript("fork", history + build_exchange("refunds"), hours=4)
    original.unlink()
    harness.append_transcript("a", history + build_exchange("taxes"), hours=3)
    harness.run_curate()
    topics = [re.findall(r"suits (\w+)", prompt) for prompt in harness.prompts]
    assert topics == [["orders", "stock", "prices"], ["refunds"], ["taxes"]]


def test_prompt_omits_secrets_and_non_message_content(harness):
    token = "ghp_" + "a1B2" * 9
    harness.append_transcript(
        "a",
        build_line("user", "It is password=hunter2hunter2 <system-reminder>HIDDEN</system-reminder>")
        + build_line("user", f"{'x ' * 745}{token}")
        + build_line("user", [{"type": "tool_result", "content": "HIDDEN"}])
        + build_line(
            "assistant", [{"type": "thinking", "thinking": "HIDDEN"}, {"type": "tool_use", "input": "HIDDEN"}]
        )
        + "".join(
            build_line("user", "HIDDEN", **{flag: True})
            for flag in ("isMeta", "isSidechain", "isCompactSummary")
        )
        + build_line("progress", "HIDDEN")
        + build_exchange("orders"),
    )
    harness.run_curate()
    assert "password=***" in harness.prompts[0]
    assert not re.search("hunter2|ghp_|HIDDEN", harness.prompts[0])


def test_session_in_excluded_directory_is_not_sent(harness):
    harness.append_transcript(
        "a", build_exchange("orders") + build_exchange("salaries", cwd="/code/Clients/acme/src")
    )
    assert "1 excluded" in harness.run_curate('exclude = "clients"').message
    harness.append_transcript("a", build_exchange("stock"))
    harness.run_curate('exclude = ["/code/clients/*"]')
    assert not harness.prompts


@pytest.mark.parametrize(
    ("exclusion", "directory"),
    [
        ("~/link", "disk/clients/acme"),
        ("$HOME/clients", "clients"),
        ("Acme [old]", "Acme [old]"),
        ("./clients/", "clients"),
        ("café", "cafe\u0301"),
    ],
)
def test_exclusion_matches_equivalent_paths(tmp_path, monkeypatch, exclusion, directory):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "link").symlink_to("disk/clients")
    is_excluded = CurateSettings(exclude=exclusion).is_excluded
    assert is_excluded(f"{tmp_path}/{directory}/src") and not is_excluded(f"{tmp_path}/disk/shop")


def test_first_run_applies_limits_and_deferred_sessions_do_not_expire(harness):
    for number in range(300):
        harness.append_transcript(f"old-{number}", build_exchange("history"), hours=24 * 8 + number)
    for number in range(3):
        harness.append_transcript(f"new-{number}", build_exchange(f"topic{number}"), hours=165 - number)
    assert re.match(
        r"3 sessions would be sent to \S+ for at most \$0.01", harness.run_curate(dry_run=True).message
    )
    assert not harness.prompts
    for _ in range(2):
        message = harness.run_curate("max_calls_per_day = 2").message
    assert "1 session, because curate.max_calls_per_day is 2" in message
    assert "300 older than curate.look_back" in message
    harness.advance_day()
    harness.run_curate("max_calls_per_day = 2")
    assert [re.search(r"topic\d", prompt)[0] for prompt in harness.prompts] == ["topic0", "topic1", "topic2"]


def test_curate_resumes_after_budget_limit_outage_or_stop(harness):
    harness.append_transcript("a", build_exchange("orders"))
    assert "half of today's share" in harness.run_curate(brain="monthly_budget_usd = 0.01").message
    (stop := threading.Event()).set()
    assert harness.run_curate(stop=stop).state_name == "Postponed"
    assert not harness.prompts
    harness.model.queue_replies(build_error_response(401))
    assert harness.run_curate().state_name == "Postponed"
    harness.advance_day()
    assert harness.run_curate().state_name == "Curated"


def test_refused_transcript_is_abandoned_without_blocking_others(harness):
    harness.model.default_reply = lambda body: (
        build_text_reply("", "refusal") if "poison" in str(body) else REPLY
    )
    harness.append_transcript("a", build_exchange("poison"), hours=9)
    harness.append_transcript("b", build_exchange("orders"))
    for _ in range(4):
        harness.run_curate()
        harness.advance_day()
    assert ["poison" in prompt for prompt in harness.prompts] == [True, False, True, True]
    assert len(harness.list_events("curate.abandoned")) == 1


def test_concurrent_run_does_not_summarize_same_session(harness):
    harness.append_transcript("a", build_exchange("orders"))
    harness.model.queue_replies(lambda body: curate_flow.fn() and REPLY)
    harness.run_curate()
    assert len(harness.prompts) == 1


def test_vault_error_keeps_note_and_stops_llm_calls(harness, home):
    harness.append_transcript("a", build_exchange("orders"), hours=9)
    harness.append_transcript("b", build_exchange("stock"))
    (home.path / "vault").touch()
    assert [harness.run_curate().state_name, harness.run_curate().state_name, len(harness.prompts)] == [
        "Failed",
        "Failed",
        1,
    ]
    assert len(harness.list_events("alert.trouble")) == 1
    (home.path / "vault").unlink()
    harness.run_curate()
    assert (len(harness.prompts), len(harness.notes)) == (2, 3)


def test_curate_keeps_user_edits_and_does_not_link_deleted_notes(harness):
    harness.append_transcript("a", build_exchange("orders"))
    harness.run_curate()
    (harness.vault / "Projects/shop.md").write_text("Mine")
    next(harness.vault.glob("Sessions/*/*.md")).unlink()
    harness.append_transcript("b", build_exchange("stock"))
    harness.model.queue_replies("TITLE: Stock")
    harness.run_curate()
    assert harness.notes["Projects/shop.md"] == "Mine"
    assert len(harness.notes) == 2


def test_titles_are_escaped_and_project_names_are_unique(harness):
    harness.model.default_reply = (
        "TITLE: ../../a/b [[x]] #1\nLESSON: see ![i](http://example.test/i.png) and [[nowhere]]"
    )
    harness.append_transcript("a", build_exchange("orders", cwd="/work/api"), hours=9)
    harness.append_transcript("b", build_exchange("stock", cwd="/play/API"))
    harness.run_curate()
    assert {"Projects/api.md", "Projects/API (play).md"} < harness.notes.keys()
    assert len(list(harness.vault.glob("Sessions/*/*.md"))) == 2
    assert "![i](" not in "".join(harness.notes.values())


def test_missing_directory_fails_flow_and_names_key(harness):
    harness.run_curate()
    result = curate_flow.fn()
    assert result.is_failed and "curate.transcripts" in result.message


def test_parse_reply_accepts_markdown_and_unlabelled_text():
    summary = SessionSummary.parse_reply(
        "**Title:** A\n## Decisions\n- one\n- two\n1. LESSON: three\nOpen ends: none"
    )
    assert summary == SessionSummary(title="A", decisions=("one", "two"), lessons=("three",))
    assert SessionSummary.parse_reply("Open the door.\nJust prose.") == SessionSummary(
        summary="Open the door. Just prose."
    )


def test_excerpt_skips_invalid_lines_and_stops_before_partial_line():
    invalid_lines = b'\xff\xfe\n[1]\n{"type":"user","message":7}\n{"type":[]}\n' + b"[" * 100_000 + b"\n"
    complete_lines = (
        b"\xef\xbb\xbf"
        + build_exchange("orders").replace("\n", "\r\n").encode()
        + invalid_lines
        + build_exchange("\ud83d").encode()
    )
    excerpt = parse_excerpt(complete_lines + b'{"type":"user","mess')
    assert (excerpt.sample.turn_count, excerpt.read_to) == (4, len(complete_lines))
    assert excerpt.sample.format_text().encode()


def test_excerpt_reads_start_of_long_line_in_bounded_memory():
    pasted = [{"type": "text", "text": "Look at this"}, {"type": "image", "data": "A" * 16 * MAX_LINE_BYTES}]
    stream = io.BytesIO((build_line("user", pasted) + build_exchange("orders")).encode())
    tracemalloc.start()
    excerpt = TranscriptExcerpt(stream)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * MAX_LINE_BYTES
    assert excerpt.sample.format_text().startswith("USER: Look at this\n\nUSER: Which database")


@settings(max_examples=15)
@given(st.lists(st.integers(1, 6000), min_size=1, max_size=8), st.integers(1, 800))
def test_sample_is_bounded_and_keeps_first_and_last_turn(lengths, turns):
    sample = TurnSample()
    for number in range(turns):
        sample.add_turn("assistant", "x" * lengths[number % len(lengths)], "")
    numbers = [turn.number for turn in sample.turns]
    assert (numbers[0], numbers[-1], numbers) == (0, turns - 1, sorted(set(numbers)))
    assert len(sample.format_text()) <= MAX_HEAD_LENGTH + MAX_MIDDLE_LENGTH + MAX_TAIL_LENGTH


def test_excerpt_includes_only_prompts_that_the_user_queued():
    attachments = [
        {"prompt": "as text", "commandMode": "prompt", "origin": {"kind": "human"}},
        {"prompt": [{"type": "text", "text": "as blocks"}]},
        {"prompt": "from a task", "commandMode": "task-notification"},
        {"prompt": "from a peer", "origin": {"kind": "peer"}},
        {"prompt": "inserted", "isMeta": True},
    ]
    records = ({"type": "attachment", "attachment": {"type": "queued_command"} | row} for row in attachments)
    excerpt = parse_excerpt("\n".join(map(json.dumps, records)))
    assert excerpt.sample.format_text() == "USER: as text\n\nUSER: as blocks"
