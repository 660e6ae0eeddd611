"""The JSON Schema of pulse.toml, and the reference generated from it."""

import json
import tomllib
from pathlib import Path

import pytest
from e2e.test_docs import list_examples
from jsonschema import Draft7Validator

from prefect_pulse.blocks.channels import CHANNEL_TYPES
from prefect_pulse.blocks.collectors import COLLECTOR_TYPES
from prefect_pulse.cli.schema import schema as print_schema
from prefect_pulse.models.common.config_errors import ConfigError
from prefect_pulse.tasks.checks import list_check_types
from prefect_pulse.tasks.config import defaults
from prefect_pulse.tasks.config.schema import build_config_schema

ROOT = Path(__file__).parents[2]
REGENERATE_HINT = "run: pulse schema > pulse.schema.json && pulse schema --markdown > docs/reference.md"


@pytest.fixture(scope="module")
def schema():
    return build_config_schema()


def list_schema_errors(schema, toml):
    # Editors pass TOML dates and times to the schema as strings.
    table = json.loads(json.dumps(tomllib.loads(toml), default=str))
    return [error.message for error in Draft7Validator(schema).iter_errors(table)]


def test_shipped_schema_and_reference_are_current(schema, home, capsys):
    Draft7Validator.check_schema(schema)
    for markdown, file in ((False, defaults.SCHEMA_PATH), (True, ROOT / "docs/reference.md")):
        print_schema(markdown=markdown)
        is_current = capsys.readouterr().out == file.read_text()
        assert is_current, REGENERATE_HINT


def test_schema_includes_every_type(schema):
    for key, types in {
        "checks": list_check_types(),
        "channels": CHANNEL_TYPES,
        "collectors": COLLECTOR_TYPES,
    }.items():
        variants = schema["properties"][key]["additionalProperties"]["anyOf"]
        assert {variant["title"] for variant in variants} >= set(types)


@pytest.mark.parametrize("toml", list_examples("toml"))
def test_documented_examples_match_schema(toml, schema):
    assert list_schema_errors(schema, toml) == []


def test_initial_config_matches_referenced_schema(home):
    defaults.write_initial_config(home)
    (home.path / "pulse.schema.json").write_text("of an older release")
    defaults.copy_schema(home)
    text = home.config.read_text()
    directive, file = text.splitlines()[0].split()
    assert directive == "#:schema"
    assert list_schema_errors(json.loads((home.path / file).read_text()), text) == []


@pytest.mark.parametrize(
    ("is_valid", "toml"),
    [
        (
            True,
            'checks.a = { type = "HTTP", url = { env = "HOME_URL" }, method = "Post", status = 200 }',
        ),
        (True, 'checks.a = { type = "disk", every = 90, warn = "70%", paths = "/", severity = "Critical" }'),
        (True, 'checks.a = { type = "tcp", host = "127.0.0.1:22" }'),
        (True, 'checks.a = { type = "command", command = ["sleep", 1, { env = "HOME_URL" }] }'),
        (True, 'channels.a = { type = "telegram", chat_id = -100, allowed_users = 7, checks = "a*" }'),
        (True, 'channels.a = { block = "slack-channel/ops", severity = "error" }'),
        (True, 'tools.a = { type = "http", url = "http://127.0.0.1/" }'),
        (True, 'tasks.a = { at = "9am", prompt = "Hello" }'),
        (True, "digests = { morning = false, evening = 19:30:00 }"),
        (True, 'maintenance.a = { start = "1:00", end = "2:00", days = "sun" }'),
        (False, 'timezon = "UTC"'),
        (False, "server.port = 70000"),
        (False, 'checks.a = { type = "htp", url = "http://127.0.0.1/" }'),
        (False, 'checks.a = { type = "http" }'),
        (False, 'checks.a = { type = "disk", url = "http://127.0.0.1/" }'),
        (False, 'checks.a = { type = "disk", every = "often" }'),
        (False, 'checks.a = { type = "disk", severity = "ok" }'),
        (False, 'channels.a = { block = "slack-channel/ops", channel = "C1" }'),
        (False, 'tasks.a = { when = "true", at = "9am", prompt = "Hello" }'),
        (False, 'tools.a = { command = "true", url = "http://127.0.0.1/" }'),
        (False, "brain.budget = 5"),
        (False, "digests.morning = true"),
    ],
)
def test_schema_agrees_with_config_validation(is_valid, toml, schema, configure, monkeypatch):
    monkeypatch.setenv("HOME_URL", "http://127.0.0.1/from-the-environment")
    assert (not list_schema_errors(schema, toml)) == is_valid
    if is_valid:
        configure(toml).resolved.validate_all()
    else:
        with pytest.raises(ConfigError):
            configure(toml).resolved.validate_all()
