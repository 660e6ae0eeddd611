"""A pause that ends by itself."""

from datetime import datetime, timedelta

from .common.base import Model, PulseError
from .common.times import parse_duration


class TimedPause(Model):
    paused_at: datetime
    until: datetime


def parse_pause_duration(text: str) -> timedelta:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise PulseError(str(error)) from None
