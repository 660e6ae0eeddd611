import json

import pytest
from watcher_harness import list_stored_signals

from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.common.times import MINUTE
from prefect_pulse.tasks.signals.memory import delete_memory, get_memory, list_memories, set_memory
from prefect_pulse.tasks.signals.service import Ticker

HOMEWORK_CONFIG = '[modules.homework]\nmemory_namespaces = ["/mem/homework/"]'


def test_memory_change_emits_signal_without_value(configure):
    runtime = configure(HOMEWORK_CONFIG)
    for value in ("", "friday", "friday"):
        set_memory(runtime, "/mem/homework/", "due", value)
    set_memory(runtime, "/mem/homeworkers", "due", "unmatched")
    assert [item.value for item in list_memories(runtime, "/mem/homework")] == ["friday"]
    assert delete_memory(runtime, "/mem/homework", "due")
    assert not delete_memory(runtime, "/mem/homework", "due")
    assert [item.delta_type for item in list_stored_signals(runtime)] == ["created", "modified", "deleted"]
    assert list_stored_signals(runtime)[1].features == {
        "namespace": "/mem/homework/",
        "key": "due",
        "value_length": 6,
    }


def test_secret_memory_is_masked_and_each_write_emits_signal(configure):
    runtime = configure(HOMEWORK_CONFIG)
    assert all(set_memory(runtime, "/mem/homework", "password", value) for value in ("first", "other"))
    assert get_memory(runtime, "/mem/homework", "password") == "***"


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [((" ", "k", "v"), "namespace"), (("n", "a\nb", "v"), "key"), (("n", "k", "v" * 70_000), "65,536")],
)
def test_set_memory_rejects_invalid_arguments(configure, arguments, expected_error):
    with pytest.raises(PulseError, match=expected_error):
        set_memory(configure(), *arguments)


def test_memory_command_sets_lists_and_gets(configure, pulse):
    configure(HOMEWORK_CONFIG)
    assert "signalled to homework" in pulse("memory", "set", "/mem/homework", "mark", "-1").stdout
    assert json.loads(pulse("memory", "list", "--json").stdout)["value"] == "-1"
    missing = pulse("memory", "get", "/mem/homework", "other")
    assert (missing.returncode, "no memory 'other'" in missing.stderr) == (2, True)


def test_ticker_emits_one_tick_per_quarter_hour_across_restarts(configure, now):
    runtime = configure('timezone = "Asia/Tokyo"\n[modules.clock]\nticks = true')
    for minutes in (0, 5, 15, 16, 600):
        Ticker(runtime).emit_tick(now + minutes * MINUTE)
    assert [item.features["minutes_since_last_activation"] for item in list_stored_signals(runtime)] == [
        0,
        15,
        600,
    ]
    assert list_stored_signals(runtime)[0].features["hour_sin"] == pytest.approx(-0.966, abs=0.001)


def test_ticker_emits_nothing_without_subscriber(configure, now):
    runtime = configure(HOMEWORK_CONFIG)
    Ticker(runtime).emit_tick(now)
    assert list_stored_signals(runtime) == []
