"""`pulse schema`."""

import json
from typing import Annotated

from cyclopts import Parameter

lazy from ..tasks.config.reference import render_reference
lazy from ..tasks.config.schema import build_config_schema


def schema(*, markdown: Annotated[bool, Parameter(negative="")] = False) -> None:
    """Print the JSON Schema of pulse.toml, for editor completion and validation.

    `pulse up` keeps a copy in PULSE_HOME, and the first line of the generated pulse.toml refers to it.

    Parameters
    ----------
    markdown
        Print a Markdown reference instead.
    """
    json_schema = build_config_schema()
    print(render_reference(json_schema) if markdown else json.dumps(json_schema, indent=1))
