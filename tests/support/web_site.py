"""The status page on a real socket, over a database that the real recorder and triage fill."""

from contextlib import ExitStack, contextmanager
from datetime import timedelta
from html.parser import HTMLParser

import httpx

from prefect_pulse.deployments.services.web import WebService
from prefect_pulse.models.common.times import get_utc_now
from prefect_pulse.tasks.checks import ProbeContext
from prefect_pulse.utils.pid_lock import acquire_home_lock
from support.polling import find_free_port
from support.simulation import Simulation

LOGIN = ("ada", "correct-horse-battery")
BROWSER_HEADERS = {"Accept": "text/html"}


class Page(HTMLParser):
    """The text and the elements of an HTML response."""

    def __init__(self, html):
        super().__init__()
        self.elements, self._texts = [], []
        self.feed(html)
        self.text = " ".join("".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self._texts.append(data)

    def list_attributes(self, name, tag=None):
        return [values[name] for found, values in self.elements if name in values and tag in (None, found)]

    @property
    def check_links(self):
        return [link for link in self.list_attributes("href") if "/checks/" in link]


class WebSite(Simulation):
    """The simulated clock starts `age` ago, so that the readings are current for the server."""

    def __init__(self, runtime, stack, age):
        super().__init__(runtime, get_utc_now() - age)
        self.url = runtime.config.web.local_url
        self.home_lock = acquire_home_lock(runtime.home)
        stack.callback(self.home_lock.release_lock)
        self.service = WebService(runtime)
        self.service.start()
        stack.callback(self.service.stop)
        self.client = stack.enter_context(httpx.Client(base_url=self.url, auth=LOGIN, verify=False))
        self.anonymous_client = stack.enter_context(httpx.Client(base_url=self.url, verify=False))

    def get_page(self, path, status_code=200):
        response = self.client.get(path, headers=BROWSER_HEADERS)
        assert response.status_code == status_code, response.text
        return Page(response.text)

    def post_action(self, action, headers=None, **form):
        return self.client.post(f"/actions/{action}", data=form, headers=headers)

    def write_logins(self, text):
        (self.runtime.home.path / "web-login").write_bytes(text.encode())

    def append_log_line(self, check, line):
        """Append `line` to the file of the log check `check`, and record the probe that reads it."""
        runtime, log_check = self.runtime, self.runtime.resolved.checks[check]
        [file] = log_check.list_files(runtime.home)
        file.touch()
        for text in ("", f"{line}\nINFO done\n"):
            with file.open("a") as stream:
                stream.write(text)
            reading = log_check.run_probe(ProbeContext(check, self.now, runtime.home, runtime.store))
            self.probe_once(**{check: reading})
        self.advance_clock(seconds=30)


@contextmanager
def serve_site(configure, toml="[checks]", web_toml="", age=timedelta(minutes=1)):
    runtime = configure(f'timezone = "UTC"\n{toml}\n[web]\nport = {find_free_port()}\n{web_toml}')
    (runtime.home.path / "web-login").write_text(":".join(LOGIN))
    with ExitStack() as stack:
        yield WebSite(runtime, stack, age)
