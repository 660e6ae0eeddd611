"""Base classes and validators shared by all models."""

from pydantic import BaseModel, ConfigDict


class PulseError(Exception):
    """An error that the user can fix. Its message is printed without a traceback."""


class Model(BaseModel):
    """An immutable value. Validators are built on first use, to keep CLI start-up fast."""

    model_config = ConfigDict(frozen=True, defer_build=True)


class ConfigSection(Model):
    """A table of `pulse.toml`. An unknown key is an error, because it is nearly always a typo."""

    model_config = ConfigDict(extra="forbid", use_attribute_docstrings=True)


def normalize_case(value: object) -> object:
    """Strip and lowercase a string, so that enum values are case-insensitive."""
    return value.strip().lower() if isinstance(value, str) else value


def coerce_to_list(value: object) -> object:
    """Wrap a single string in a list."""
    return [value] if isinstance(value, str) else value
