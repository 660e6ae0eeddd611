import os
import re
import tempfile
import tomllib
from pathlib import Path

import pytest

from fakes.docker import FakeDocker
from prefect_pulse.tasks.checks import Check, get_check_class, list_check_types
from support.check_helpers import build_check, probe_fixture  # noqa: F401

DOC_FILES = sorted((Path(__file__).parents[2] / "docs").glob("*checks.md"))
CHECKS_DOC = "\n".join(file.read_text() for file in DOC_FILES)
PINGS_DOC = DOC_FILES[0].with_name("pings.md").read_text()
NOBODY_UID = 65534


@pytest.mark.parametrize("check_type", sorted(set(list_check_types()) - {"log"}))
def test_docs_list_every_key(check_type):
    section = CHECKS_DOC.partition(f"\n## {check_type}\n")[2].partition("\n## ")[0]
    section = PINGS_DOC if check_type == "ping" else section
    fields = get_check_class(check_type).model_fields
    keys = [field.alias or name for name, field in fields.items() if name not in Check.model_fields]
    assert keys and [key for key in keys if f"`{key}`" not in section] == []


def test_docs_examples_are_valid(configure, monkeypatch):
    monkeypatch.setenv("API_AUTH", "Bearer of-the-manual")
    toml = "\n".join(re.findall(r"```toml\n(.*?)```", CHECKS_DOC, re.DOTALL))
    assert configure(toml).resolved.checks.keys() == tomllib.loads(toml)["checks"].keys()


def test_docs_recipe_for_new_type_works(probe):
    namespace = {
        "__name__": "prefect_pulse.tasks.checks.types.mount",
        "__package__": "prefect_pulse.tasks.checks.types",
    }
    exec(re.findall(r"```python\n(.*?)```", CHECKS_DOC, re.DOTALL)[-1], namespace)
    assert [namespace["CHECK"](path=path).run_probe(probe).status for path in ("/", ".")] == ["ok", "error"]


def test_permission_error_is_unknown_with_hint(probe):
    with FakeDocker() as docker:
        docker.socket.chmod(0)
        locked = probe.home.path / "locked"
        locked.mkdir(mode=0)
        checks = [
            build_check("disk", paths="locked/a"),
            build_check("file", path="locked/*.gz"),
            build_check("tasks", path="locked/a.md"),
            build_check("process", pidfile="locked/a.pid"),
            build_check("docker", host=docker.url),
        ]
        checks[-1].run_probe(probe)  # imports its libraries while they are still readable
        user = os.geteuid()
        os.seteuid(user or NOBODY_UID)  # root bypasses permission checks
        try:
            readings = [check.run_probe(probe) for check in checks]
        finally:
            os.seteuid(user)
            locked.chmod(0o700)
    for reading in readings:
        assert reading.status == "unknown" and "Pulse's user" in reading.message


@pytest.mark.parametrize("check_type", ["file", "tasks"])
@pytest.mark.parametrize("pattern", ["*/a.md", "*/*.md", "**/*.md", "**"])
def test_partly_unreadable_glob_is_unknown(probe, check_type, pattern):
    with tempfile.TemporaryDirectory() as name:  # the parents of `tmp_path` are private
        root = Path(name)
        root.chmod(0o755)
        (root / "open").mkdir()
        (root / "open/a.md").touch()
        check = build_check(check_type, path=f"{root}/{pattern}")
        assert check.run_probe(probe).status == "ok"
        (root / "locked").mkdir(mode=0)
        user = os.geteuid()
        os.seteuid(user or NOBODY_UID)
        try:
            reading = check.run_probe(probe)
        finally:
            os.seteuid(user)
    assert reading.status == "unknown" and f"{root}/locked" in reading.message
