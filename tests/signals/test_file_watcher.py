import ctypes
import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from watchdog.observers import Observer, inotify_c
from watcher_harness import WatcherHarness, list_stored_signals

from prefect_pulse.models.config.settings import Config
from prefect_pulse.models.signals.debounce import DEBOUNCE_S, FileEvent
from prefect_pulse.models.signals.watch_roots import MAX_PATH_BYTES
from prefect_pulse.store import StoreError
from prefect_pulse.store.signals import files
from prefect_pulse.tasks.config.resolved_config import ResolvedConfig
from prefect_pulse.tasks.runtime import periodic_worker
from prefect_pulse.tasks.signals import ingest, notifiers, scan_queue, watcher
from prefect_pulse.tasks.signals.diagnostics import explain_unwatched_path
from support.polling import wait_until


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "files").mkdir()
    return tmp_path / "files"


@pytest.fixture
def harness(configure, directory):
    return WatcherHarness(configure(f'[modules.docs]\nwatch_directories = ["{directory}"]'), directory)


@pytest.fixture(autouse=True)
def short_delays(monkeypatch):
    for event, delay_s in {FileEvent.FINISHED: 0.2, FileEvent.CHANGED: 0.3, FileEvent.REMOVED: 1.0}.items():
        monkeypatch.setitem(DEBOUNCE_S, event, delay_s)
    monkeypatch.setattr(watcher, "IDLE_INTERVAL_S", 0.1)
    monkeypatch.setattr(scan_queue, "RESCAN_DELAY_S", 0.2)


def write_files(directory, *names, text="old"):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def count_inotify_watches():
    return sum(item.count("inotify wd:") for item in map(read_if_exists, Path("/proc/self/fdinfo").iterdir()))


def read_if_exists(file):
    try:
        return file.read_text()
    except FileNotFoundError:
        return ""


# What each program does to save `f.txt`, as shell commands.
SAVES = {
    "vim": ": >4913; rm 4913; : >.f.txt.swp; mv f.txt f.txt~; echo newer >f.txt; chmod 644 f.txt; rm f.txt~",
    "vscode": ": >f.txt; echo newer >>f.txt",
    "vscode-atomic": "echo newer >f.txt.vsctmp; mv f.txt.vsctmp f.txt",
    "jetbrains": "echo newer >f.txt___jb_tmp___; mv f.txt f.txt___jb_old___; mv f.txt___jb_tmp___ f.txt",
    "emacs": "ln -s me@host .#f.txt; echo a >'#f.txt#'; mv f.txt f.txt~; echo newer >f.txt; rm .#f.txt",
    "libreoffice": "echo me >'.~lock.f.txt#'; echo newer >lu4821x.tmp; mv lu4821x.tmp f.txt",
    "rsync": "echo newer >.f.txt.Gq3xZa; touch -d 2020-01-01 .f.txt.Gq3xZa; mv .f.txt.Gq3xZa f.txt",
    "sed": "sed -i s/old/newer/ f.txt",
    "delete-first": "rm f.txt; echo newer >f.txt",
}
DOWNLOADS = {
    "chrome": "echo a >.com.google.Chrome.a1B2c3; mv .com.google.Chrome.a1B2c3 'Unconfirmed 1.crdownload';"
    "sleep 1.3; mv Unconf* f.txt.crdownload; echo b >>f.txt.crdownload; mv f.txt.crdownload f.txt",
    "firefox": ": >f.txt; echo a >f.x7Kq_2Lm.txt.part; sleep 1.3; mv f.x7Kq_2Lm.txt.part f.txt",
    "safari": "mkdir f.txt.download; echo p >f.txt.download/Info.plist; echo a >f.txt.download/f.txt;"
    "sleep 1.3; mv f.txt.download/f.txt .; rm -r f.txt.download",
    "curl": "(echo a; sleep 1.3; echo b) >f.txt",
    "late-writer": "(sleep 1.3; echo b) >f.txt",
    "hard-link": "echo a >x.tmp; ln x.tmp f.txt; rm x.tmp",
    "touch": "touch f.txt",
}


def test_save_or_download_emits_one_signal_for_every_program(harness, directory, monkeypatch):
    monkeypatch.undo()  # use the real debounce delays
    write_files(directory, *(f"{name}/f.txt" for name in SAVES))
    for name in DOWNLOADS:
        (directory / name).mkdir()
    with harness:
        scripts = SAVES | DOWNLOADS
        processes = [subprocess.Popen(["sh", "-ec", scripts[name]], cwd=directory / name) for name in scripts]
        assert not any(item.wait() for item in processes)
        signals = harness.wait_for_signals(len(scripts))
    assert signals == sorted(
        (f"{name}/f.txt", "modified" if name in SAVES else "created") for name in scripts
    )


def test_watcher_detects_moves_and_deletions_of_files_and_directories(harness, directory, tmp_path):
    write_files(directory, "a", "b", "c", "trip/deep/d", "junk/deep/e", "leaving/f")
    write_files(tmp_path, "coming/deep/g")
    with harness:
        (directory / "a").rename(directory / "a2")
        (directory / "b").unlink()
        (directory / "new").mkdir()
        (directory / "c").rename(directory / "new/c")
        (directory / "trip").rename(directory / "new/trip")
        shutil.rmtree(directory / "junk")
        (directory / "leaving").rename(tmp_path / "left")
        (tmp_path / "coming").rename(directory / "came")
        assert harness.wait_for_signals(7) == [
            ("a2", "moved"),
            ("b", "deleted"),
            ("came/deep/g", "created"),
            ("junk/deep/e", "deleted"),
            ("leaving/f", "deleted"),
            ("new/c", "moved"),
            ("new/trip/deep/d", "moved"),
        ]
        write_files(tmp_path, "left/unseen")
        write_files(directory, "new/trip/deep/d", text="newer")
        assert harness.wait_for_signals(1) == [("new/trip/deep/d", "modified")]
    [moved] = [item for item in list_stored_signals(harness.runtime) if item.location.endswith("a2")]
    assert moved.features["moved_from"] == str(directory / "a")


def test_watcher_detects_offline_changes_and_skips_initial_files(harness, directory, home):
    secret, latin = "token=hunter2hunter2", os.fsdecode(b"caf\xe9")
    write_files(
        directory, "same", "edited", "moved", "deleted", f"{secret}/kept", f"{secret}/lost", f"{latin}/kept"
    )
    with harness:
        assert list_stored_signals(harness.runtime) == []
    write_files(directory, "edited", "sub/new", f"{latin}.txt", text="newer")
    (directory / "moved").rename(directory / "sub/moved")
    (directory / "deleted").unlink()
    (directory / secret / "lost").unlink()
    with harness:
        assert [(name[:9], delta) for name, delta in harness.wait_for_signals(6)] == [
            ("caf?.txt", "created"),
            ("deleted", "deleted"),
            ("edited", "modified"),
            ("sub/moved", "moved"),
            ("sub/new", "created"),
            ("token=***", "deleted"),
        ]
    assert not any(b"hunter2" in file.read_bytes() for file in home.path.glob("pulse.db*"))


def test_watcher_adds_no_watch_for_ignored_paths_or_symlinks(configure, tmp_path, home):
    harness = WatcherHarness(configure(f'[modules.all]\nwatch_directories = ["{tmp_path}"]'), tmp_path)
    write_files(tmp_path, "app/.git/objects/a", "app/node_modules/x/y/index.js")
    (tmp_path / "app/loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "app/pipe")
    before = count_inotify_watches()
    with harness:
        write_files(tmp_path, "app/.git/HEAD", "node_modules/z/index.js", "home/notes.md", "app/.env.sample")
        (tmp_path / "loop").symlink_to(tmp_path)
        assert harness.wait_for_signals(1) == [("app/.env.sample", "created")]
        assert count_inotify_watches() - before == 2
    assert count_inotify_watches() == before
    explain_path = lambda path: explain_unwatched_path(harness.runtime, path)  # noqa: E731
    assert explain_path(tmp_path / "app/main.py") == ""
    assert explain_path(tmp_path / "app/.git/HEAD") == "ignored: .git is always ignored"
    assert explain_path(tmp_path / "a.pdf.part") == "ignored: a.pdf.part is a temporary name"
    assert explain_path(home.config) == f"ignored: {home.path} is Pulse's own home"
    assert explain_path(tmp_path / "loop/a") == f"ignored: {tmp_path}/loop is a symbolic link"
    assert explain_path("/elsewhere/a") == f"not watched: it is outside {tmp_path}"


def test_moved_out_directory_releases_only_its_own_watches(harness, directory, tmp_path):
    write_files(directory, "a/deep/f", "a b/f", "a0/f", "ab/f")
    with harness:
        before = count_inotify_watches()
        (directory / "a").rename(tmp_path / "left")
        wait_until(lambda: before - count_inotify_watches() == 2)
        write_files(directory, "a b/g", "a0/g", "ab/g")
        wait_until(
            lambda: sum(item.location.endswith("/g") for item in list_stored_signals(harness.runtime)) == 3
        )


def test_overlong_path_does_not_block_other_files(harness, directory):
    def build_path(length):  # random, since PostgreSQL compresses what it indexes
        names = "/".join(os.urandom(50).hex() for _ in range(30))
        return names[: length - len(f"{directory}/x")] + "x"

    max_length_path, longer_once_masked = build_path(MAX_PATH_BYTES), "/".join(f"pw={n}" for n in range(260))
    with harness:
        write_files(directory, max_length_path, build_path(3000), longer_once_masked, "a")
        assert harness.wait_for_signals(2) == sorted([("a", "created"), (max_length_path, "created")])
    assert "longer than 2,000 bytes" in explain_unwatched_path(
        harness.runtime, directory / longer_once_masked
    )


def test_watch_directory_can_be_created_later_and_replaced(harness, directory, tmp_path):
    directory.rmdir()
    with harness:
        assert "is missing" in wait_until(harness.list_problems)[0]
        write_files(directory, "a")
        wait_until(lambda: list_stored_signals(harness.runtime))
        assert harness.list_problems() == []
        directory.rename(tmp_path / "former")
        write_files(directory, "a", text="newer")
        wait_until(lambda: len(list_stored_signals(harness.runtime)) == 2)
        shutil.rmtree(directory)
        write_files(directory, "a", text="the newest")
        assert harness.wait_for_signals(3) == [("a", "created"), ("a", "modified"), ("a", "modified")]


def test_files_of_unmounted_disk_are_not_reported_as_deleted(harness, directory, monkeypatch):
    write_files(directory, "a")
    with monkeypatch.context() as mounted:
        mounted.setattr(os.path, "ismount", lambda path: path == str(directory))
        with harness:
            pass
    (directory / "a").unlink()
    with harness:
        assert wait_until(harness.list_problems)[0].startswith(f"{directory} is not mounted.")


def test_config_reload_changes_watch_directories(harness, directory, tmp_path, home):
    write_files(directory, "a")
    write_files(tmp_path, "other/old")
    runtime = harness.runtime

    def list_known_paths():
        with runtime.store.read_transaction() as db:
            return files.list_paths_below(db, "/", "", 10)

    with harness:
        runtime.resolved = ResolvedConfig(
            home, Config.parse_toml(f'[modules.m]\nwatch_directories = "{tmp_path}/other"'.encode())
        )
        wait_until(lambda: list_known_paths() == [f"{tmp_path}/other/old"])
    assert list_stored_signals(runtime) == []


def test_watch_limit_is_reported_and_watcher_falls_back_to_polling(harness, directory, monkeypatch):
    def fail_with_enospc(*_):
        ctypes.set_errno(errno.ENOSPC)
        return -1

    monkeypatch.setattr(watcher, "POLL_INTERVAL_S", 0.2)
    with monkeypatch.context() as limited:
        limited.setattr(inotify_c, "inotify_add_watch", fail_with_enospc)
        with harness:
            assert "sysctl fs.inotify.max_user_watches=" in wait_until(harness.list_problems)[0]
            write_files(directory, "a")
            wait_until(lambda: list_stored_signals(harness.runtime))
            limited.undo()
            wait_until(lambda: not harness.list_problems())


def test_unreadable_directory_is_reported_and_its_files_are_not_deleted(harness, directory, monkeypatch):
    def wrap_with_permission_error(call):
        def call_or_deny(path, **options):  # CI may run as root, which ignores file modes
            if str(path).startswith(f"{directory}/private"):
                raise PermissionError(errno.EACCES, "Permission denied")
            return call(path, **options)

        return call_or_deny

    write_files(directory, "private/a", "gone")
    with harness:
        pass
    (directory / "gone").unlink()
    monkeypatch.setattr(os, "scandir", wrap_with_permission_error(os.scandir))
    monkeypatch.setattr(os, "lstat", wrap_with_permission_error(os.lstat))
    with harness:
        wait_until(lambda: list_stored_signals(harness.runtime))
        assert harness.list_problems() == [
            f"Cannot read the directory {directory}/private (Permission denied)."
        ]
    assert [item.location for item in list_stored_signals(harness.runtime)] == [f"{directory}/gone"]


def test_rescan_recovers_from_lost_events_and_queue_overflow(harness, directory, monkeypatch):
    monkeypatch.setattr(scan_queue, "MAX_DIRECTORIES", 2)
    monkeypatch.setattr(scan_queue.Debouncer.__init__, "__defaults__", (100,))
    handle = inotify_c.InotifyFD.handle_event
    overflow = inotify_c.InotifyEvent(-1, inotify_c.InotifyConstants.IN_Q_OVERFLOW, 0, b"")
    monkeypatch.setattr(
        inotify_c.InotifyFD,
        "handle_event",
        lambda self, event: handle(self, overflow if event.name == b"lost" else event),
    )
    with harness:
        write_files(directory, "lost")
        wait_until(lambda: list_stored_signals(harness.runtime))
        names = [f"{number % 20}/{number}" for number in range(500)]
        write_files(directory, *names)
        assert harness.wait_for_signals(501) == sorted((name, "created") for name in ["lost", *names])


def test_file_version_and_signal_commit_atomically(harness, directory, monkeypatch):
    enqueue_signals, failures = ingest.enqueue_signals, [StoreError("the disk is full")]

    def fail_once(*arguments, **options):
        enqueue_signals(*arguments, **options)
        if failures:
            raise failures.pop()

    monkeypatch.setattr(ingest, "enqueue_signals", fail_once)
    monkeypatch.setattr(periodic_worker, "ERROR_RETRY_DELAY_S", 0.01)
    with harness:
        write_files(directory, "a")
        assert harness.wait_for_signals(1) == [("a", "created")]
    assert not failures


def test_tree_notifier_emits_same_signals_as_inotify(harness, directory, monkeypatch):
    monkeypatch.setattr(
        notifiers, "open_notifier", lambda listener: notifiers.TreeNotifier(listener, Observer())
    )
    write_files(directory, "f.txt", "sub/a")
    with harness:
        subprocess.run(["sh", "-ec", f"{SAVES['vim']}; mv sub moved"], cwd=directory, check=True)
        assert harness.wait_for_signals(2) == [("f.txt", "modified"), ("moved/a", "moved")]


def test_watchdog_is_not_imported_without_watch_directories(home):
    code = (
        "import sys, time\n"
        "from prefect_pulse.tasks.runtime.context import Runtime\n"
        "from prefect_pulse.tasks.signals.service import SignalService\n"
        "service = SignalService(Runtime.get_current()); service.start(); time.sleep(0.1); service.stop()\n"
        "sys.exit('watchdog' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
