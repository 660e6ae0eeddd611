"""The output of a Nagios plugin: text, then `|` and performance data."""

import re
from math import isfinite

_PERFDATA_PATTERN = re.compile(
    r"(?<!\S)(?:'((?:[^'\n]|''){1,200})'|([^\s'=]{1,200}))="
    r"(U|[-+]?(?:\d++(?:[.,]\d*+)?|\.\d++)(?:[eE][-+]?\d++)?)[^\s;\d]*+(?:;\S*+)?(?!\S)"
)


def parse_plugin_output(output: str) -> tuple[str, dict[str, float]]:
    """Return the text and the performance data, each value in the plugin's own unit."""
    lines: list[str] = []
    values: dict[str, float] = {}
    in_perfdata = False
    for index, line in enumerate(output.strip().splitlines()):
        text, separator, data = ("", "|", line) if in_perfdata else line.rpartition("|")
        matches = _PERFDATA_PATTERN.findall(data) if separator else []
        for quoted_label, label, raw_value in matches:
            if raw_value != "U" and isfinite(value := float(raw_value.replace(",", "."))):
                values[label or quoted_label.replace("''", "'")] = value
        # A `|` without performance data after it is ordinary text, as in a table.
        lines.append(text.rstrip() if matches or (separator and not data.strip()) else line.rstrip())
        in_perfdata = bool(matches) and index > 0
    return "\n".join(lines).strip(), values
