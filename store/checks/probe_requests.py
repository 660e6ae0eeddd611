"""Requests that a host probe all its checks now: a unique token for each host name."""

from ..database.key_value import StateMap

PROBE_REQUESTS = StateMap("probe-now/", str)
