"""Any name or value stays text in the TOML, its comments and the environment file."""

import tomllib

from hypothesis import given, settings
from hypothesis import strategies as st
from import_harness import read_shell_variable

from prefect_pulse.models.common.masking import mask_secrets
from prefect_pulse.models.config.settings import validate_name
from prefect_pulse.models.importers.plan import ImportPlan
from prefect_pulse.models.importers.rendering import render_plan
from prefect_pulse.models.importers.secret_values import Secret, protect_headers
from support.check_helpers import build_check

FRAGMENTS = [
    "\n",
    "\r",
    '"',
    "'",
    "\\",
    "#",
    "$HOME",
    "`",
    "$(",
    "[checks.x]",
    "\x1b",
    "\x7f",
    "\x85",
    "é",
    "日本",
    " ",
    "a",
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), min_size=1).map("".join)


def render_checks(names, settings, is_enabled=True):
    plan = ImportPlan("Tool", "TOOL")
    for name in names:
        with plan.convert_item("checks", name) as item:
            plan.add_table(item, name, settings).is_enabled = is_enabled
            item.notes.append(name)
    return render_plan(plan)


@given(st.lists(TEXTS, min_size=1, max_size=3), TEXTS, st.booleans())
def test_text_round_trips_through_toml(names, text, is_enabled):
    table = {"contains": [text, text], "headers": {text: text}}
    result = render_checks(names, table, is_enabled)
    checks = tomllib.loads(result.toml).get("checks", {})
    assert list(checks.values()) == [table] * len(names) * is_enabled
    assert all(map(validate_name, checks)) and all(line.isprintable() for line in result.report)


@settings(max_examples=30)
@given(TEXTS)
def test_secret_round_trips_through_a_shell(text):
    assert (
        read_shell_variable(render_checks(["a"], {"body": Secret(text)}).render_env_file(), "TOOL_A_BODY")
        == text
    )


def test_names_and_variables_are_unique():
    result = render_checks(
        ["Web", "web", "web-2", "pulse", "Café", "cafe", "監視", "सेवा", "🔥"], {"body": Secret("x")}
    )
    checks = tomllib.loads(result.toml)["checks"]
    assert list(checks) == ["web", "web-2", "web-2-2", "pulse-2", "café", "cafe", "監視", "सेवा", "unnamed"]
    assert len({check["body"]["env"] for check in checks.values()}) == len(checks)


def test_plain_header_value_is_neither_extracted_nor_masked():
    plain = {"X-Mode": "status", "X-Env": "development", "X-Api-Version": "2022-11-28"}
    assert protect_headers(plain) == plain
    build_check("http", url="http://shop.test", headers=plain)
    assert mask_secrets(text := " ".join(plain.values())) == text
    secret = {"X-Api-Key": "letmein", "X-Custom": "a8F3kQ9z", "X-Mode": "a8F3kQ9z", "X-Id": "12345678"}
    assert not any(isinstance(value, str) for value in protect_headers(secret).values())
