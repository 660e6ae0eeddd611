"""Runs a real Ollama with a small model through both APIs, from a failing check to a delivered diagnosis.

It tests the protocol, not the quality of a diagnosis. It needs `ollama` on PATH and `huggingface-hub`.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from benchmark_harness import (
    FakeServer,
    FakeSlack,
    PulseProcess,
    Response,
    create_temporary_home,
    find_free_port,
    wait_until,
)
from huggingface_hub import hf_hub_download

from prefect_pulse.models.brain.context import estimate_tokens
from prefect_pulse.tasks.brain.diagnosis import SYSTEM_PROMPT

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_FILES = (
    "config.json",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
)
MODEL, CONTEXT_TOKENS, TIMEOUT_S = "smol", 2048, 600
CHECK_COUNT = 4
"""Enough failing checks for their evidence to exceed the context."""


@contextmanager
def run_ollama():
    """Serve the model on a free loopback port, from a temporary directory. Yield the URL."""
    with tempfile.TemporaryDirectory(prefix="pulse-ollama-") as directory:
        model_directory = Path(directory, "source")
        model_directory.mkdir()
        for name in MODEL_FILES:
            shutil.copy(hf_hub_download(REPOSITORY, name), model_directory / name)
        # With more threads than idle cores, generation is many times slower.
        (model_directory / "Modelfile").write_text("FROM .\nPARAMETER num_thread 1\n")
        url = f"http://127.0.0.1:{find_free_port()}"
        environment = os.environ | {
            "HOME": directory,
            "OLLAMA_HOST": url,
            "OLLAMA_MODELS": f"{directory}/models",
            "OLLAMA_CONTEXT_LENGTH": str(CONTEXT_TOKENS),
            "OLLAMA_NO_CLOUD": "1",
        }
        options = {"env": environment, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(["ollama", "serve"], **options) as server:
            try:
                print(f"Ollama {wait_until(lambda: get_version(url), 60)}, {REPOSITORY}")
                subprocess.run(["ollama", "create", MODEL], cwd=model_directory, check=True, **options)
                yield url
            finally:
                server.terminate()


def get_version(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/api/version").json()["version"]


def run_command(pulse, *arguments):
    command = [sys.executable, "-m", "prefect_pulse", *arguments, "--json"]
    output = subprocess.run(command, env=pulse.env, capture_output=True, text=True, check=False).stdout
    return [json.loads(line) for line in output.splitlines()]


def compare_token_estimate(url):
    sample = SYSTEM_PROMPT + '\n{"alert": "shop", "at": "2027-01-08 11:39:16", "summary": "HTTP 503"}' * 10
    body = {"model": MODEL, "prompt": sample, "raw": True, "stream": False, "options": {"num_predict": 1}}
    actual = httpx.post(f"{url}/api/generate", json=body, timeout=TIMEOUT_S).json()["prompt_eval_count"]
    print(f"A sample of {actual} tokens is estimated at {estimate_tokens(sample)}")


def diagnose_outage(api, url):
    """Fail the checks under `pulse up`, and wait for the model's diagnosis in Slack. Exit if none arrives."""
    with (
        FakeServer(lambda _: Response("upstream database refused the connection", 503)) as site,
        FakeSlack() as slack,
        create_temporary_home() as home,
    ):
        brain = (
            f'[brain]\napi = "{api}"\nbase_url = "{url}"\nmodel = "{MODEL}"\ntimeout = "{TIMEOUT_S}s"\n'
            "max_tokens = 60\ninput_usd_per_mtok = 0\noutput_usd_per_mtok = 0\n"
        )
        checks = "".join(
            f'[checks.shop{index}]\ntype = "http"\nurl = "{site.url}/{index}"\nservice = "shop"\n'
            for index in range(CHECK_COUNT)
        )
        pulse = PulseProcess(home, brain + slack.to_toml() + checks)
        print(f'\napi = "{api}"')
        results = [result for result in run_command(pulse, "doctor") if result["subject"] == "brain"]
        print(*(f"  doctor, {result['status']}: {result['text']}" for result in results), sep="\n")
        setting = f"context_tokens = {CONTEXT_TOKENS}"
        if not any(setting in result["text"] for result in results):
            sys.exit(f"  pulse doctor did not recommend {setting}")
        pulse.write_config(f"{brain}{setting}\n{slack.to_toml()}{checks}")
        started_at = time.monotonic()
        try:
            pulse.start(wait=False)
            outcome_types = ("--type", "brain.answered", "--type", "brain.error", "--type", "brain.skipped")
            event, *_ = wait_until(
                lambda: time.sleep(5) or run_command(pulse, "events", *outcome_types), TIMEOUT_S
            )
            if event["type"] != "brain.answered":
                sys.exit(f"  {event['text']}")
            data = event["data"]
            wait_until(lambda: any("Diagnosis" in text for text in slack.get_texts()), 60)
        finally:
            pulse.close()
    print(f"  delivered {time.monotonic() - started_at:.0f} s after the start; {data['tokens']:,} tokens")
    print(*(f"  {warning}" for warning in data["warnings"]), f"  {data['diagnosis'][:160]!r}", sep="\n")
    if data["tokens"] >= CONTEXT_TOKENS:
        sys.exit(f"  the call did not fit the context of {CONTEXT_TOKENS} tokens")


def main():
    if not shutil.which("ollama"):
        sys.exit("ollama is not on PATH; install it from https://ollama.com or conda-forge")
    with run_ollama() as url:
        compare_token_estimate(url)
        for api in ("anthropic", "openai"):
            diagnose_outage(api, url)


if __name__ == "__main__":
    main()
