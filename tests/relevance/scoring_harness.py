"""Runs scoring and escalation in the test process, with a manual clock."""

from datetime import timedelta

from prefect_pulse.models.common.times import get_utc_now
from prefect_pulse.models.signals.event import SignalEvent
from prefect_pulse.store.relevance import decisions
from prefect_pulse.store.signals import queue
from prefect_pulse.tasks.operations.why import explain_name
from prefect_pulse.tasks.relevance import feedback
from prefect_pulse.tasks.relevance.escalation import escalate_signals
from prefect_pulse.tasks.relevance.scoring import ScorerCache
from prefect_pulse.tasks.signals.ingest import enqueue_signals

HOMEWORK_CONFIG = """
[modules.homework]
watch_directories = ["/in"]
relevant_extensions = [".pdf"]
question_template = "Is {name} homework?"
"""


class ScoringHarness:
    def __init__(self, runtime):
        self.runtime, self.now = runtime, get_utc_now()

    def read_store(self, function, *arguments, **options):
        with self.runtime.store.read_transaction() as db:
            return function(db, *arguments, **options)

    def write_store(self, function, *arguments, **options):
        with self.runtime.store.write_transaction() as db:
            return function(db, *arguments, **options)

    def enqueue_files(self, *paths):
        events = [SignalEvent.from_file(path, "created", 1000, self.now.timestamp()) for path in paths]
        return self.write_store(enqueue_signals, self.runtime.resolved, events, self.now)

    def create_scorers(self):
        return ScorerCache(self.runtime.store, self.runtime.resolved.modules, self.runtime.config.timezone)

    def score_pending(self):
        scorers = self.create_scorers()
        while scorers.process_pending():
            pass
        self.now = max(self.now, get_utc_now())

    def advance_clock(self, seconds):
        self.now += timedelta(seconds=seconds)
        escalate_signals(self.runtime, self.now)

    def process_files(self, *paths):
        self.enqueue_files(*paths)
        self.score_pending()
        self.advance_clock(1)

    def label_target(self, target, useful):
        entries = self.read_store(feedback.resolve_target, self.runtime.resolved, target)
        return self.write_store(feedback.label_signals, entries, useful, by="a test", now=self.now)

    def explain_name(self, name):
        return "\n".join(explain_name(self.runtime, name, self.now, deployments=[], last=0).reasons)

    @property
    def decisions(self):
        return self.read_store(decisions.list_decisions_after, 0, 1000)

    @property
    def entries(self):
        return self.read_store(queue.list_latest, 1000)[::-1]
