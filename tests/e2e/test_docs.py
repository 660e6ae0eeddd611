"""Runs the examples in the docs, and resolves their links."""

import re
from pathlib import Path

import pytest

from prefect_pulse import PulseBrain
from prefect_pulse.models.common.config_errors import ConfigError
from prefect_pulse.tasks.monitor.probe import probe_all

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def list_examples(language, pages=PAGES):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in pages
        for number, code in enumerate(
            re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
        )
    ]


@pytest.mark.parametrize("toml", list_examples("toml"))
def test_toml_example_is_valid(toml, configure, home, monkeypatch):
    for variable in re.findall(r'env = "(\w+)"', toml):
        monkeypatch.setenv(variable, "json://127.0.0.1/from-the-environment")
    for file in re.findall(r'^python = "(.+?)"', toml, re.M):
        (home.path / file).touch()
    try:
        configure(toml).resolved.validate_all()
    except ConfigError as error:
        pytest.fail(str(error))


@pytest.mark.parametrize("code", list_examples("python", [ROOT / "docs/python.md"]))
def test_python_example_runs_a_working_check(code, configure):
    configure("[checks]" if "PulseCheck" in code else '[checks.memory]\ntype = "memory"')
    namespace = {}
    exec(code.replace("pb.start()", ""), namespace)
    pb = namespace.get("pb") or PulseBrain()
    for check in namespace.get("CUSTOM_PULSE_CHECKS", ()):
        pb.add_pulse_check(check)
    [result] = probe_all(pb._runtime, pb._runtime.resolved.checks)
    assert result.reading.status != "unknown"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.+)", linked.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
