"""A Pulse home with a heartbeat, a fake LLM and a fake Telegram server."""

from contextlib import contextmanager
from datetime import timedelta

from fakes.anthropic import FakeAnthropic
from fakes.telegram import FakeTelegram
from prefect_pulse.flows import RunContext, current_run_context
from prefect_pulse.flows.heartbeat import heartbeat
from prefect_pulse.store import events
from prefect_pulse.tasks.notifications.dispatcher import deliver_pending

OK_REPLY = "STATUS: HEARTBEAT_OK\nREASON: All is calm."


def build_notify_reply(text):
    return f"STATUS: CHAT_YES\nREASON: It matters.\nCONTENT: {text}"


def run_flow(scheduled=True, flow=heartbeat.fn):
    """Call `flow` as a scheduled or manual run. The default runs without Prefect."""
    token = current_run_context.set(RunContext(scheduled=scheduled))
    try:
        return flow()
    finally:
        current_run_context.reset(token)


@contextmanager
def open_harness(configure):
    with FakeAnthropic() as model, FakeTelegram() as chat:
        model.default_reply = OK_REPLY
        yield HeartbeatHarness(configure, model, chat)


class HeartbeatHarness:
    def __init__(self, configure, model, chat):
        self._configure, self.model, self.chat = configure, model, chat
        self.configure_heartbeat()

    def configure_heartbeat(self, toml="[heartbeat]", *, brain="", top_level=""):
        """Load a new configuration. This also simulates a restart, since only the home persists."""
        model = f'[brain]\nbase_url = "{self.model.url}"\napi_key = "{self.model.key}"\n{brain}'
        self.runtime = self._configure(
            f'timezone = "UTC"\n{top_level}\n[checks]\n{model}\n{self.chat.to_toml()}\n{toml}'
        )

    def write_file(self, name, content):
        (self.runtime.home.path / name).write_bytes(content.encode() if isinstance(content, str) else content)

    def run_heartbeat(self, *replies, scheduled=True):
        """Run the heartbeat, and return `done`, `error` or the skip reason from its event."""
        self.model.queue_replies(*replies)
        event_count = len(self.list_events())
        run_flow(scheduled)
        (event,) = self.list_events()[event_count:]
        return event.data["reason"] if event.type == "heartbeat.skip" else event.type.partition(".")[2]

    def query_store(self, function, *arguments, **options):
        with self.runtime.store.read_transaction() as db:
            return function(db, *arguments, **options)

    def list_events(self):
        return self.query_store(events.find_events, types=["heartbeat"], about="heartbeat")

    def deliver_messages(self):
        deliver_pending(self.runtime, timedelta(seconds=20))
        return self.chat.get_texts()

    @property
    def last_prompt(self):
        return self.model.calls[-1]["messages"][0]["content"]

    @property
    def tool_results(self):
        return [
            block["content"]
            for block in self.model.calls[-1]["messages"][-1]["content"]
            if "content" in block
        ]
