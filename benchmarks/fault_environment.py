"""The fault benchmark's environment: instrumented Slack and LLM servers, and a disk."""

import contextlib
import html
import itertools
import os
import shutil
import subprocess
import threading
import time

from benchmark_harness import FakeAnthropic, FakeSlack

from fakes.openai import FakeOpenAi, count_tokens

EVIDENCE_HEADINGS = ("*Probable cause*", "*Evidence*", "*Probable cause (updated)*")


def extract_alert_text(post):
    """Return the text of `post` without its evidence, where a mention of a problem is no notification."""
    header, *texts = (html.unescape(block["text"]["text"]) for block in post["blocks"] if "text" in block)
    body = [text for previous, text in itertools.pairwise(["", *texts]) if previous not in EVIDENCE_HEADINGS]
    # Continuation parts and follow-up diagnoses repeat the title, without the severity symbol.
    title = "" if header[0].isalnum() else header.partition(": ")[0]
    return "\n".join([title, *body])


def is_problem_named(problem, text):
    """Return whether `text` names `problem`. A member of an incident may be a line `NAME: REASON`."""
    return problem.expected_text in text or bool(problem.service and f"\n{problem.name}: " in text)


class RecordingSlack(FakeSlack):
    """Records when a post first names each problem, and when a post repeats one."""

    def __init__(self, problems):
        super().__init__()
        self.duplicate_times, self.direct_message_times = [], []
        self._problems = problems
        self._armed, self._intercepted, self._released = (threading.Event() for _ in range(3))

    def handle_api_request(self, request):
        message_count = len(self.messages)
        response = super().handle_api_request(request)
        if request.path == "/api/chat.update" and response.body["ok"]:
            self._record_edit(request.json())
        if (
            len(self.messages) > message_count
            and self._record_post(self.messages[-1])
            and self._armed.is_set()
        ):
            self._armed.clear()
            self._intercepted.set()
            self._released.wait()
        return response

    @contextlib.contextmanager
    def intercept_post(self):
        """Withhold the response to a post, so that a kill occurs after delivery and before it is recorded."""
        self._intercepted.clear()
        self._released.clear()
        self._armed.set()
        try:
            yield self._intercepted.wait(30)
        finally:
            self._armed.clear()
            self._released.set()

    def _record_post(self, post):
        now, text = time.monotonic(), extract_alert_text(post)
        if "Pulse can't store its alerts" in text.partition("\n")[0]:
            self.direct_message_times.append(now)
        matched = [problem for problem in self._problems if is_problem_named(problem, text)]
        if any(problem.notified_at for problem in matched):
            self.duplicate_times.append(now)
        for problem in matched:
            problem.notified_at = problem.notified_at or now
        return matched

    def _record_edit(self, post):
        """An edit counts only for a check with a service, which may join an incident that was posted."""
        text = extract_alert_text(post)
        for problem in self._problems:
            if problem.service and not problem.notified_at and is_problem_named(problem, text):
                problem.notified_at, problem.is_notified_by_edit = time.monotonic(), True


class Billing:
    """A mixin that tracks a provider's bill. A call that gets no response is billed for its token limit."""

    def __init__(self, input_usd_per_mtok, output_usd_per_mtok):
        super().__init__()
        self._input_price, self._output_price, self._charges = input_usd_per_mtok, output_usd_per_mtok, []

    @property
    def usd(self):
        micro_usd = sum(
            input_tokens * self._input_price + output_tokens * self._output_price
            for input_tokens, output_tokens in self._charges
        )
        return micro_usd / 1e6

    def format_prices(self):
        return f"input_usd_per_mtok = {self._input_price}\noutput_usd_per_mtok = {self._output_price}\n"


class BillingAnthropic(Billing, FakeAnthropic):
    def _build_response(self, body, input_tokens):
        self._charges.append(charge := [input_tokens, body["max_tokens"]])
        if response := super()._build_response(body, input_tokens):
            charge[1] = response.body["usage"]["output_tokens"]
        return response


class BillingOpenAi(Billing, FakeOpenAi):
    def _build_response(self, body):
        self._charges.append(charge := [count_tokens(body), body["max_completion_tokens"]])
        if response := super()._build_response(body):
            charge[1] = response.body["usage"]["completion_tokens"]
        return response


class TmpfsDisk:
    """A tmpfs, so that no real disk is ever filled."""

    def __init__(self, path):
        self.path, self._filler = path, path / "filler"

    def __enter__(self):
        self.path.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400m", "tmpfs", self.path], check=True)
        return self

    def __exit__(self, *_):
        subprocess.run(["umount", "--lazy", self.path], check=True)

    def fill_for(self, seconds):
        deadline = time.monotonic() + seconds
        with self._filler.open("wb") as filler:
            while time.monotonic() < deadline:
                if free_bytes := shutil.disk_usage(self.path).free:
                    with contextlib.suppress(OSError):  # another process allocated some of it first
                        os.posix_fallocate(filler.fileno(), os.fstat(filler.fileno()).st_size, free_bytes)
                time.sleep(0.02)
        self._filler.unlink()
