import pytest

from prefect_pulse.models.common.checkboxes import iter_checkboxes


@pytest.mark.parametrize(("opening", "closing"), [("```", "```"), ("<!--", "-->")])
def test_only_closed_fence_or_comment_hides_tasks(opening, closing):
    markdown = f"{opening}\n- [ ] example\n{closing}\n{opening}\n- [ ] file taxes\n"
    assert [(box.line, box.text) for box in iter_checkboxes(markdown)] == [(5, "file taxes")]
