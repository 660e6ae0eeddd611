"""The built wheel, installed outside the checkout. It reuses the dependencies of this environment."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from fakes.server import FakeServer, Response
from prefect_pulse.blocks import OWN_SERVER_VARIABLE, list_block_classes
from support.container_files import get_instruction
from support.polling import wait_until

ROOT = Path(__file__).parents[2]
NOT_SHIPPED = {
    *(".ci", ".gitignore", "Makefile", "constraints.txt", "prefect.yaml", "pyproject.toml"),
    *("CHANGELOG.md", "LICENSE", "README.md", "benchmarks", "docs", "tests"),
    *(".dockerignore", "Dockerfile", "compose.yaml", "container.toml"),
}


def run_command(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=200, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_build_instruction(command, directory):
    """Run `command` offline, with this environment's Python and setuptools."""
    environment = {
        "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_NO_DEPS": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # pip assigns this value to `build_isolation`
        "PIP_COMPILE": "0",
    }
    run_command("sh", "-c", command, cwd=directory, env=environment)


@pytest.fixture(scope="module")
def tracked_files():
    return [Path(name) for name in run_command("git", "ls-files", "-z", cwd=ROOT).split("\0") if name]


@pytest.fixture(scope="module")
def wheel(tracked_files, tmp_path_factory):
    """Run the Dockerfile's build command on a copy of its context, which excludes a stale `build/`."""
    directory = tmp_path_factory.mktemp("build")
    copy, ignored = directory / "source", (ROOT / ".dockerignore").read_text().split()
    for file in tracked_files:
        if any(Path(file.parts[0]).full_match(pattern) for pattern in ignored):
            continue
        (copy / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / file, copy / file)
    run_build_instruction(get_instruction("RUN", "pip wheel"), directory)
    shutil.rmtree(copy)
    copy.mkdir()
    shutil.copy(ROOT / "constraints.txt", copy)
    [wheel] = (directory / "dist").iterdir()
    return wheel


@pytest.fixture(scope="module")
def environment_directory(wheel, tmp_path_factory):
    """A virtual environment with this one's libraries, but without the `.pth` file of the checkout."""
    directory = tmp_path_factory.mktemp("installed")
    command = get_instruction("RUN", "-m venv").replace("/opt/pulse", shlex.quote(str(directory)))
    run_build_instruction(command, wheel.parents[1])
    [packages] = directory.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return directory


@pytest.fixture
def outside_checkout(home, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.chdir(home.path)


def test_wheel_contains_exactly_the_source_and_data_files(wheel, tracked_files):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert names == {f"prefect_pulse/{file}" for file in tracked_files if file.parts[0] not in NOT_SHIPPED}
    assert {"prefect_pulse/py.typed", "prefect_pulse/pulse.schema.json"} <= names


def test_wheel_has_license_and_changelog_entry(wheel):
    version = wheel.name.split("-")[1]
    dist_info = zipfile.Path(wheel, f"prefect_pulse-{version}.dist-info/")
    assert "License-Expression: Apache-2.0" in (dist_info / "METADATA").read_text()
    assert "Apache License" in (dist_info / "licenses/LICENSE").read_text()
    assert f"\n## {version}\n" in (ROOT / "CHANGELOG.md").read_text()


def test_image_command_sends_an_alert_and_passes_the_health_check(
    environment_directory, home, outside_checkout
):
    home.config.write_text('[checks.origin]\ntype = "python"\nfunction = "origin:report"\nevery = "0.5s"\n')
    (home.path / "origin.py").write_text(
        "import prefect_pulse\ndef report(): return {'status': 'error', 'message': prefect_pulse.__file__}"
    )
    log = home.path.with_name("output")
    with FakeServer(lambda request: Response("", 503)) as failing_prefect, log.open("w") as output:
        path = f"{environment_directory}/bin:{os.defpath}"
        environment = os.environ | {"PREFECT_API_URL": f"{failing_prefect.url}/api", "PATH": path}
        health_check = ["sh", "-c", get_instruction("HEALTHCHECK").partition(" CMD ")[2]]
        up = subprocess.Popen(
            json.loads(get_instruction("CMD")), stdout=output, stderr=output, env=environment
        )
        try:
            wait_until(lambda: up.poll() is not None or "pulse ack" in log.read_text(), 120)
            assert run_command(*health_check, env=environment) == "Pulse is running.\n"
        finally:
            up.kill()
            up.wait()
    assert subprocess.run(health_check, env=environment, capture_output=True).returncode == 1
    assert "ERROR origin is failing: " in log.read_text()
    assert f"\n  {environment_directory}/lib/" in log.read_text()
    assert (home.path / "pulse.schema.json").read_bytes() == (ROOT / "pulse.schema.json").read_bytes()


def test_prefect_loads_installed_blocks_except_in_local_server(environment_directory, outside_checkout):
    script = f"""if True:
        import importlib, json, os, sys
        from prefect.plugins import load_prefect_collections

        os.environ[{OWN_SERVER_VARIABLE!r}] = "1"
        collection = load_prefect_collections()["prefect_pulse"]
        server_modules = [name for name in sys.modules if name.startswith("prefect_pulse.")]
        del os.environ[{OWN_SERVER_VARIABLE!r}]
        importlib.reload(collection)

        from prefect.blocks.core import Block
        from prefect.utilities.dispatch import get_registry_for_type

        print(json.dumps([collection.__file__, sorted(server_modules), list(get_registry_for_type(Block))]))
    """
    file, server_modules, block_slugs = json.loads(
        run_command(environment_directory / "bin/python", "-c", script)
    )
    assert Path(file).is_relative_to(environment_directory)
    assert server_modules == ["prefect_pulse.blocks", "prefect_pulse.blocks.collection"]
    assert {block_class.get_block_type_slug() for block_class in list_block_classes()} <= set(block_slugs)
