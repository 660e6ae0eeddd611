"""Checks Linux md arrays and ZFS pools."""

from fnmatch import fnmatchcase

from ....models.checks import raid
from ....models.checks.readings import Reading, Status
from ....models.common.base import PulseError
from ....models.common.times import format_duration
from ....utils.commands import run_command
from .. import hardware
from ..base import InspectionTool, NonEmptyStrings, ProbeContext
from ..failures import CheckFailure, format_excerpt, format_list, normalize_cause
from ..hardware import HardwareCheck

MAX_OUTPUT_BYTES = 2_000_000


class RaidCheck(HardwareCheck):
    inspection_tool = InspectionTool(
        "raid_status", "The lines of /proc/mdstat and `zpool status`. `part` is an array or a pool."
    )

    arrays: NonEmptyStrings = ()
    """The md arrays and ZFS pools that must exist, such as `md0` or `tank`. Default: all that exist."""
    ignore: NonEmptyStrings = ()
    """Arrays and pools to exclude, as names or globs."""

    def run_probe(self, probe: ProbeContext) -> Reading:
        md_sections, zfs_sections, failures = self._read_sections(probe)
        arrays = [array for item in md_sections.items() if (array := raid.parse_md_array(*item))]
        arrays += [raid.parse_zfs_pool(*item) for item in zfs_sections.items()]
        if not failures:
            missing = sorted(_resolve_names(self.arrays) - {array.name for array in arrays})
            failures = [
                CheckFailure(Status.CRITICAL, f"{name} does not exist", f"{name} missing", name)
                for name in missing
            ]
        if not (arrays or failures):
            failures = [CheckFailure(Status.UNKNOWN, "no md array or ZFS pool found", "no array")]
        failures += [
            CheckFailure(array.status, array.format_summary(), f"{array.name} {array.state}", array.name)
            for array in arrays
            if array.status is not Status.OK
        ]
        metrics = {f"failed_devices {array.name}": float(array.failed_count) for array in arrays}
        ok_message = format_list([array.format_summary() for array in arrays], "; ")
        reading = self.build_hardware_reading(
            failures, ok_message, {"arrays": [array._asdict() for array in arrays]}, metrics
        )
        # Each further failed device is a new part, which escalates the incident; a repair removes one.
        further = [
            f"{array.name}: {count} failed devices"
            for array in arrays
            for count in range(2, array.failed_count + 1)
        ]
        return reading.model_copy(update={"parts": (*reading.parts, *further)})

    def inspect_target(self, probe: ProbeContext, part: str) -> str:
        md_sections, zfs_sections, failures = self._read_sections(probe)
        sections = md_sections | zfs_sections
        if not part:
            return (
                "\n".join([*sections.values(), *(failure.text for failure in failures)])
                or "There is no array."
            )
        if section := sections.get(part) or sections.get(part.rpartition(":")[0]):
            return section
        raise PulseError(
            f"{part!r} is not an array of this check, which covers {format_list(list(sections))}"
        )

    def _read_sections(
        self, probe: ProbeContext
    ) -> tuple[dict[str, str], dict[str, str], list[CheckFailure]]:
        """Return the text of each selected md array and ZFS pool, and the failures to read them."""
        required, ignored = _resolve_names(self.arrays), _resolve_names(self.ignore)

        def select_sections(sections: dict[str, str]) -> dict[str, str]:
            return {
                name: text
                for name, text in sections.items()
                if name in (required or sections) and not any(fnmatchcase(name, glob) for glob in ignored)
            }

        md_sections = raid.split_mdstat(hardware.read_attribute(hardware.ROOT / "proc/mdstat"))
        needs_zfs = hardware.has_zfs() and not (required and required <= md_sections.keys())
        output, failures = self._run_zpool(probe) if needs_zfs else ("", [])
        return select_sections(md_sections), select_sections(raid.split_zpool_status(output)), failures

    def _run_zpool(self, probe: ProbeContext) -> tuple[str, list[CheckFailure]]:
        command = [hardware.find_program("zpool") or "zpool", "status", "-p"]
        result = run_command(
            command,
            probe.home.path,
            0.8 * self.timeout.total_seconds(),
            environment={"LC_ALL": "C"},
            max_bytes=MAX_OUTPUT_BYTES,
        )
        if result.exit_code is None:  # it blocks while a pool waits for a failed device
            text = f"zpool status did not finish within {format_duration(self.timeout)}"
            return "", [CheckFailure(Status.ERROR, text, "zpool timeout")]
        output = result.stderr + result.stdout
        if "modules are not loaded" in output or "no pools available" in output:
            return "", []
        if result.exit_code or result.is_truncated or "pool: " not in result.stdout:
            text = f"zpool status failed: {format_excerpt(output) or 'no output'}"
            return result.stdout, [CheckFailure(Status.UNKNOWN, text, normalize_cause(text))]
        return result.stdout, []


def _resolve_names(names: tuple[str, ...]) -> set[str]:
    """Return `names` as kernel names: /dev/md/data is a link to a device such as /dev/md127."""
    return {(hardware.ROOT / name[1:]).resolve().name if name.startswith("/dev/") else name for name in names}


CHECK = RaidCheck
