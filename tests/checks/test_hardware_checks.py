import json
import os
from dataclasses import replace
from datetime import timedelta

import pytest
from hypothesis import given, strategies

from prefect_pulse.models.checks import raid
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.tasks.config.defaults import get_default_checks, write_initial_config
from support.check_helpers import build_check, get_config_error, probe_fixture  # noqa: F401

HARDWARE_TYPES = {"smart", "raid", "temperature"}
FAKE_SMARTCTL = """\
echo "$@" >> {root}/calls
for last; do :; done
cat "{root}/smartctl/${{last##*/}}"
"""
MDSTAT = """\
Personalities : [raid1] [raid6] [raid5] [raid4] [raid0]
md0 : {header}
      976630464 blocks super 1.2 {counts}
      bitmap: 1/8 pages [4KB], 65536KB chunk

md127 : inactive sdd[1](S) sdc[0](S)
      10402 blocks super external:imsm

unused devices: <none>
"""
ZPOOL_STATUS = """\
  pool: tank
 state: {state}
  scan: {scan}
config:

\tNAME        STATE     READ WRITE CKSUM
\ttank        {state}       0     0     0
\t  mirror-0  {state}       0     0     0
\t    sda     ONLINE       0     0     0
\t    sdb     {device}
\tspares
\t  sdc       AVAIL

errors: {errors}
"""
HEALTHY_POOL = {
    "state": "ONLINE",
    "scan": "scrub repaired 0B in 00:10:05 with 0 errors on Sun Jan  3 00:34:07 2027",
    "device": "ONLINE       0     0     0",
    "errors": "No known data errors",
}


@pytest.fixture
def write_files(hardware_root):
    def write(files):
        for name, content in files.items():
            (hardware_root / name).parent.mkdir(parents=True, exist_ok=True)
            (hardware_root / name).write_text(
                json.dumps(content) if isinstance(content, dict) else f"{content}\n"
            )

    return write


@pytest.fixture
def install_program(write_files, hardware_root, monkeypatch):
    def install(name, script):
        write_files({f"bin/{name}": f"#!/bin/sh\n{script.format(root=hardware_root)}"})
        (hardware_root / "bin" / name).chmod(0o755)

    monkeypatch.setenv("PATH", f"{hardware_root}/bin:{os.environ['PATH']}")
    return install


@pytest.fixture
def probe_disks(write_files, install_program, probe):
    """Return a function that probes `sda` and others as a new process would, without `saved_state`."""
    install_program("smartctl", FAKE_SMARTCTL)

    def run_probe(sda, others=None, days=0, **keys):
        disks = {"sda": sda} | (others or {})
        scan = {"devices": [{"name": f"/dev/{name}", "type": "scsi", "protocol": "SCSI"} for name in disks]}
        write_files({f"smartctl/{name}": document for name, document in (disks | {"--scan": scan}).items()})
        later = replace(probe, now=probe.now + timedelta(days=days), saved_state={})
        return build_check("smart", **keys).run_probe(later)

    return run_probe


def build_disk(passed=True, exit_status=0, **fields):
    identity = {"model_name": "WDC WD40EFRX", "serial_number": "WD-1", "temperature": {"current": 34}}
    return {"smartctl": {"exit_status": exit_status}, "smart_status": {"passed": passed}} | identity | fields


def build_ata_disk(attribute_id, name, raw, when_failed="", **fields):
    raw_value = {"value": 2**33, "string": str(raw)}
    table = [{"id": attribute_id, "name": name, "when_failed": when_failed, "raw": raw_value}]
    return build_disk(ata_smart_attributes={"table": table}, **fields)


def build_nvme_disk(passed=True, **log):
    defaults = {"critical_warning": 0, "media_errors": 0, "percentage_used": 3}
    return build_disk(passed, nvme_smart_health_information_log=defaults | log)


def build_tested_nvme_disk(*tests):
    """`tests` are pairs of a test code and a result, newest first."""
    table = [
        {"self_test_code": {"value": code}, "self_test_result": {"value": result}} for code, result in tests
    ]
    return build_nvme_disk() | {"nvme_self_test_log": {"table": [None, *table]}}


def build_message(text):
    return {"smartctl": {"messages": [{"string": text, "severity": "error"}], "exit_status": 2}}


PENDING_DISK = build_ata_disk(197, "Current_Pending_Sector", 8)
ASLEEP = build_message("Device is in STANDBY mode, exit(2)")
DENIED = build_message("Smartctl open device: /dev/sda failed: Permission denied")


@pytest.mark.parametrize(
    ("document", "status", "message"),
    [
        (build_ata_disk(197, "Current_Pending_Sector", "0 (2 0)"), "ok", "1 disk passed: sda (34 °C)"),
        (PENDING_DISK, "error", "sda (WDC WD40EFRX, serial WD-1): 8 pending sectors"),
        (build_ata_disk(197, "Not_In_Use", 8), "ok", "passed"),
        (build_ata_disk(198, "Offline_Uncorrectable", 1), "error", "1 uncorrectable sector"),
        (build_ata_disk(5, "Reallocated_Sector_Ct", 16), "warn", "16 reallocated sectors"),
        (build_ata_disk(10, "Spin_Retry_Count", 9, "now", passed=False), "critical", "FAILED (Spin_Retry"),
        (build_disk(exit_status=128), "error", "a self-test failed"),
        (build_ata_disk(5, "New_Bad_Blk_Count", 3), "warn", "3 reallocated sectors"),
        (build_ata_disk(187, "Reported_UE_Counts", 3), "warn", "3 uncorrected errors"),
        (build_ata_disk(198, "Uncor_Read_Error_Ct", 3), "error", "3 uncorrectable sectors"),
        (build_ata_disk(198, "Host_Reads_GiB", 3), "ok", "passed"),
        (
            build_ata_disk(173, "Wear_Leveling_Count", 3, endurance_used={"current_percent": 100}),
            "warn",
            "100%",
        ),
        (build_tested_nvme_disk((1, 0), (2, 7)), "error", "a self-test failed"),
        (build_tested_nvme_disk((1, 2), (2, 0), (2, 7)), "ok", "passed"),
        (build_nvme_disk(percentage_used=100), "error", "100% of its rated endurance"),
        (build_nvme_disk(), "ok", "passed"),
        (build_nvme_disk(False, critical_warning=8), "critical", "media is read-only"),
        (build_nvme_disk(media_errors=2), "error", "2 media errors"),
        (build_nvme_disk(percentage_used=93), "warn", "93% of its rated endurance"),
        (build_disk(scsi_grown_defect_list=4), "warn", "4 reallocated sectors"),
        (build_disk(scsi_error_counter_log={"read": {"total_uncorrected_errors": 3}}), "error", "3 media"),
        (DENIED, "unknown", '["sudo", "-n", "smartctl"]'),
        (ASLEEP, "warn", "asleep"),
        ({"smart_support": {"available": False}}, "unknown", "no disk with SMART"),
        ("=======> UNRECOGNIZED OPTION: json", "unknown", "smartctl 7.0 or later"),
        (build_disk(ata_smart_attributes={"table": 5}), "unknown", "unexpected format"),
    ],
)
def test_smart_status(probe_disks, document, status, message):
    reading = probe_disks(document)
    assert reading.status == status and message in reading.message


def test_sleeping_disk_keeps_its_failure_and_is_not_woken(probe_disks, write_files, hardware_root):
    write_files({"sys/block/sda/device/vendor": "ATA     "})
    awake, asleep = probe_disks(PENDING_DISK), probe_disks(ASLEEP, days=1)
    assert awake.metrics == {"pending_sectors sda": 8, "celsius sda": 34} and asleep.metrics == {}
    assert (asleep.status, asleep.cause, asleep.parts) == ("error", awake.cause, awake.parts)
    expected_calls = {"--json --scan", "--json --all --nocheck=standby --device=sat /dev/sda"}
    assert set((hardware_root / "calls").read_text().splitlines()) == expected_calls


def test_failed_power_mode_query_does_not_keep_a_healthy_result(probe_disks):
    documents = [build_disk(), ASLEEP, build_message("Device is in SLEEP mode, exit(2)")]
    assert [probe_disks(document, days=day).status for day, document in enumerate(documents)] == [
        "ok",
        "ok",
        "warn",
    ]


def test_increasing_counter_is_an_error_for_a_week(probe_disks):
    samples = [(0, 8), (1, 16), (5, 16), (9, 16)]
    readings = [
        probe_disks(build_ata_disk(5, "Reallocated_Sector_Ct", count), days=day) for day, count in samples
    ]
    assert [reading.status for reading in readings] == ["warn", "error", "error", "warn"]


def test_unresponsive_disk_is_an_error_even_if_optional(install_program, probe):
    install_program("smartctl", "sleep 60")
    reading = build_check("smart", devices="/dev/sda", optional=True, timeout="0.3s").run_probe(probe)
    assert (reading.status, reading.parts) == ("error", ("sda",))


@pytest.mark.parametrize(
    ("sda_serial", "others", "keys"),
    [("B", {"sdb": build_disk(serial_number=serial)}, {}) for serial in "AC"] + [("B", {}, {"ignore": "A"})],
    ids=["returns", "replaced", "ignored"],
)
def test_missing_internal_disk_is_an_error_until_resolved(probe_disks, sda_serial, others, keys):
    assert probe_disks(build_disk(serial_number="A"), {"sdb": build_disk(serial_number="B")}).status == "ok"
    for days in (1, 90):
        reading = probe_disks(build_disk(serial_number="B"), days=days, optional=True)
        assert (reading.status, reading.parts) == ("error", ("A",))
    assert probe_disks(build_disk(serial_number=sda_serial), others, **keys).status == "ok"


def test_removed_usb_disk_and_empty_card_reader_are_ok(probe_disks, write_files, hardware_root):
    write_files({"sys/devices/usb2/sdb/size": 8, "sys/block/sdc/removable": 1, "sys/block/sdc/size": 0})
    (hardware_root / "sys/block/sdb").symlink_to(hardware_root / "sys/devices/usb2/sdb")
    assert probe_disks(build_disk(), {"sdb": build_disk(serial_number="USB")}).status == "ok"
    readers = {"sdc": build_message("command failed"), "sdd": build_message("failed: No medium found")}
    assert probe_disks(build_disk(), readers).status == "ok"


def test_smart_report_accepts_a_device_name_with_a_colon(write_files, install_program, probe):
    install_program("smartctl", FAKE_SMARTCTL)
    write_files({"smartctl/usb-WD_1-0:0": PENDING_DISK})
    check = build_check("smart", devices="/dev/disk/by-id/usb-WD_1-0:0")
    for part in (*check.run_probe(probe).parts, *check.devices):
        assert "Current_Pending_Sector" in check.inspect_target(probe, part)


def test_smart_settings(probe_disks, probe):
    assert probe_disks(DENIED, optional=True).status == "warn"
    assert probe_disks(build_disk(), {"sdb": build_message("/dev/sdb: Unknown USB bridge")}).status == "ok"
    assert probe_disks(build_disk(), {"sdb": PENDING_DISK}, ignore="/dev/sdb").status == "ok"
    assert probe_disks(PENDING_DISK, tolerate={"pending_sectors": 8}).status == "ok"
    assert probe_disks(build_message("failed: No such device"), devices="/dev/sda -d sat").status == "error"
    assert "is not a device" in get_config_error("smart", devices="--smart=off")
    with pytest.raises(PulseError, match="covers sda"):
        build_check("smart").inspect_target(probe, "/dev/sdz")


@pytest.mark.parametrize(
    ("header", "counts", "status", "message"),
    [
        ("active raid1 sdb1[1] sda1[0]", "[2/2] [UU]", "ok", "md0 (raid1) is healthy: 2 of 2"),
        (
            "active (auto-read-only) raid1 sdb1[1] sda1[0]",
            "[2/2] [UU]\n      \tresync=PENDING",
            "ok",
            "pending",
        ),
        ("active raid0 sdb1[1] sda1[0]", "512k chunks", "ok", "healthy"),
        ("active raid1 sdb1[1](W)(F) sda1[0]", "[2/1] [U_]", "error", "1 of 2 devices active, sdb1 failed"),
        (
            "active raid5 sda[0] sdb[1]",
            "[3/2] [UU_]\n      [==>..]  recovery = 12.6% (1/8)",
            "error",
            "12.6%",
        ),
        ("active raid1 sdc[2] sdb[1](F) sda[0]", "[2/2] [UU]", "error", "has a failed device"),
        ("active raid5 sda[0]", "[3/1] [U__]", "critical", "has failed"),
        ("broken raid0 sdb1[1] sda1[0]", "512k chunks", "critical", "has failed"),
        ("inactive sda1[0](S)", "", "critical", "md0 (md) is inactive"),
        ("active raid1 sda1[0]", "", "unknown", "unrecognized"),
    ],
)
def test_md_status(write_files, probe, header, counts, status, message):
    write_files({"proc/mdstat": MDSTAT.format(header=header, counts=counts)})
    reading = build_check("raid").run_probe(probe)
    assert reading.status == status and message in reading.message and "md127" not in reading.message


def test_second_failed_device_is_a_new_part(write_files, probe):
    readings = []
    for counts in ("[5/4] [UUUU_]", "[5/3] [UUU__]"):
        write_files({"proc/mdstat": MDSTAT.format(header="active raid6 sda[0]", counts=counts)})
        readings.append(build_check("raid").run_probe(probe))
    assert set(readings[0].parts) < set(readings[1].parts) and readings[0].cause == readings[1].cause
    assert "[UUU__]" in build_check("raid").inspect_target(probe, readings[1].parts[-1])
    assert build_check("raid", arrays=["/dev/md0", "md1"]).run_probe(probe).status == "critical"
    assert "md0" not in build_check("raid", ignore="/dev/md0").run_probe(probe).message


@pytest.mark.parametrize(
    ("changes", "status", "message"),
    [
        ({}, "ok", "tank (zfs) is healthy"),
        ({"device": "ONLINE       0     0     4"}, "warn", "sdb has 0 read, 0 write and 4 checksum errors"),
        ({"state": "DEGRADED", "device": "UNAVAIL  0 0 0  was /dev/sdb1"}, "error", "degraded: sdb unavail"),
        ({"scan": "resilver in progress since Sun\n\t1G resilvered, 4.88% done"}, "ok", "resilver 4.88%"),
        ({"errors": "3 data errors, use '-v' for a list"}, "critical", "corrupt data: 3 data errors"),
        ({"state": "SUSPENDED"}, "critical", "is suspended"),
        ({"state": "NOVEL"}, "unknown", "unrecognized"),
    ],
)
def test_zfs_status(write_files, install_program, probe, changes, status, message):
    write_files({"dev/zfs": "", "zpool": ZPOOL_STATUS.format(**HEALTHY_POOL | changes)})
    install_program("zpool", "cat {root}/zpool")
    reading = build_check("raid").run_probe(probe)
    assert reading.status == status and message in reading.message


def test_unreadable_or_absent_hardware_is_never_ok(write_files, install_program, probe):
    for check_type in ("raid", "temperature"):
        readings = [build_check(check_type, optional=optional).run_probe(probe) for optional in (False, True)]
        assert [reading.status for reading in readings] == ["unknown", "warn"]
    write_files({"dev/zfs": ""})
    install_program("zpool", "echo Permission denied >&2; exit 1")
    assert (
        build_check("raid", arrays="tank").run_probe(probe).message
        == "zpool status failed: Permission denied"
    )


@given(strategies.integers(0, 400))
def test_truncated_degraded_pool_is_never_ok(length):
    text = ZPOOL_STATUS.format(**HEALTHY_POOL | {"state": "DEGRADED"})[:length]
    assert all(raid.parse_zfs_pool(*item).status != "ok" for item in raid.split_zpool_status(text).items())


def build_chip(index, name, **attributes):
    return {
        f"sys/class/hwmon/hwmon{index}/{key}": value for key, value in (attributes | {"name": name}).items()
    }


@pytest.mark.parametrize(
    ("name", "attributes", "keys", "status"),
    [
        ("coretemp", {"temp1_input": 79000, "temp1_max": 80000, "temp1_crit": 100000}, {}, "ok"),
        ("coretemp", {"temp1_input": 80000, "temp1_max": 80000, "temp1_crit": 100000}, {}, "warn"),
        ("nvme", {"temp1_input": 85850, "temp1_max": 65261850, "temp1_crit": 84850}, {}, "error"),
        ("k10temp", {"temp1_input": 101000}, {}, "error"),
        ("nct6798", {"temp1_input": 115000, "temp1_max": 0}, {}, "warn"),
        ("nct6798", {"temp1_input": 115000, "temp1_label": "AUXTIN1", "temp1_crit": 100000}, {}, "ok"),
        (
            "it87",
            {"temp1_input": 127000, "temp2_input": "", "temp3_input": 99000, "temp3_fault": 1},
            {},
            "ok",
        ),
        ("drivetemp", {"temp1_input": 99000}, {}, "ok"),
        ("amdgpu", {"temp1_input": 99000, "device/power/runtime_status": "suspended"}, {}, "ok"),
        ("nvme", {"temp1_input": 61000}, {"critical": 60}, "critical"),
        ("nvme", {"temp1_input": 99000}, {"ignore": "NVMe/*"}, "ok"),
        ("nvme", {"temp1_input": 40000}, {"sensors": ["nvme", "coretemp"]}, "unknown"),
    ],
)
def test_temperature_status(write_files, probe, name, attributes, keys, status):
    write_files(build_chip(0, "acpitz", temp1_input=30000) | build_chip(1, name, **attributes))
    assert build_check("temperature", **keys).run_probe(probe).status == status


def test_temperature_metrics_name_each_device(write_files, hardware_root, probe):
    for index in (0, 1):
        write_files(build_chip(index, "nvme", temp1_input=40000 + index * 1000, temp2_input=30000))
        write_files({f"sys/devices/nvme{index}/model": ""})
        (hardware_root / f"sys/class/hwmon/hwmon{index}/device").symlink_to(f"../../../devices/nvme{index}")
    assert build_check("temperature").run_probe(probe).metrics == {
        "celsius nvme:nvme0": 40,
        "celsius nvme:nvme1": 41,
    }


def test_defaults_follow_hardware_and_run_no_program(
    write_files, install_program, hardware_root, home, configure
):
    def list_enabled_types():
        return get_default_checks().keys() & HARDWARE_TYPES

    install_program("smartctl", FAKE_SMARTCTL)
    write_files({"dev/sda": "", "sys/block/sda/device/vendor": "ATA", "proc/self/status": "CapEff:\t0000"})
    write_files(
        {"proc/mdstat": "Personalities :\nunused devices: <none>"} | build_chip(0, "drivetemp", temp1_input=1)
    )
    assert list_enabled_types() == set()
    write_files(
        {"proc/self/status": "CapEff:\t000001ffffffffff", "sys/block/sda/device/model": "QEMU HARDDISK"}
    )
    assert list_enabled_types() == set()
    write_files({"sys/block/sda/device/model": "WDC WD40EFRX", "proc/mdstat": MDSTAT})
    write_files(build_chip(1, "coretemp", temp1_input=40000))
    assert list_enabled_types() == HARDWARE_TYPES and not (hardware_root / "calls").exists()
    write_initial_config(home)
    checks = configure(home.config.read_text()).resolved.checks
    assert all(checks[name].optional for name in HARDWARE_TYPES)
