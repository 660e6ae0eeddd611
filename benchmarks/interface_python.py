"""Timings of the public Python API."""

import json
import sys
from functools import partial
from itertools import count

from benchmark_harness import wait_until
from history_generator import MODULE, PEER, SIGNAL
from interface_harness import Stopwatch

from prefect_pulse import BrainTask, CheckType, HubClient, PulseBrain, PulseCheck, PulseRegistry


def measure_python_api(instance, stopwatch):
    for name in ("PulseBrain", "PulseRegistry", "HubClient", "Brain"):
        line = f"from prefect_pulse import {name}"
        stopwatch.measure_if_selected(f"`{line}`", partial(instance.run_process, sys.executable, "-c", line))
    instance.install_prefect_database()
    # Prefect reads its home directory at import time, so each home needs its own process.
    output = instance.run_process(sys.executable, __file__, str(stopwatch.runs), str(stopwatch.time_budget_s))
    for label, seconds in json.loads(output.splitlines()[-1]).items():
        stopwatch.record_row(label, [seconds])
    with instance.run_hubs():
        _measure_hub_client(instance, stopwatch)


def _measure_embedded(stopwatch):
    """Time the methods of `PulseRegistry`, which include those of its base class `PulseBrain`."""
    indexes = count()
    stopwatch.measure_call("`PulseBrain()`", PulseBrain)
    pulse = stopwatch.measure_call("`PulseRegistry()`", PulseRegistry)
    stopwatch.measure_call("`start()`", pulse.start, runs=1)
    try:
        wait_until(lambda: pulse.get_status()["checks"])
        task = BrainTask("ask", CheckType.CONDITIONAL, "Why?", lambda _: False)
        calls = {
            "add_pulse_check": lambda: pulse.add_pulse_check(
                PulseCheck(f"own{next(indexes)}", _report_healthy)
            ),
            "add_brain_task": lambda: pulse.add_brain_task(task),
            "register_module": lambda: pulse.register_module("own", {"keywords": ["invoice"]}),
            "on_signal": lambda: pulse.on_signal(_ignore_event),
            "on_score": lambda: pulse.on_score(_ignore_event),
            "on_escalation": lambda: pulse.on_escalation(_ignore_event),
            "get_status": pulse.get_status,
            "set_memory": lambda: pulse.set_memory("home", "visits", str(next(indexes))),
            "feedback": lambda: pulse.feedback(SIGNAL, useful=True, module_id=MODULE),
        }
        for name, call in calls.items():
            stopwatch.measure_call(f"`{name}()`", call)
        for name in ("fingerprints", "watch_dirs"):
            stopwatch.measure_call(f"`{name}`", partial(getattr, pulse, name))
        stopwatch.measure_call(
            "`score()`, the first, which imports torch", partial(pulse.score, MODULE, SIGNAL), runs=1
        )
        stopwatch.measure_call("`score()`", partial(pulse.score, MODULE, SIGNAL))
    finally:
        stopwatch.measure_call("`stop()`", pulse.stop, runs=1)


def _measure_hub_client(instance, stopwatch):
    hub = stopwatch.measure_call("`HubClient.locate()`", partial(HubClient.locate, instance.home))
    wait_until(lambda: hub.peers()[PEER].connected)
    HubClient.locate(instance.peer_home).broadcast("Hello")
    conversation_id = hub.send(PEER, "notification", "Hello").conversation_id
    calls = {
        "status": hub.status,
        "peers": hub.peers,
        "send": partial(hub.send, PEER, "notification", "Hello"),
        "broadcast": partial(hub.broadcast, "Hello"),
        "start": partial(hub.start, [PEER]),
        "conversations": hub.conversations,
        **{
            name: partial(getattr(hub, name), conversation_id)
            for name in ("conversation", "park", "resume", "complete")
        },
        "events": lambda: next(hub.events(after="0")),
    }
    for name, call in calls.items():
        stopwatch.measure_call(f"`HubClient.{name}()`", call)


def _report_healthy():
    return {"status": "ok"}


def _ignore_event(*_):
    pass


if __name__ == "__main__":
    child_stopwatch = Stopwatch(int(sys.argv[1]), float(sys.argv[2]))
    _measure_embedded(child_stopwatch)
    print(json.dumps(child_stopwatch.rows))
