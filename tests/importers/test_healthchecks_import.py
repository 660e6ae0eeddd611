"""The response of Healthchecks' API, and the `pulse import` command."""

import json
import tomllib
from datetime import timedelta

import pytest
from import_harness import import_export_fixture, read_shell_variable  # noqa: F401

from prefect_pulse.models.common.base import PulseError
from prefect_pulse.tasks.importers.conversion import write_env_file

UUID = "31365bce-8da9-4729-8ff3-aaa71d56b712"
CHECK = {
    "name": "DB Backup",
    "slug": "db-backup",
    "tags": "prod db",
    "grace": 900,
    "timeout": 86400,
    "uuid": UUID,
}


def test_check_keeps_its_schedule_and_urls(import_export):
    records = [
        CHECK,
        {
            "name": "cron",
            "grace": 60,
            "schedule": "15 5 * * *",
            "tz": "Europe/Riga",
            "ping_url": f"https://hc.test/{UUID[::-1]}",
        },
        {"name": "timer", "grace": 60, "schedule": "Mon *-*-* 12:00\nFri 08:00", "tz": "UTC"},
        {"name": "paused", "grace": 60, "timeout": 60, "status": "paused"},
        {"name": "invalid", "grace": 60, "schedule": "never"},
        "text",
    ]
    config = import_export("healthchecks", {"checks": records})
    backup, cron, _ = config.resolved.checks.values()
    assert (backup.every, backup.grace, backup.max_duration) == (
        timedelta(days=1),
        timedelta(minutes=15),
        None,
    )
    assert (backup.token.get_secret_value(), backup.slug, backup.service) == (UUID, "db-backup", "prod")
    assert (cron.schedule, cron.timezone.key, cron.token.get_secret_value()) == (
        "15 5 * * *",
        "Europe/Riga",
        UUID[::-1],
    )
    assert UUID not in config.result.toml + config.report
    assert "Imported 3 of 6 monitors" in config.report


def test_read_only_export_warns_about_uuids(import_export):
    config = import_export("healthchecks", {"checks": [CHECK | {"uuid": None, "unique_key": "a" * 40}]})
    assert config.resolved.checks["db-backup"].token is None
    assert "read-only API key" in config.report


def test_duplicate_slug_is_used_once(import_export):
    config = import_export("healthchecks", [CHECK, CHECK | {"uuid": UUID[::-1]}])
    assert [check.slug for check in config.resolved.checks.values()] == ["db-backup", None]
    assert "another check has the slug db-backup" in config.report


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"error": "wrong api key"}', "wrong api key"),
        ("<html>", "invalid JSON"),
        ("{}", '"checks" array'),
        ("[" * 500_000, "JSON"),
    ],
    ids=range(4),
)
def test_invalid_file_is_rejected(text, message, import_export):
    with pytest.raises(PulseError, match=message):
        import_export("healthchecks", text)


def test_env_file_is_never_overwritten(import_export, tmp_path):
    result, path = import_export("healthchecks", [CHECK]).result, tmp_path / "secrets.env"
    write_env_file(path, result)
    write_env_file(path, result)
    path.write_text("EDITED=1")
    with pytest.raises(PulseError, match="exists"):
        write_env_file(path, result)
    assert path.read_text() == "EDITED=1"


def test_command_prints_toml_and_writes_private_secrets(pulse, home):
    process = pulse(
        "import", "healthchecks", "-", "--env-file", "secrets.env", input=json.dumps({"checks": [CHECK]})
    )
    assert process.returncode == 0 and "Imported 1 of 1 monitor" in process.stderr
    variable = tomllib.loads(process.stdout)["checks"]["db-backup"]["token"]["env"]
    env_file = home.path / "secrets.env"
    assert env_file.stat().st_mode & 0o777 == 0o600
    assert read_shell_variable(env_file.read_text(), variable) == UUID
    assert UUID not in process.stdout + process.stderr
