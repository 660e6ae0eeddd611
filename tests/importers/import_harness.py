"""Imports an export in-process, and loads the result as Pulse does."""

import json
import subprocess
import tomllib

import pytest
import yaml

from prefect_pulse.models.config.settings import Config
from prefect_pulse.tasks.checks import ProbeContext
from prefect_pulse.tasks.config.resolved_config import ResolvedConfig
from prefect_pulse.tasks.importers.conversion import convert_export


class ImportedConfig:
    def __init__(self, result, home, store):
        self.store = store
        self.result, self.home = result, home
        self.tables = tomllib.loads(result.toml)
        self.checks = self.tables.get("checks", {})
        self.report = "\n".join(result.report)
        self.resolved = ResolvedConfig(home, Config.parse_toml(result.toml.encode()))

    def probe_check(self, name, now):
        """Probe a check of a loopback server."""
        return self.resolved.checks[name].run_probe(ProbeContext(name, now, self.home, self.store))


@pytest.fixture(name="import_export")
def import_export_fixture(home, store, monkeypatch):
    """Return a function that imports a path, text or a document, and exports the secrets."""

    def import_export(tool, source):
        path = source
        if isinstance(source, str | dict | list):
            path = home.path / "export"
            dump = yaml.safe_dump if tool == "gatus" else json.dumps
            path.write_text(source if isinstance(source, str) else dump(source))
        result = convert_export(tool, path)
        for name, secret in result.secrets.items():
            monkeypatch.setenv(name, secret.value)
        return ImportedConfig(result, home, store)

    return import_export


def read_shell_variable(env_file_text, name, **environment):
    script = f'{env_file_text}\nprintf %s "${name}"'
    return subprocess.run(["/bin/sh", "-c", script], env=environment, capture_output=True).stdout.decode()
