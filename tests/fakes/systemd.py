"""Fake `systemctl` and `journalctl` executables that report the units added by a test."""

import argparse
import json
import sys
import time
from pathlib import Path

_UNKNOWN_UNIT = {"LoadState": "not-found", "ActiveState": "inactive", "SubState": "dead"}
_DEFAULT_PROPERTIES = {
    "Result": "success",
    "ExecMainStatus": "0",
    "NRestarts": "0",
    "ExecMainStartTimestampMonotonic": "0",
    "Environment": "KEY=in-the-environment",
}


class FakeSystemd:
    """Set PATH to `directory` alone, so that the host's executables cannot run."""

    def __init__(self, directory):
        self.directory = directory
        self._state = {"system": {}, "user": {}, "failure_mode": ""}
        directory.mkdir()
        for name in ("systemctl", "journalctl"):
            (directory / name).write_text(f"#!{sys.executable} -IS\n{Path(__file__).read_text()}")
            (directory / name).chmod(0o755)
        self._save_state()

    def add_unit(self, unit, active="active", sub="running", *, manager="system", journal=(), **properties):
        states = {"LoadState": "loaded", "ActiveState": active, "SubState": sub}
        self._state[manager][unit] = {"properties": states | properties, "journal": journal}
        self._save_state()

    def crash_unit(self, unit):
        """Model `Restart=always`: the unit is active again 100 ms later, with a higher `NRestarts`."""
        properties = self._state["system"][unit]["properties"]
        properties["NRestarts"] = int(properties.get("NRestarts", 0)) + 1
        properties["ExecMainStartTimestampMonotonic"] = time.monotonic_ns() // 1000
        self._save_state()

    def set_failure_mode(self, mode):
        """Set `mode` to `not booted`, `chroot` or `hang`."""
        self._state["failure_mode"] = mode
        self._save_state()

    def _save_state(self):
        (self.directory / "state.json").write_text(json.dumps(self._state))


def _run_systemctl(parser, state):
    parser.add_argument("verb", choices=["list-units", "show"])
    parser.add_argument("units", nargs="*")
    for flag in ("--plain", "--no-legend", "--full"):
        parser.add_argument(flag, action="store_true")
    parser.add_argument("--state")
    parser.add_argument("--property")
    options = parser.parse_intermixed_args([word for word in sys.argv[1:] if word != "--"])
    units = state["user" if options.user else "system"]
    if options.verb == "show":
        blocks = []
        for unit in options.units:
            properties = _DEFAULT_PROPERTIES | units.get(unit, {"properties": _UNKNOWN_UNIT})["properties"]
            requested = options.property.split(",") if options.property else properties
            blocks.append(
                "".join(f"{key}={value}\n" for key, value in properties.items() if key in requested)
            )
        print("\n".join(blocks), end="")
        return
    if not options.no_legend:
        print("  UNIT LOAD ACTIVE SUB DESCRIPTION")
    for name, unit in units.items():
        columns = [unit["properties"][key] for key in ("LoadState", "ActiveState", "SubState")]
        if options.state is None or set(options.state.split(",")) & set(columns):
            print(f"{'' if options.plain else '● '}{name} {' '.join(columns)} The unit {name}")


def _run_journalctl(parser, state):
    for option in ("--unit", "--lines", "--output"):
        parser.add_argument(option)
    options = parser.parse_args()
    journal = state["user" if options.user else "system"].get(options.unit, {}).get("journal")
    print("\n".join((journal or ["-- No entries --"])[-int(options.lines) :]))


def _main():
    program = Path(sys.argv[0])
    state = json.loads((program.parent / "state.json").read_text())
    if state["failure_mode"] == "not booted":
        sys.exit("System has not been booted with systemd as init system (PID 1). Can't operate.")
    if state["failure_mode"] == "chroot":
        print("Running in chroot, ignoring command 'list-units'", file=sys.stderr)
        return
    if state["failure_mode"] == "hang":
        time.sleep(60)
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ("--no-pager", "--user"):
        parser.add_argument(flag, action="store_true")
    (_run_systemctl if program.name == "systemctl" else _run_journalctl)(parser, state)


if __name__ == "__main__":
    _main()
