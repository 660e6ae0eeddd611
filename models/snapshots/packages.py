"""The logs of package managers."""

import re
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from ..changes import Change, ChangeKind
from ..common.base import Model
from ..common.text import format_count

MAX_NAMED_PACKAGES = 5


class PackageLog(NamedTuple):
    path: Path
    pattern: str
    """Matches one operation, with the groups `action`, `name` and `versions`."""


_RPM_PACKAGE = r"(?:\d+:)?(?P<name>\S+)-(?P<versions>[^\s-]+-[^\s-]+)$"
PACKAGE_LOGS = {
    "dpkg": PackageLog(
        Path("/var/log/dpkg.log"),
        r"^\S+ \S+ (?P<action>install|upgrade|remove) (?P<name>[^\s:]+)\S* (?P<versions>.+)",
    ),
    "dnf": PackageLog(
        Path("/var/log/dnf.rpm.log"), rf" (?P<action>Installed|Upgrade|Downgrade|Erase): {_RPM_PACKAGE}"
    ),
    "yum": PackageLog(Path("/var/log/yum.log"), rf" (?P<action>Installed|Updated): {_RPM_PACKAGE}"),
    "pacman": PackageLog(
        Path("/var/log/pacman.log"),
        r"\[ALPM\] (?P<action>installed|upgraded|downgraded|removed) (?P<name>\S+) \((?P<versions>.+)\)",
    ),
    "apk": PackageLog(
        Path("/var/log/apk.log"),
        r"\) (?P<action>Installing|Upgrading|Downgrading|Purging) (?P<name>\S+) \((?P<versions>.+)\)",
    ),
}


class PackageLogCursor(Model):
    first_line: str = ""
    """Identifies the file: it differs after a rotation."""
    offset: int = 0


def parse_package_log(log: PackageLog, text: str, time: datetime) -> Change | None:
    """Return one change for all the operations in `text`, or None if it has none."""
    names: dict[str, None] = {}
    lines: list[str] = []
    for match in filter(None, map(re.compile(log.pattern).search, text.splitlines())):
        names[match["name"]] = None
        versions = " → ".join(word for word in match["versions"].split() if word not in ("<none>", "->"))
        lines.append(f"{match['action'].lower()} {match['name']} {versions}")
    if not names:
        return None
    listed = ", ".join(list(names)[:MAX_NAMED_PACKAGES]) + (", …" if len(names) > MAX_NAMED_PACKAGES else "")
    summary = f"{format_count(len(names), 'package')} changed: {listed}"
    return Change(time=time, kind=ChangeKind.PACKAGE, summary=summary, detail="\n".join(lines))
