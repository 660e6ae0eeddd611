"""`pulse import`."""

import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from ..models.common.text import format_count
from ..tasks.importers.conversion import SourceTool, convert_export, write_env_file


def import_monitors(
    tool: SourceTool,
    file: Annotated[Path, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    env_file: Path | None = None,
) -> None:
    """Print the monitors of Gatus, Uptime Kuma or Healthchecks as TOML for pulse.toml.

    Whatever has no equivalent is left as a comment and listed on stderr. No host is contacted.

    Parameters
    ----------
    tool
        The tool that FILE comes from.
    file
        Gatus's YAML file or directory; kuma.db, its directory or a JSON backup; or the response of
        Healthchecks' /api/v3/checks/. Use - for YAML or JSON on stdin.
    env_file
        Write the secrets, which the TOML only references, to this new file with mode 0600.
    """
    result = convert_export(tool, file)
    lines = list(result.report)
    secret_count = format_count(len(result.secrets), "secret")
    if env_file:
        write_env_file(env_file, result)
        lines.append(f"Wrote {secret_count} to {env_file}.")
    elif result.secrets:
        lines.append(f"The TOML references {secret_count}; add --env-file PATH to save the values.")
    if result.source_variables:
        lines.append(f"Also set these variables of the source: {', '.join(result.source_variables)}.")
    print(result.toml, end="", flush=True)
    print(*lines, sep="\n", file=sys.stderr)
