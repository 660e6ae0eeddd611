import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from prefect_pulse.flows.cleanup import cleanup
from prefect_pulse.models.common.config_errors import ConfigError
from prefect_pulse.store.notifications import outbox
from prefect_pulse.tasks.cleanup.caches import CACHE_TYPES, find_caches

DELETE_ALL = 'delete = ["brew", "NPM", "pip", "Chrome", "playwright"]'
FILE_SIZE = 65_536
LINUX_PATHS = {
    "brew": ".cache/Homebrew/downloads/abc--jq-1.7.tar.gz",
    "npm": ".npm/_cacache/content-v2/aa/blob",
    "pip": ".cache/pip/http-v2/a/b/blob",
    "chrome": ".cache/google-chrome/Default/Cache/Cache_Data/00ff_0",
    "playwright": ".cache/ms-playwright/chromium-1100/chrome-linux/chrome",
}
MACOS_PATHS = {
    name: path.replace(".cache", "Library/Caches").replace("google-chrome", "Google/Chrome")
    for name, path in LINUX_PATHS.items()
}


def write_file(file, days=90):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(os.urandom(FILE_SIZE))
    os.utime(file, (time.time() - days * 86400,) * 2)
    return file


@pytest.fixture
def user_home(tmp_path, monkeypatch):
    """A Linux home directory with no tools on PATH, where only this test's child processes are visible."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "user").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(psutil, "process_iter", psutil.Process().children)
    return tmp_path / "user"


@pytest.fixture
def install_program(tmp_path):
    def install_program(name, script):
        (program := tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        return program

    return install_program


@pytest.fixture
def run_cleanup(configure, user_home):
    def run_cleanup(table="", **options):
        runtime = configure(f"[cleanup]\n{table}")
        run_cleanup.result = cleanup.fn(**options)
        with runtime.store.read_transaction() as db:
            run_cleanup.notifications = [
                pending.message.to_plain_text() for pending in outbox.list_pending(db)
            ]
        return {report.name: report for report in run_cleanup.result.reports}

    return run_cleanup


@contextmanager
def run_process(*command, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, **options) as process:
        process.stdout.readline()
        yield


def test_suite_is_isolated_from_real_home_and_cache_variables(configure):
    runtime = configure()
    assert Path.home().name.startswith("pulse-tests-user-")
    location_variables = {
        "XDG_CACHE_HOME",
        "CLAUDE_CONFIG_DIR",
        *(kind.env_variable.upper() for kind in CACHE_TYPES),
    }
    assert not location_variables & set(map(str.upper, os.environ))
    assert all(
        cache.path.is_relative_to(Path.home()) for cache in find_caches(runtime.config.cleanup, runtime.home)
    )


@pytest.mark.parametrize(("platform", "layout"), [("linux", LINUX_PATHS), ("darwin", MACOS_PATHS)])
def test_cleanup_only_measures_all_caches_by_default(run_cleanup, user_home, monkeypatch, platform, layout):
    monkeypatch.setattr(sys, "platform", platform)
    files = [write_file(user_home / path) for path in layout.values()]
    assert {name: (report.size, report.unused) for name, report in run_cleanup().items()} == dict.fromkeys(
        layout, (FILE_SIZE, FILE_SIZE)
    )
    assert all(map(Path.exists, files))
    assert not run_cleanup.notifications


def test_variables_and_paths_override_cache_location(run_cleanup, user_home, monkeypatch):
    for variable, directory, part in [
        ("HOMEBREW_CACHE", "b", "downloads/x"),
        ("NPM_CONFIG_CACHE", "n", "_cacache/x"),
        ("PLAYWRIGHT_BROWSERS_PATH", "w", "webkit-2000/x"),
        ("XDG_CACHE_HOME", "x", "chromium/Default/Cache/x"),
    ]:
        write_file(user_home / directory / part)
        monkeypatch.setenv(variable, str(user_home / directory))
    write_file(user_home / "p/wheels/x")
    assert [report.unused for report in run_cleanup('paths.pip = "~/p"').values()] == [FILE_SIZE] * 5
    monkeypatch.setenv("PLAYWRIGHT_BROWSERS_PATH", "0")
    assert "playwright" not in run_cleanup()


def test_cleanup_reports_missing_configured_path(run_cleanup):
    assert (
        "directory not found; check cleanup.paths.pip"
        in run_cleanup('paths.pip = "~/nowhere"')["pip"].skip_reason
    )


def test_cleanup_notifies_once_and_again_after_growth(run_cleanup, user_home):
    write_file(user_home / LINUX_PATHS["pip"])
    for _ in range(2):
        run_cleanup('report_over = "60 kB"')
    [notification] = run_cleanup.notifications
    assert "65.5 kB could be freed" in notification
    assert 'add "pip" to cleanup.delete' in notification
    write_file(user_home / LINUX_PATHS["npm"])
    run_cleanup('report_over = "60 kB"')
    assert len(run_cleanup.notifications) == 2


def test_cleanup_deletes_only_listed_caches_and_not_in_dry_run(run_cleanup, user_home):
    files = {name: write_file(user_home / path) for name, path in LINUX_PATHS.items()}
    run_cleanup(f"{DELETE_ALL}\nreport_over = 1", dry_run=True)
    assert all(map(Path.exists, files.values()))
    assert not run_cleanup.notifications
    assert run_cleanup('delete = "chrome"')["chrome"].freed == FILE_SIZE
    assert [name for name, file in files.items() if not file.exists()] == ["chrome"]
    run_cleanup(DELETE_ALL)
    assert not any(map(Path.exists, files.values()))


def test_cleanup_keeps_recent_files_and_their_deletion_unit(run_cleanup, user_home):
    old = {name: write_file(user_home / path) for name, path in LINUX_PATHS.items()}
    recent_files = [write_file(file.with_name("fresh--1")) for file in old.values()]
    for file in recent_files:
        os.utime(file, (time.time(), file.stat().st_mtime))
    unused_browser = write_file(user_home / ".cache/ms-playwright/firefox-1400/firefox/firefox")
    reports = run_cleanup(DELETE_ALL)
    assert all(map(Path.exists, recent_files))
    assert [name for name, file in old.items() if file.exists()] == ["npm", "pip", "playwright"]
    assert not unused_browser.parents[1].exists()
    assert "npm cache clean --force" in reports["npm"].skip_reason


def test_cleanup_keeps_browser_profiles_and_installed_packages(run_cleanup, user_home):
    kept = [
        write_file(user_home / path)
        for path in (
            ".config/google-chrome/Default/Cache/x",
            ".cache/google-chrome/Default/Storage/x",
            ".cache/ms-playwright/mcp-chrome-1234567/Default/Cookies",
            ".cache/ms-playwright/mcp-chromium-profile/Default/Cookies",
            ".npm/_npx/abc/node_modules/x",
        )
    ]
    for path in LINUX_PATHS.values():
        write_file(user_home / path)
    run_cleanup(DELETE_ALL)
    write_file(user_home / ".config/google-chrome/Local State")
    assert (
        "like a browser profile"
        in run_cleanup(f'{DELETE_ALL}\npaths.chrome = "~/.config/google-chrome"')["chrome"].error
    )
    assert all(map(Path.exists, kept))


def test_cleanup_purges_with_real_pip(run_cleanup, user_home, install_program):
    install_program("pip3", f'echo called > {user_home}/log; exec {sys.executable} -m pip "$@"')
    blob = write_file(user_home / ".cache/pip/http/a/blob")
    assert run_cleanup('delete = "pip"')["pip"].freed == FILE_SIZE
    assert (user_home / "log").exists()
    assert not blob.exists()


def test_tool_commands_receive_cache_path_and_brew_uninstalls_nothing(
    run_cleanup, user_home, install_program
):
    install_program("npm", f'echo "$@" > {user_home}/npm')
    guards = "$HOMEBREW_CACHE $HOMEBREW_NO_AUTOREMOVE $HOMEBREW_NO_CLEANUP_FORMULAE"
    install_program("brew", f'echo jq; echo git; echo "$@" {guards} > {user_home}/brew')
    files = [write_file(user_home / LINUX_PATHS[name]) for name in ("npm", "brew")]
    run_cleanup(f'{DELETE_ALL}\nolder_than = "36h"')
    assert (user_home / "npm").read_text().startswith(f"cache clean --force --cache={user_home}/.npm ")
    assert (user_home / "brew").read_text() == f"cleanup --prune=2 {user_home}/.cache/Homebrew 1 jq,git\n"
    assert all(map(Path.exists, files))


def test_tool_failure_fails_flow_notifies_once_and_spares_other_caches(
    run_cleanup, user_home, install_program
):
    install_program("npm", "echo EACCES >&2; exit 3")
    blob, other = write_file(user_home / LINUX_PATHS["npm"]), write_file(user_home / LINUX_PATHS["chrome"])
    run_cleanup(DELETE_ALL)
    assert cleanup.fn().is_failed
    run_cleanup(DELETE_ALL)
    [notification] = run_cleanup.notifications
    assert "npm exited with 3: EACCES" in notification
    assert blob.exists()
    assert not other.exists()


def test_cleanup_does_not_follow_symlinks_inside_cache(run_cleanup, user_home, install_program):
    install_program("pip", f"echo called > {user_home}/log")
    protected_file = write_file(user_home / "work/Cache/thesis")
    for path in LINUX_PATHS.values():
        write_file(user_home / path).with_name("directory").symlink_to(user_home / "work")
        (user_home / path).with_name("file").symlink_to(protected_file)
    (user_home / ".cache/pip/wheels").symlink_to(user_home / "work")
    (user_home / ".cache/google-chrome/Profile 1").symlink_to(user_home / "work")
    (user_home / ".cache/ms-playwright/webkit-1").symlink_to(user_home / "work")
    assert [report.freed for report in run_cleanup(DELETE_ALL).values()] == [FILE_SIZE] * 5
    assert protected_file.exists()
    assert not (user_home / "log").exists()


@pytest.mark.parametrize("link", [".cache", ".cache/pip"])
def test_symlinked_cache_is_measured_but_not_deleted(run_cleanup, user_home, link):
    blob = write_file(user_home / "disk" / LINUX_PATHS["pip"])
    (user_home / link).parent.mkdir(exist_ok=True)
    (user_home / link).symlink_to(user_home / "disk" / link)
    report = run_cleanup(DELETE_ALL)["pip"]
    assert (report.size, blob.exists()) == (FILE_SIZE, True)
    assert f"set cleanup.paths.pip to {user_home}/disk/.cache/pip" in report.error


@pytest.mark.parametrize(
    "cache_path", ["~", "~/..", "~/Downloads", "~/.cache", "~/app", "~/to-home", "relative"]
)
def test_non_cache_directory_is_rejected_without_scan(run_cleanup, user_home, monkeypatch, cache_path):
    files = [
        write_file(user_home / directory / "wheels/x")
        for directory in (".", "..", "Downloads", ".cache", "app")
    ]
    (user_home / "app/.git").mkdir()
    (user_home / "to-home").symlink_to(user_home)
    monkeypatch.setenv("PIP_CACHE_DIR", cache_path)
    report = run_cleanup(DELETE_ALL)["pip"]
    assert (report.size, report.error[:19]) == (0, "refused as no cache")
    assert all(map(Path.exists, files))


def test_cleanup_skips_cache_in_use(run_cleanup, user_home, install_program):
    chrome, browser = (
        write_file(user_home / LINUX_PATHS["chrome"]),
        write_file(user_home / LINUX_PATHS["playwright"]),
    )
    with (
        run_process(install_program("google-chrome", "echo; read line")),
        run_process("/bin/sh", "-c", f"exec 3< {browser}; echo; read line"),
    ):
        assert all("in use by" in report.skip_reason for report in run_cleanup(DELETE_ALL).values())
    assert chrome.exists() and browser.exists()
    assert [report.freed for report in run_cleanup(DELETE_ALL).values()] == [FILE_SIZE] * 2


@pytest.mark.parametrize(
    ("table", "expected_error"),
    [
        ('delete = ["yarn"]', "cleanup.delete"),
        ("older_than = 30", "at least a day"),
        ('channel = "x"', "unknown channel"),
    ],
)
def test_invalid_cleanup_settings_name_the_key(configure, table, expected_error):
    with pytest.raises(ConfigError, match=expected_error):
        configure(f"[cleanup]\n{table}")
