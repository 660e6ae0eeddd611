import psutil

from fakes.anthropic import HANG, FakeAnthropic
from fakes.server import FakeServer, Response
from fakes.slack import FakeSlack
from fakes.telegram import FakeTelegram
from support.polling import wait_until
from support.pulse_process import PulseProcess


def test_pending_questions_are_answered_once_after_sigkill_without_listening_ports(home):
    unavailable_prefect = FakeServer(lambda request: Response("", 503))
    with FakeSlack() as slack, FakeTelegram() as telegram, FakeAnthropic() as model, unavailable_prefect:
        services = (slack, telegram)
        channels = "".join(service.to_toml(allowed_users=[service.user]) for service in services)
        toml = f'[brain]\nbase_url = "{model.url}"\napi_key = "{model.key}"\n[checks]\n{channels}'
        toml += "\n[web]\nenabled = false\n"
        model.queue_replies(HANG).default_reply = "All is well."
        pulse = PulseProcess(home, toml, {"PREFECT_API_URL": f"{unavailable_prefect.url}/api"})
        try:
            pulse.start(wait=False)
            for service in services:
                service.send_message("how are things going?", conversation=service.direct_conversation)
            wait_until(lambda: model.calls and not (slack.unacknowledged or telegram.unacknowledged), 60)
            assert all(
                connection.status != "LISTEN"
                for connection in psutil.Process(pulse.process.pid).net_connections()
            )
            pulse.kill_process()

            pulse.start(wait=False)
            wait_until(lambda: slack.messages and telegram.messages, 60)
            for service in services:
                service.replay_events()
                service.send_message("and what about now?", conversation=service.direct_conversation)
            wait_until(lambda: all("what about now" in service.get_texts()[-1] for service in services))
            assert [len(service.messages) for service in services] == [2, 2]
            assert len(model.calls) == 5, "four answers, and the call that the kill interrupted"
        finally:
            pulse.close()
