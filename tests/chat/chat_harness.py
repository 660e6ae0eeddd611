"""Runs the chat service and the dispatcher in this process, against a fake chat service and a fake LLM."""

from contextlib import contextmanager
from datetime import timedelta
from functools import partial

from fakes.anthropic import FakeAnthropic
from fakes.slack import FakeSlack
from fakes.telegram import FakeTelegram
from prefect_pulse.blocks.channels.slack import socket_mode
from prefect_pulse.blocks.channels.slack.channel import SlackChannel
from prefect_pulse.blocks.channels.telegram.channel import TelegramChannel
from prefect_pulse.deployments.pause_state import StoreDeploymentControl
from prefect_pulse.deployments.services.wiring import run_for_chat
from prefect_pulse.models.chat.inbox import InboxMessage
from prefect_pulse.models.common.times import MINUTE, get_utc_now
from prefect_pulse.store import events, inbox, incidents, pause_state
from prefect_pulse.store.database.schema import load_all
from prefect_pulse.store.notifications import outbox
from prefect_pulse.tasks.chat.service import ChatService
from prefect_pulse.tasks.checks import ProbeContext
from prefect_pulse.tasks.notifications.dispatcher import NotificationDispatcher
from prefect_pulse.utils import threads
from support.polling import wait_until
from support.simulation import Simulation, build_http_checks

SERVICES = ("slack", "telegram")
GROUP_CHAT_ID = -1001234
CHECKS = f"""
{build_http_checks("web", "db")}
[checks.app]
type = "log"
path = "app.log"
[tools.notes]
command = ["cat", "notes.txt"]
"""


@contextmanager
def open_chat_harness(service_name, configure, monkeypatch):
    # Throttling has its own tests, and would only slow these down.
    for channel in (SlackChannel, TelegramChannel):
        monkeypatch.setattr(channel, "min_post_interval", property(lambda _: timedelta()))
    for module in (threads, socket_mode):
        monkeypatch.setattr(module, "STOP_POLL_INTERVAL_S", 0.02)
    service = FakeSlack(burst=1000) if service_name == "slack" else FakeTelegram(GROUP_CHAT_ID, burst=1000)
    with service, FakeAnthropic() as model:
        harness = ChatHarness(configure, service, model)
        try:
            yield harness
        finally:
            harness.stop()


class ChatHarness:
    def __init__(self, configure, service, model):
        self._configure, self.service, self.model = configure, service, model
        self.is_slack = isinstance(service, FakeSlack)
        self.unauthorized_user = "U0MALLORY" if self.is_slack else 666
        self._running = []
        self.write_config()
        self.simulation = Simulation(self.runtime, get_utc_now() - 5 * MINUTE)

    def write_config(self, allowed=None, heartbeat="[heartbeat]"):
        allowed = [self.service.user] if allowed is None else allowed
        model = f'[brain]\nbase_url = "{self.model.url}"\napi_key = "{self.model.key}"\n{heartbeat}'
        self.runtime = self._configure(
            f'timezone = "UTC"\n{model}\n{self.service.to_toml("ops", allowed)}{CHECKS}'
        )

    def start(self, connected=True):
        self._running = [
            NotificationDispatcher(self.runtime),
            ChatService(
                self.runtime, StoreDeploymentControl(self.runtime), partial(run_for_chat, self.runtime, None)
            ),
        ]
        for component in self._running:
            component.start()
        wait_until(lambda: self.service.connected or not connected, description="the connection")
        return self

    def stop(self):
        while self._running:
            self._running.pop().stop()

    def read_store(self, function, *arguments, **options):
        with self.runtime.store.read_transaction() as db:
            return function(db, *arguments, **options)

    @property
    def inbox_messages(self):
        return self.read_store(load_all, InboxMessage, inbox.inbox.select().order_by("id"))

    @property
    def paused(self):
        return self.read_store(pause_state.list_paused)

    @property
    def last_post(self):
        return self.service.messages[-1]

    def find_events(self, *types):
        return self.read_store(events.find_events, types=types)

    def get_incident(self, check):
        return self.read_store(incidents.get_latest, check)

    def wait_until_idle(self):
        """Wait until every event is acknowledged, every inbox message is answered and the outbox is empty."""

        def is_idle(db):
            pending = (inbox.get_oldest_pending(db, questions=questions) for questions in (False, True))
            return not any(pending) and not outbox.list_pending(db)

        wait_until(
            lambda: not self.service.unacknowledged and self.read_store(is_idle),
            description="the inbox and the outbox to be empty",
        )

    def collect_posts(self, action, *arguments, **options):
        """Call `action`, and return the texts of the resulting posts."""
        previous_count = len(self.service.messages)
        action(*arguments, **options)
        self.wait_until_idle()
        return self.service.get_texts()[previous_count:]

    def send_message(self, text, **options):
        return self.collect_posts(self.service.send_message, text, **options)

    def get_reply(self, text, **options):
        """Send a direct message, or one with `options`, and return the only reply."""
        [reply] = self.send_message(text, **(options or {"conversation": self.service.direct_conversation}))
        return reply

    def simulate_press(self, label, post, **options):
        return self.collect_posts(self.service.simulate_press, label, post, **options)

    def submit_readings(self, **readings):
        """Confirm `readings`, and return the resulting post."""
        [_] = self.collect_posts(self.simulation.probe_until_confirmed, **readings)
        return self.last_post

    def write_log_lines(self, *lines):
        """Append `lines` to the log, and return the texts of the resulting alerts."""
        home, check = self.runtime.home, self.runtime.resolved.checks["app"]

        def write_and_read():
            for batch in ((), (*lines, "INFO next")):  # the first probe starts at the end of the file
                with (home.path / "app.log").open("a") as file:
                    file.writelines(f"{line}\n" for line in batch)
                self.simulation.probe_once(
                    app=check.run_probe(ProbeContext("app", self.simulation.now, home, self.runtime.store))
                )
            self.simulation.advance_clock(seconds=15)

        return self.collect_posts(write_and_read)

    def is_reply_to(self, post, parent):
        if self.is_slack:
            return post["thread_ts"] == parent["ts"]
        return post["reply_to"] == parent["message_id"]

    def get_prompt(self, index=-1):
        return self.model.calls[index]["messages"][0]["content"]
