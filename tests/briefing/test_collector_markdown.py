import os
from datetime import date

import pytest

from prefect_pulse.blocks.collectors import markdown
from prefect_pulse.blocks.collectors.errors import CollectorError
from support.collector_helpers import list_titles, run_collector


@pytest.fixture
def collect_notes(home):
    def collect_notes(notes, **settings):
        for name, text in notes.items():
            file = home.resolve_path("notes") / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(text.encode())
        return run_collector(home, "markdown", **{"path": "notes"} | settings)

    return collect_notes


def test_markdown_lists_open_tasks_by_due_date(collect_notes):
    output = collect_notes(
        {
            "a.md": "- [ ] Someday\n- [x] Done\n```\n- [ ] Example\n```\n",
            "work/B.MD": "\ufeff* [ ] Invoice ⏫ 📅 2027-01-02\r\n",
            "c.txt": "- [ ] No note",
        }
    )
    assert [(item.title, item.where, item.due, item.priority) for item in output.items] == [
        ("Invoice ⏫ 📅 2027-01-02", "work/B.MD", date(2027, 1, 2), "high"),
        ("Someday", "a.md", None, "normal"),
    ]
    assert len(collect_notes({}, undated=False).items) == 1
    assert list_titles(collect_notes({}, path="notes/a.md")) == ["Someday"]


@pytest.mark.parametrize("due", ["31/01/2027", "1/31/2027", "31-Jan-2027", "31st of January 2027"])
@pytest.mark.parametrize("space", [" ", "\N{NO-BREAK SPACE}"])
def test_markdown_parses_unambiguous_dates(collect_notes, due, space):
    output = collect_notes({"a.md": f"- [ ] Tax due on {due}".replace(" ", space)})
    assert ([item.due for item in output.items], output.warnings) == ([date(2027, 1, 31)], ())


def test_markdown_warns_about_ambiguous_or_invalid_dates(collect_notes):
    dates = ["due 1/2/2027", "by 15 Jan", "due 2027-02-30", "by 3 decimals", "by 1/2"]
    note = "".join(f"- [ ] Tax {value}\n" for value in dates) + "- [x] Paid due 1/2/2027"
    assert collect_notes({"a.md": note}, undated=False).warnings == (
        "a.md, line 1: '1/2/2027' could be 2 January or 1 February; write it like 2027-01-02.",
        "a.md, line 2: '15 Jan' needs a four-digit year.",
        "a.md, line 3: '2027-02-30' is not a valid date.",
    )


def test_task_id_is_stable_across_note_edits(collect_notes):
    [before] = collect_notes({"a.md": "- [ ] Call Ana"}).items
    after = collect_notes(
        {"a.md": "# Monday\n- [ ] New\n  * [ ] Call  Ana\n- [ ] Call Ana", "b.md": "- [ ] Call Ana"}
    )
    assert after.items[1].id == before.id
    assert len(after.items) == 4


def test_markdown_skips_hidden_excluded_and_vault_notes(collect_notes):
    names = [
        ".trash/a.md",
        "x/Templates/a.md",
        "a.draft.md",
        "vault/Agents/todo/windows/a.md",
        "MyTemplates/a.md",
    ]
    output = collect_notes({name: f"- [ ] {name}" for name in names}, exclude=["templates/", "*.draft.md"])
    assert list_titles(output) == ["MyTemplates/a.md"]


def test_unreadable_note_warns_and_keeps_others(collect_notes, home):
    collect_notes({"a.md": "- [ ] Kept", "big.md": "x" * (markdown.MAX_NOTE_BYTES + 1)})
    os.mkfifo(home.resolve_path("notes/pipe.md"))
    home.resolve_path("notes/loop").symlink_to(".")
    home.resolve_path("notes/lost.md").symlink_to("nowhere")
    output = collect_notes({})
    assert list_titles(output) == ["Kept"]
    assert [warning.split()[0] for warning in output.warnings] == ["big.md", "pipe.md", "lost.md"]


def test_max_items_drops_least_urgent_and_warns(collect_notes):
    notes = {f"{number}.md": "- [ ] Someday" for number in range(9)}
    output = collect_notes(notes | {"z.md": "- [ ] Tax due 2027-01-05"}, max_items=2)
    assert list_titles(output) == ["Tax due 2027-01-05", "Someday"]
    assert "max_items" in output.warnings[0]


def test_missing_directory_raises_error(collect_notes):
    with pytest.raises(CollectorError, match="notes does not exist"):
        collect_notes({})


@pytest.mark.parametrize(
    ("encoding", "warning_count"), [("utf-16", 0), ("utf-32", 1), ("utf-16-le", 1), ("latin-1", 1)]
)
def test_note_is_decoded_by_its_bom_or_warns(home, collect_notes, encoding, warning_count):
    collect_notes({"a.md": ""})
    home.resolve_path("notes/a.md").write_bytes("- [ ] Café".encode(encoding))
    output = collect_notes({})
    assert len(output.warnings) == warning_count
    assert warning_count or list_titles(output) == ["Café"]


def test_directory_without_notes_warns(collect_notes):
    assert collect_notes({"a.txt": ""}).warnings == ("notes contains no Markdown note.",)


def test_symlink_to_outside_directory_warns_unless_excluded(home, collect_notes):
    collect_notes({"a.md": "", "../other/b.md": "- [ ] Call"})
    home.resolve_path("notes/shared").symlink_to(home.resolve_path("other"))
    assert collect_notes({}).warnings == ("shared was skipped: symlinks to directories are not followed.",)
    assert not collect_notes({}, exclude="shared").warnings
