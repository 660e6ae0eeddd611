"""A change to a monitored system, which may be the cause of a later failure."""

from collections.abc import Collection
from datetime import datetime
from enum import StrEnum
from typing import Annotated

from pydantic import AfterValidator

from .common.base import Model
from .common.masking import Masked
from .common.text import truncate_text

MAX_SUMMARY_LENGTH = 300
MAX_DETAIL_LENGTH = 2000


class ChangeKind(StrEnum):
    CONFIG_FILE = "config_file"
    """An edit to a file in a check's `config_files`."""
    PULSE_CONFIG = "pulse_config"
    """An edit to `pulse.toml`."""
    RESTART = "restart"
    IMAGE = "image"
    REBOOT = "reboot"
    PACKAGE = "package"
    ACTION = "action"
    """The start of an approved action."""
    MANUAL = "manual"
    """Reported with `pulse change` or over HTTP, such as a deploy."""


def _normalize_summary(text: str) -> str:
    return truncate_text(" ".join(text.split()), MAX_SUMMARY_LENGTH)


class Change(Model):
    time: datetime
    """When the change happened, or else when it was detected."""
    kind: ChangeKind
    summary: Annotated[Masked, AfterValidator(_normalize_summary)]
    """One line."""
    detail: Annotated[Masked, AfterValidator(lambda text: truncate_text(text, MAX_DETAIL_LENGTH))] = ""
    """A diff, or a list of packages."""
    checks: tuple[str, ...] = ()
    """The checks that the change concerns. Empty if it may concern any check, as a reboot does."""

    def concerns_any(self, checks: Collection[str]) -> bool:
        return not self.checks or any(check in checks for check in self.checks)
