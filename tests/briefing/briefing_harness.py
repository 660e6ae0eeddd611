"""A Pulse home whose collectors are real programs, with items that a test can change."""

import json
import sys

from prefect_pulse.flows.briefing import run_briefing
from prefect_pulse.models.notifications.notification import Notification
from prefect_pulse.store import events
from prefect_pulse.store.briefing import circuit_breakers
from prefect_pulse.store.database.schema import load_all
from prefect_pulse.store.notifications import outbox
from prefect_pulse.tasks.briefing.run import create_context

PROGRAM = """\
import pathlib, sys
name = sys.argv[1]
with open(f"{name}.runs", "a") as runs:
    runs.write("x")
text = pathlib.Path(f"{name}.json").read_text()
sys.exit(text[1:]) if text.startswith("!") else print(text)
"""


def build_collector_toml(name, extra_toml="retries = 0"):
    command = json.dumps([sys.executable, "-IS", "source.py", name])
    return f'[collectors.{name}]\ntype = "command"\ncommand = {command}\n{extra_toml}\n'


def build_brain_toml(model, extra_toml=""):
    return f'[brain]\nbase_url = "{model.url}"\napi_key = "{model.key}"\n{extra_toml}\n'


def parse_prompt_items(call):
    """Return the items in the prompt of an LLM call."""
    return [json.loads(line) for line in call["messages"][0]["content"].splitlines()[1:]]


def make_classifier(**buckets):
    """Return a reply function that classifies items by title."""

    def build_reply(call):
        ids = {entry["title"]: entry["id"] for entry in parse_prompt_items(call) if "id" in entry}
        return json.dumps(
            {name: [ids.get(entry, entry) for entry in titles] for name, titles in buckets.items()}
        )

    return build_reply


class BriefingHarness:
    def __init__(self, configure, toml, **items):
        self.runtime = configure(f'timezone = "UTC"\n{toml}\n[checks]\n')
        self.home, self.vault = self.runtime.home.path, self.runtime.home.path / "vault"
        (self.home / "source.py").write_text(PROGRAM)
        self.set_items(**items)

    def set_items(self, **items):
        """Set each source's output: a list is printed as JSON, and a string is an error message."""
        for name, value in items.items():
            (self.home / f"{name}.json").write_text(
                f"!{value}" if isinstance(value, str) else json.dumps(value)
            )

    def run_briefing(self, **options):
        return run_briefing(create_context(self.runtime, **options))

    def count_runs(self, name):
        file = self.home / f"{name}.runs"
        return len(file.read_text()) if file.exists() else 0

    def get_breaker(self, name):
        with self.runtime.store.read_transaction() as db:
            return circuit_breakers.get_breaker(db, name)

    @property
    def notifications(self):
        with self.runtime.store.read_transaction() as db:
            return load_all(db, Notification, outbox.notifications.select().order_by("id"))

    @property
    def sent_texts(self):
        return [entry.message.to_plain_text() for entry in self.notifications]

    @property
    def sections(self):
        """The sections of the last notification, keyed by the first word of the heading."""
        return {
            entry.heading.partition(" ")[0]: entry.text for entry in self.notifications[-1].message.sections
        }

    @property
    def events(self):
        with self.runtime.store.read_transaction() as db:
            return events.find_events(db)
