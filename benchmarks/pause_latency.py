"""Measure how soon pausing or resuming the heartbeat is visible in both Prefect and Pulse's database."""

import argparse
import random
import time

from benchmark_harness import FakeSlack, PulseProcess, create_temporary_home, wait_until

from prefect_pulse.store import Store, pause_state


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--toggles", type=int, default=6)
    toggle_count, rng = parser.parse_args().toggles, random.Random(0)
    with FakeSlack() as slack, create_temporary_home() as home:
        toml = f"[checks]\n[heartbeat]\n{slack.to_toml(allowed_users=[slack.user])}"
        with PulseProcess(home, toml) as pulse:
            store, path = (
                Store.open_and_migrate(home),
                f"/deployments/{pulse.get_deployment('heartbeat')['id']}",
            )
            wait_until(lambda: slack.connected)
            interfaces = {
                "REST API, as the UI does": lambda verb: pulse.call_api("POST", f"{path}/{verb}_deployment"),
                "command line": lambda verb: pulse.run_command(verb, "heartbeat"),
                "chat": lambda verb: slack.send_message(f"@pulse {verb} heartbeat"),
            }

            def has_pause_state(paused):
                with store.read_transaction() as db:
                    return (
                        pause_state.is_paused(db, "heartbeat")
                        == paused
                        == pulse.get_deployment("heartbeat")["paused"]
                    )

            paused = False
            for name, toggle in interfaces.items():
                delays = []
                for _ in range(toggle_count):
                    time.sleep(rng.uniform(0, 3))
                    paused, start_time = not paused, time.monotonic()
                    toggle("pause" if paused else "resume")
                    wait_until(lambda paused=paused: has_pause_state(paused))
                    delays.append(time.monotonic() - start_time)
                print(f"{name}: max {max(delays):.1f} s")


if __name__ == "__main__":
    main()
