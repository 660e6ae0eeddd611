"""Runs a collector as the briefing does."""

from datetime import date
from zoneinfo import ZoneInfo

from prefect_pulse.blocks.collectors import get_collector_class
from prefect_pulse.blocks.collectors.base import CollectorContext

BERLIN = ZoneInfo("Europe/Berlin")
TODAY = date(2027, 1, 4)


def run_collector(home, type, day=TODAY, zone=BERLIN, **settings):
    return get_collector_class(type)(**settings).collect_items(CollectorContext("source", day, zone, home))


def list_titles(output):
    return [item.title for item in output.items]
