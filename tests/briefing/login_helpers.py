"""Helpers for the tests of collectors that require a sign-in."""

from datetime import date, datetime
from zoneinfo import ZoneInfo

from prefect_pulse.blocks.collectors.base import CollectorContext
from prefect_pulse.blocks.collectors.login_prompt import LoginPrompt

BERLIN = ZoneInfo("Europe/Berlin")


def make_context(home, zone=BERLIN):
    return CollectorContext("work", date(2027, 1, 4), zone, home)


def parse_berlin_time(text):
    return datetime.fromisoformat(text).replace(tzinfo=BERLIN)


def list_titles(output):
    return [item.title for item in output.items]


def make_browser_prompt(service):
    return LoginPrompt(
        print_text=print, read_input=input, read_secret=input, open_browser=service.open_browser
    )


def make_paste_prompt(get_input, **options):
    """Return a prompt without a browser. `get_input` receives the printed URL, if any."""
    printed = []

    def read_input(_):
        return get_input(next((word for word in " ".join(printed).split() if "://" in word), None))

    return LoginPrompt(print_text=printed.append, read_input=read_input, read_secret=read_input, **options)
