from datetime import UTC, datetime

from hypothesis import given
from hypothesis import strategies as st

from prefect_pulse.models.common.times import DAY, HOUR, MINUTE, SECOND
from prefect_pulse.models.config.settings import Config
from prefect_pulse.models.failover import select_failover_channel
from prefect_pulse.models.notifications.channel_queue import (
    FAILOVER_DELAY,
    ChannelQueue,
    ChannelState,
    QueueEntry,
)
from prefect_pulse.models.notifications.message_splitter import (
    MAX_FOOTER_LENGTH,
    MessageLimits,
    split_into_parts,
)
from prefect_pulse.models.notifications.notification import Message, MessageSection, Notification

NOW = datetime(2027, 1, 4, 10, tzinfo=UTC)
HEALTHY = ChannelState(channel="ops")
LIMITS = MessageLimits(
    measure_size=lambda text: len(text) + 4 * text.count("&"),
    max_field_size=40,
    max_total_size=100,
    max_fields=4,
)

texts = st.builds(
    lambda text, repeat_count: text * repeat_count, st.text("ab& \n", max_size=30), st.integers(1, 30)
)


def build_entry(number, *incidents, not_before=NOW, **fields):
    return QueueEntry(number, "alert", NOW, not_before, list(incidents), **fields)


def list_field_texts(message):
    return [
        text
        for section in message.sections
        for text in (section.heading, section.text, section.quote)
        if text
    ]


@given(st.lists(st.builds(MessageSection, heading=texts, text=texts, quote=texts), max_size=4))
def test_split_parts_fit_limits_and_preserve_text_order(sections):
    message = Message(title="t", severity="error", sections=sections, footer="f")
    parts = split_into_parts(message, LIMITS)
    for part in parts:
        sizes = [LIMITS.measure_size(text) for text in list_field_texts(part)]
        assert max(sizes, default=0) <= 40 and sum(sizes) <= 100 and len(sizes) <= 4
    chunks = [text for part in parts for text in list_field_texts(part)]
    assert "".join("".join(chunks).split()) == "".join("".join(list_field_texts(message)).split())
    assert [part.footer for part in parts] == [""] * (len(parts) - 1) + ["f"]


def test_message_within_limits_is_not_split():
    message = Message(
        title="t", sections=[MessageSection(heading="h", quote="q"), MessageSection(text="x")], footer="f"
    )
    assert split_into_parts(message, LIMITS) == [message]


def test_long_title_and_footer_move_into_the_body():
    parts = split_into_parts(Message(title="T" * 200, footer="F" * (MAX_FOOTER_LENGTH + 1)), LIMITS)
    assert "".join(text for part in parts for text in list_field_texts(part)) == "T" * 200 + "F" * (
        MAX_FOOTER_LENGTH + 1
    )
    assert parts[0].title == "T" * 119 + f"… (1/{len(parts)})"


def test_backoff_is_capped_and_skipped_by_first_attempts():
    state, delays = HEALTHY, []
    for _ in range(2000):
        state = state.with_failure(NOW, "down")
        delays.append(state.get_delay(NOW, retry=True) / SECOND)
    assert delays[:5] == [1, 2, 4, 8, 15] and max(delays) == 15
    assert ChannelQueue(state, [build_entry(1, attempts=1)]).get_ready_entry(NOW) is None
    assert ChannelQueue(state, [build_entry(1, attempts=1), build_entry(2)]).get_ready_entry(NOW).id == 2


def test_retry_after_defers_new_notifications_for_at_most_an_hour():
    queue = ChannelQueue(HEALTHY.with_failure(NOW, "slow down", retry_after_s=1e30), [build_entry(1)])
    assert queue.get_ready_entry(NOW + 59 * MINUTE) is None
    assert queue.get_ready_entry(NOW + HOUR)
    assert queue.list_undeliverable(NOW + FAILOVER_DELAY - SECOND) == []
    assert queue.list_undeliverable(NOW + FAILOVER_DELAY) == queue.entries


def test_clock_rollback_does_not_block_the_queue():
    assert ChannelQueue(HEALTHY.with_success(NOW + DAY, SECOND), [build_entry(1)]).get_ready_entry(NOW)
    assert ChannelQueue(
        HEALTHY.with_failure(NOW + DAY, "down"), [build_entry(1, attempts=1)]
    ).get_ready_entry(NOW)


def test_repeatedly_failing_entry_yields_to_the_next():
    failing = HEALTHY.with_failure(NOW, "down")
    assert (
        ChannelQueue(failing, [build_entry(1, attempts=3), build_entry(2, attempts=1)]).get_next_entry(NOW).id
        == 1
    )
    assert (
        ChannelQueue(failing, [build_entry(1, attempts=6), build_entry(2, attempts=1)]).get_next_entry(NOW).id
        == 2
    )


def test_recovery_does_not_fail_over_before_its_deferred_alert():
    rejected_state = HEALTHY.with_failure(NOW, "no", permanent=True)
    queue = ChannelQueue(
        rejected_state, [build_entry(1, 1, not_before=NOW + MINUTE), build_entry(2, 1), build_entry(3, 2)]
    )
    assert [entry.id for entry in queue.list_undeliverable(NOW)] == [3]


@given(
    st.lists(st.tuples(st.sets(st.integers(1, 3), max_size=2), st.integers(0, 20)), max_size=8),
    st.lists(st.booleans(), max_size=40),
)
def test_entries_are_sent_once_and_in_incident_order_despite_failures(specs, failures):
    entries = [
        build_entry(n, *incidents, not_before=NOW + delay * SECOND)
        for n, (incidents, delay) in enumerate(specs)
    ]
    queue, state, now, sent = list(entries), HEALTHY, NOW, []
    while queue:
        now += ChannelQueue(state, queue).get_delay(now)
        if not (entry := ChannelQueue(state, queue).get_ready_entry(now)):
            continue
        if failures and failures.pop():
            state = state.with_failure(now, "down")
            queue[queue.index(entry)] = entry._replace(attempts=entry.attempts + 1)
        else:
            state = state.with_success(now, SECOND)
            queue.remove(entry)
            sent.append(entry.id)
    assert sorted(sent) == list(range(len(specs)))
    for incident in (1, 2, 3):
        order = [number for number in sent if incident in entries[number].incident_ids]
        assert order == sorted(order)


def build_notification(channel, **fields):
    message = Message(title="t")
    return Notification(
        key="k", channel=channel, purpose="alert", message=message, created_at=NOW, not_before=NOW, **fields
    )


def test_failover_tries_each_channel_once_then_the_terminal():
    channels = {
        "a": {"type": "slack"},
        "tty": {"type": "terminal"},
        "b": {"type": "slack"},
        "c": {"block": "x/y"},
    }
    config = Config(channels=channels, default_channel="c")
    duplicates = [build_notification("a")]
    while target := select_failover_channel(
        config, duplicates, down_channels={duplicate.channel for duplicate in duplicates}
    ):
        duplicates.append(build_notification(target, failover_from="a"))
    assert [duplicate.channel for duplicate in duplicates] == ["a", "c", "b", "tty"]


def test_failover_prefers_a_healthy_channel_and_makes_one_copy():
    config = Config(channels={name: {"type": "slack"} for name in "abc"})
    assert select_failover_channel(config, [build_notification("b")], down_channels={"a", "b"}) == "c"
    assert (
        select_failover_channel(
            config, [build_notification("b"), build_notification("c", failover_from="b")], down_channels={"b"}
        )
        is None
    )
