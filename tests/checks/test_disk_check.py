import os
import subprocess
import threading
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefect_pulse.models.checks.disks import DiskUsage, Mount, list_local_disks
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.common.times import HOUR, MINUTE, SECOND, get_utc_now
from prefect_pulse.models.metrics.forecast import estimate_time_to_full
from prefect_pulse.models.metrics.history import Rollup
from prefect_pulse.store.metrics import history
from prefect_pulse.tasks.checks.filesystem import read_with_timeout, report_disk_usage
from prefect_pulse.tasks.checks.types import disk as disk_module
from support.check_helpers import build_check, get_config_error, probe_fixture  # noqa: F401

GB = 10**9


def build_usage(percent, mount="/data", **inodes):
    return DiskUsage(mount, int(percent * GB), int((100 - percent) * GB), **inodes)


def parse_mounts(table):
    return [Mount(*line.split()) for line in table.strip().splitlines()]


@pytest.mark.parametrize(
    ("percent", "status"),
    [
        (80, "ok"),
        (80.1, "warn"),
        (90, "warn"),
        (91, "error"),
        (96, "error"),
        (97, "critical"),
        (100, "critical"),
    ],
)
def test_disk_default_thresholds(probe, percent, status):
    assert build_check("disk").evaluate_disks(probe, [build_usage(percent)], []).status == status


def test_filling_disk_keeps_cause_and_reports_usage(probe):
    readings = [
        build_check("disk").evaluate_disks(
            probe, [build_usage(20, "/"), build_usage(85, "/home"), build_usage(percent)], []
        )
        for percent in (91, 92, 99)
    ]
    assert {(reading.cause, reading.parts) for reading in readings} == {("space on /data", ("/data",))}
    assert readings[0].message.startswith("/data is 91% full, 9.0 GB free (error over 90%); /home is 85%")
    assert (readings[0].data["gb_free"], readings[0].data["percent_used"]) == (9, 91)
    assert len(readings[0].data["mounts"]) == 3


def test_full_disk_stays_critical_without_forecast_from_short_history(probe):
    for step, percent in enumerate((98, 98.5, 98.8, 99, 99.5, 100, 100)):
        reading = build_check("disk").evaluate_disks(
            replace(probe, now=probe.now + step * 10 * SECOND), [build_usage(percent)], []
        )
        assert reading.status == "critical"
        assert "hours_to_full" not in reading.data


def test_inode_exhaustion_fails_disk_with_free_space(probe):
    reading = build_check("disk").evaluate_disks(probe, [build_usage(10, inodes=1000, inodes_free=5)], [])
    assert (reading.status, reading.cause) == ("critical", "inodes on /data")


def test_forecast_uses_recent_probes(probe):
    for step in range(8):
        later = replace(probe, now=probe.now + step * 5 * MINUTE)
        reading = build_check("disk", full_within="6h").evaluate_disks(later, [build_usage(45 + step)], [])
    assert reading.data["hours_to_full"] == 4
    assert reading.message == "/data is 52% full, 48.0 GB free, full in about 4 h (error if full within 6 h)"


def test_forecast_uses_hourly_history_after_restart(probe):
    for hours_ago in range(1, 9):
        timestamp = probe.now - hours_ago * HOUR
        metrics = (
            build_check("disk")
            .evaluate_disks(replace(probe, now=timestamp, saved_state={}), [build_usage(28 - hours_ago)], [])
            .metrics
        )
        hour = Rollup(check="it", start=timestamp, probes=1, failures=0, metrics=metrics, last_at=timestamp)
        with probe.store.write_transaction() as db:
            history.merge_rollups(db, [hour])
    reading = build_check("disk").evaluate_disks(probe, [build_usage(28)], [])
    assert (reading.status, reading.message) == ("ok", "/data is 28% full, 72.0 GB free, full in about 3 d")


@pytest.mark.parametrize(
    "free",
    [[50] * 12, [50] * 6 + [30] * 6, [50] * 11 + [30], [50, 48, 46, 44, 42, 40, 38, 36, 34, 32, 30, 50]],
    ids=["steady", "one copy", "one copy just now", "cleaned up"],
)
def test_forecast_requires_trend(now, free):
    assert estimate_time_to_full([(now + step * HOUR, free_gb) for step, free_gb in enumerate(free)]) is None


@given(st.lists(st.floats(0, 1e6), max_size=20))
def test_forecast_requires_decreasing_free_space(free):
    start = get_utc_now()
    time_left = estimate_time_to_full([(start + step * HOUR, free_gb) for step, free_gb in enumerate(free)])
    assert time_left is None or free[-1] < free[0]


def test_list_local_disks_deduplicates_devices():
    table = parse_mounts("""
        /dev/sda2 /home btrfs rw,subvol=/@home
        /dev/sda2 / btrfs rw,subvol=/@
        /dev/sdb1 /srv/media/bound ext4 rw,errors=remount-ro
        /dev/sdb1 /data ext4 rw,errors=remount-ro
        /dev/sdc1 /mnt/ntfs fuseblk rw
        /dev/sdd1 /mnt/archive ext4 ro
        /dev/loop3 /snap/core/1 squashfs ro,nodev
        /dev/fuse /etc/pve fuse rw
        tmpfs /run tmpfs rw
        nas:/export /mnt/nas nfs4 rw
        //nas/share /mnt/smb cifs rw
        overlay /var/lib/docker/overlay2/a/merged overlay rw
    """)
    assert [disk.mount for disk in list_local_disks(table, lambda path: build_usage(50, path))] == [
        "/",
        "/data",
        "/mnt/ntfs",
    ]


def test_container_root_and_volume_on_same_disk_are_deduplicated():
    table = parse_mounts("overlay / overlay rw\n/dev/sda1 /config ext4 rw\n/dev/sdb1 /media xfs rw")
    disks = list_local_disks(
        table, lambda path: DiskUsage(path, GB, 7 * GB) if path == "/media" else build_usage(50, path)
    )
    assert [disk.mount for disk in disks] == ["/", "/media"]


def test_zfs_datasets_are_summed_and_quota_is_reported_separately():
    sizes = {"/tank": (0, 5), "/tank/a": (45, 5), "/tank/b": (46, 5), "/tank/capped": (4, 1)}
    table = [Mount(path[1:], path, "zfs", "rw") for path in sizes]
    disks = list_local_disks(table, lambda path: DiskUsage(path, *(size * GB for size in sizes[path])))
    assert [(disk.mount, disk.percent) for disk in disks] == [("/tank", 95), ("/tank/capped", 80)]


def test_percent_used_matches_df(probe):
    def run_df():
        return int(subprocess.check_output(["df", "-P", probe.home.path]).split()[-2].rstrip(b"%"))

    before, reading, after = (
        run_df(),
        build_check("disk", paths=[".", probe.home.path]).run_probe(probe),
        run_df(),
    )
    assert reading.data["percent_used"] in (before, after)
    assert len(reading.data["mounts"]) == 1


def test_local_disks_are_discovered_and_can_be_ignored(probe):
    assert build_check("disk").run_probe(probe).data["gb_total"] > 0
    assert build_check("disk", ignore="*").run_probe(probe).status == "unknown"


def test_missing_path_is_error(probe):
    reading = build_check("disk", paths="unplugged").run_probe(probe)
    assert (reading.status, reading.parts) == ("error", (str(probe.home.path / "unplugged"),))


def test_unresponsive_mount_fails_and_blocks_only_one_thread(probe):
    release, calls = threading.Event(), []

    def block_forever():
        calls.append(1)
        release.wait()

    readings = [read_with_timeout(probe, SECOND / 5, "/mnt/nas", block_forever) for _ in range(3)]
    release.set()
    assert {(reading.status, reading.cause) for reading in readings} == {("error", "no answer")}
    assert calls == [1]


def test_disk_report_skips_symlinks_and_counts_hard_link_once(probe, tmp_path):
    (probe.home.path / "films").mkdir()
    (probe.home.path / "films/a.mkv").write_bytes(os.urandom(2_000_000))
    (probe.home.path / "films/b.mkv").hardlink_to(probe.home.path / "films/a.mkv")
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/private").write_bytes(os.urandom(3_000_000))
    (probe.home.path / "link").symlink_to(tmp_path / "outside")
    check = build_check("disk", paths=".")

    report = check.inspect_target(probe, "")
    assert report.splitlines()[1].split()[:3] == ["2.0", "MB", str(probe.home.path / "films")]
    assert "private" not in report
    assert ".mkv" in check.inspect_target(probe, str(probe.home.path / "films"))
    for part in (tmp_path / "outside", probe.home.path / "link", probe.home.path / "..", "a\0b"):
        with pytest.raises(PulseError, match="not a directory on a disk of this check"):
            check.inspect_target(probe, str(part))


def test_disk_report_notes_timeout(tmp_path):
    assert "lower bounds" in report_disk_usage(tmp_path, 0)


def test_disk_thresholds_are_validated():
    assert build_check("disk", warn="70 %", error=75).warn == 70
    assert build_check("disk", error=50).error == 50
    assert "warn must not be above error, which defaults to 90" in get_config_error("disk", warn=95)
    for invalid in (101, True, "lots", "nan"):
        assert "checks.it.warn: " in get_config_error("disk", warn=invalid)


def test_unreadable_or_remounted_disk_fails(probe, monkeypatch, tmp_path):
    mounts = [
        Mount("/dev/sda1", str(tmp_path), "ext4", "rw"),
        Mount("/dev/sdb1", "/" + "x" * 300, "ext4", "rw"),
    ]
    monkeypatch.setattr(disk_module, "_list_mounts", lambda: mounts)
    assert build_check("disk").run_probe(probe).cause.endswith("File name too long")
    check = build_check("disk", ignore="/xx*")
    assert "too long" not in check.run_probe(probe).message
    mounts[0] = mounts[0]._replace(options="ro")
    assert check.run_probe(probe).message == f"{tmp_path} was remounted read-only"


def test_file_system_without_size_is_unknown(probe):
    assert build_check("disk", paths="/proc").run_probe(probe).status == "unknown"
