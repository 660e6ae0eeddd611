"""Time the briefing in `pulse up`: with ten slow collectors, one that hangs, and 5,000 items."""

import argparse
import json
from datetime import datetime

from benchmark_harness import FakeAnthropic, FakeSlack, PulseProcess, create_temporary_home, wait_until

SLOW_S, TIMEOUT_S = 2, 5


def format_collector(name, script, extra_keys=""):
    return (
        f'[collectors.{name}]\ntype = "command"\ncommand = {json.dumps(["sh", "-c", script])}\n{extra_keys}\n'
    )


def classify_all_as_yours(call):
    items = map(json.loads, call["messages"][0]["content"].splitlines()[1:])
    return json.dumps({"YOURS": [item["id"] for item in items if "id" in item]})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    # `mktemp -u` makes each run's items unique, so that every run calls the LLM and sends a briefing.
    slow_collectors = "".join(
        format_collector(f"c{index}", f"sleep {SLOW_S}; mktemp -u") for index in range(10)
    )
    bulk_script = "seq -f 'Answer ticket %g about the quarterly report' 4999; mktemp -u"
    cases = {
        f"ten collectors of {SLOW_S} s": slow_collectors,
        f"and one that hangs, with a timeout of {TIMEOUT_S} s": slow_collectors
        + format_collector("hangs", "sleep 600", f'timeout = "{TIMEOUT_S}s"'),
        "5,000 items": format_collector("flood", bulk_script),
    }
    with FakeAnthropic() as llm, FakeSlack() as slack, create_temporary_home() as home:
        llm.default_reply = classify_all_as_yours
        base_config = f'[checks]\n[brain]\nbase_url = "{llm.url}"\napi_key = "{llm.key}"\n{slack.to_toml()}\n'
        with PulseProcess(home, base_config + slow_collectors) as pulse:
            for index, (name, toml) in enumerate(cases.items()):
                if index:
                    pulse.write_config(base_config + toml)
                    wait_until(lambda index=index: len(pulse.list_events("config")) >= index)
                calls_before, durations = len(llm.calls), []
                for _ in range(runs):
                    result = json.loads(
                        pulse.run_command("run", "briefing", "-p", "force=true", "--json").stdout
                    )
                    assert result["state"] == "Sent", result
                    run = pulse.call_api("GET", f"/flow_runs/{result['run_id']}")
                    started_at, ended_at = (
                        datetime.fromisoformat(run[key]) for key in ("start_time", "end_time")
                    )
                    durations.append(f"{(ended_at - started_at).total_seconds():.2f}")
                prompt_length = len(llm.calls[-1]["messages"][0]["content"])
                calls_per_run = (len(llm.calls) - calls_before) / runs
                print(
                    f"{name}: {', '.join(durations)} s; "
                    f"{calls_per_run:g} LLM calls per run, of {prompt_length:,} characters"
                )


if __name__ == "__main__":
    main()
