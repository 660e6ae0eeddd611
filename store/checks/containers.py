"""What Docker's events showed about containers that exited with SIGKILL. Docker keeps only 256 events."""

from ..database.key_value import StateMap

MANUAL_STOPS = StateMap("container-stops/", dict[str, bool])
"""By check name: whether each exit, keyed by container id and time, was requested through the API."""
