"""Checks the temperature sensors of Linux's hwmon interface."""

import re
from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, NamedTuple

from pydantic import Field

from ....models.checks.readings import Reading, Status
from .. import hardware
from ..base import InspectionTool, NonEmptyStrings, ProbeContext
from ..failures import CheckFailure, require_threshold_order
from ..hardware import HardwareCheck, read_attribute

DEFAULT_WARN_CELSIUS, DEFAULT_CPU_ERROR_CELSIUS = 85, 100
# An input without a sensor reads as -128, 127 or 255, and an unset limit as 0 or several thousand.
_PLAUSIBLE_VALUES, _PLAUSIBLE_LIMITS = (-55, 126), (40, 150)
_CPU_CHIP = re.compile("coretemp|k10temp|zenpower|cpu|soc")
_UNCONNECTED_LABEL = re.compile(r"AUXTIN\d*")

Celsius = Annotated[float, Field(ge=-50, le=200)]


class Sensor(NamedTuple):
    chip: str
    label: str
    celsius: float
    maximum: float | None
    critical: float | None

    @property
    def name(self) -> str:
        return f"{self.chip}/{self.label}"


class TemperatureCheck(HardwareCheck):
    inspection_tool = InspectionTool(
        "temperatures", "Each sensor's temperature and limits. Leave `part` empty."
    )

    sensors: NonEmptyStrings = ()
    """Chips or `CHIP/LABEL`, as names or globs. Each must match a sensor. Default: all."""
    ignore: NonEmptyStrings = ()
    """Sensors to exclude, in the same form."""
    warn: Celsius | None = None
    """Warn at this temperature in °C. Default: the sensor's maximum, or 85."""
    error: Celsius | None = None
    """Fail at this temperature. Default: the sensor's critical limit, or 100 for a CPU without one."""
    critical: Celsius | None = None
    """Fail as critical at this temperature."""

    _validate_thresholds = require_threshold_order("warn", "error", "critical")

    def run_probe(self, probe: ProbeContext) -> Reading:
        sensors = self._read_sensors()
        absences = [
            f"no readable temperature sensor matches {glob!r}"
            for glob in self.sensors
            if not any(_matches_sensor(sensor.chip, sensor.label, glob) for sensor in sensors)
        ]
        if not (sensors or absences):
            absences = ["no readable temperature sensor in /sys/class/hwmon"]
        failures = [CheckFailure(Status.UNKNOWN, text, text) for text in absences]
        if not sensors:
            return self.build_hardware_reading(failures, "", {}, {})
        metrics: dict[str, float] = {}
        worst_by_chip: dict[str, CheckFailure] = {}
        for sensor in sensors:
            metrics.setdefault(f"celsius {sensor.chip}", sensor.celsius)
            failure, worst = self._check_sensor(sensor), worst_by_chip.get(sensor.chip)
            if failure and (not worst or failure.status.rank > worst.status.rank):
                worst_by_chip[sensor.chip] = failure
        hottest = sensors[0]
        data: dict[str, object] = {"sensor": hottest.name, "celsius": hottest.celsius}
        data["sensors"] = {sensor.name: sensor.celsius for sensor in sensors}
        ok_message = f"the hottest sensor is {hottest.name}, at {hottest.celsius:g} °C"
        return self.build_hardware_reading(
            [*worst_by_chip.values(), *failures], ok_message, data, dict(sorted(metrics.items()))
        )

    def inspect_target(self, probe: ProbeContext, part: str) -> str:
        lines = (
            f"{sensor.name}: {sensor.celsius:g} °C"
            + "".join(f", {status} from {limit:g}" for status, limit in self._get_limits(sensor).items())
            for sensor in self._read_sensors()
        )
        return "\n".join(lines) or "There is no readable sensor."

    def _get_limits(self, sensor: Sensor) -> dict[Status, float]:
        """Return the thresholds of `sensor`, most severe first."""
        error = sensor.critical or (DEFAULT_CPU_ERROR_CELSIUS if _CPU_CHIP.match(sensor.chip) else None)
        # k10temp reports a fixed maximum of 70 °C on old kernels, which is a normal temperature.
        warn = (None if sensor.chip.startswith("k10temp") else sensor.maximum) or DEFAULT_WARN_CELSIUS
        limits = {
            Status.CRITICAL: self.critical,
            Status.ERROR: error if self.error is None else self.error,
            Status.WARN: warn if self.warn is None else self.warn,
        }
        return {status: limit for status, limit in limits.items() if limit is not None}

    def _check_sensor(self, sensor: Sensor) -> CheckFailure | None:
        for status, limit in self._get_limits(sensor).items():
            if sensor.celsius >= limit:
                text = f"{sensor.name} is at {sensor.celsius:g} °C ({status} from {limit:g} °C)"
                return CheckFailure(status, text, f"{sensor.chip} is hot", sensor.chip)
        return None

    def _read_sensors(self) -> list[Sensor]:
        """Return the selected sensors, hottest first."""
        chips = hardware.list_sensor_chips()
        name_counts = Counter(name for name, _ in chips)
        sensors: list[Sensor] = []
        for name, directory in chips:
            # The number in `hwmon3` can change at boot, so the device distinguishes chips of one driver.
            device = directory / "device"
            suffix = device.resolve().name if device.exists() else directory.name
            sensors += self._read_chip(f"{name}:{suffix}" if name_counts[name] > 1 else name, directory)
        return sorted(sensors, key=lambda sensor: -sensor.celsius)

    def _read_chip(self, chip: str, directory: Path) -> Iterator[Sensor]:
        if read_attribute(directory / "device/power/runtime_status") == "suspended":
            return  # reading it would wake the device
        for file in sorted(directory.glob("temp*_input")):
            prefix = file.name.removesuffix("_input")
            label = read_attribute(directory / f"{prefix}_label") or prefix
            is_listed = any(_matches_sensor(chip, label, glob) for glob in self.sensors)
            if not is_listed and (self.sensors or _UNCONNECTED_LABEL.fullmatch(label)):
                continue
            if any(_matches_sensor(chip, label, glob) for glob in self.ignore):
                continue
            is_faulty = read_attribute(directory / f"{prefix}_fault") == "1"
            if not is_faulty and (celsius := _read_celsius(file, *_PLAUSIBLE_VALUES)) is not None:
                maximum, critical = (
                    _read_celsius(directory / f"{prefix}_{key}", *_PLAUSIBLE_LIMITS)
                    for key in ("max", "crit")
                )
                yield Sensor(chip, label, celsius, maximum, critical)


def _matches_sensor(chip: str, label: str, glob: str) -> bool:
    driver = chip.partition(":")[0]
    names = (chip, driver, f"{chip}/{label}", f"{driver}/{label}")
    return any(fnmatchcase(name.casefold(), glob.casefold()) for name in names)


def _read_celsius(file: Path, minimum: float, maximum: float) -> float | None:
    try:
        celsius = round(int(read_attribute(file)) / 1000, 1)
    except ValueError:
        return None
    return celsius if minimum <= celsius <= maximum else None


CHECK = TemperatureCheck
