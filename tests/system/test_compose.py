"""Debian's docker-compose validates compose.yaml. `config` contacts no container engine."""

import shutil
import subprocess

import yaml

from support.container_files import ROOT


def resolve_compose_file(directory, env_file_text):
    shutil.copy(ROOT / "compose.yaml", directory)
    (directory / ".env").write_text(env_file_text)
    return subprocess.run(["docker-compose", "config"], cwd=directory, capture_output=True, text=True)


def test_compose_file_is_valid_and_unprivileged(tmp_path):
    result = resolve_compose_file(tmp_path, "DOCKER_GID=998\nTZ=Asia/Tokyo\n")
    assert result.returncode == 0, result.stderr
    service = yaml.safe_load(result.stdout)["services"]["pulse"]
    assert (service["group_add"], service["environment"]["TZ"]) == (["4", "998"], "Asia/Tokyo")
    assert (service["read_only"], service["cap_drop"]) == (True, ["ALL"])
    assert not {"ports", "privileged", "cap_add"} & service.keys()


def test_compose_file_requires_the_docker_group(tmp_path):
    result = resolve_compose_file(tmp_path, "")
    assert result.returncode and "stat -c %g /var/run/docker.sock" in result.stderr
