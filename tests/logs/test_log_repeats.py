"""Counting repeats must give the same batch as parsing every record."""

import random
import re
from collections import Counter
from datetime import UTC, datetime

import pytest
from test_log_formats import ACCESS_TEMPLATES, PROGRAM_EXCERPTS, ROUTINE_SYSTEM_LINES, SYSLOG, SYSTEM_FAILURES
from test_log_lines import LINES, TRACES

from prefect_pulse.models.logs.assembler import LogRules, RecordAssembler
from prefect_pulse.models.logs.batch import RecordBatch
from prefect_pulse.models.logs.normalization import TemplateMiner
from prefect_pulse.models.logs.repeats import RepeatCounter
from prefect_pulse.models.logs.timestamps import find_timestamp

NOW = datetime(2027, 1, 4, 10, tzinfo=UTC)
EXCERPTS = [
    *(line for line, _ in LINES),
    *TRACES.values(),
    *(template.replace("@", status) for template in ACCESS_TEMPLATES.values() for status in ("200", "502")),
    *(text for excerpts in PROGRAM_EXCERPTS.values() for text in excerpts),
    *(f"{SYSLOG} {line}" for line in (*SYSTEM_FAILURES, *ROUTINE_SYSTEM_LINES)),
]
NUMBERS_BY_LENGTH = {1: "0 1 3 6", 2: "10 30 50", 3: "200 404 500 503", 4: "5432 8080", 5: "10250 54321"}


def read_batch(blocks, repeats, system=False):
    """Return a comparable form of the batch, and the number of records that were parsed."""
    assembler, batch = RecordAssembler(LogRules(system=system), repeats), RecordBatch()
    if repeats:
        repeats.start_batch(NOW, UTC)
    records = [record for block in blocks for record in assembler.process_block(block.encode())]
    records += filter(None, [assembler.close_record()])
    for record in records:
        batch.add_record(record, record.get_time(NOW) or NOW)
    for record, minute_counts in repeats.pop_counts() if repeats else ():
        batch.add_repeats(record, minute_counts)
    return list(batch.group_by_pattern(TemplateMiner())[0].values()), len(records)


def count_parsed_records(lines):
    """Assert that counting repeats does not change the batch of `lines`."""
    blocks = ["\n".join(lines)]
    actual, parsed_count = read_batch(blocks, RepeatCounter())
    assert actual == read_batch(blocks, None)[0]
    return parsed_count


def vary_numbers(line, rng):
    """Replace some numbers with others of the same length, and the minute of the timestamp."""
    timestamp = find_timestamp(line, NOW, UTC)
    time_indexes = range(*timestamp.match.span()) if timestamp else ()
    minute_span = timestamp and "minute" in timestamp.match.re.groupindex and timestamp.match.span("minute")

    def replace_number(match):
        if match.start() in time_indexes:
            return rng.choice(["00", "59"]) if match.span() == minute_span else match[0]
        numbers = NUMBERS_BY_LENGTH.get(len(match[0]), match[0]).split()
        return rng.choice(numbers) if rng.random() < 0.3 else match[0]

    return re.sub(r"\d+", replace_number, line)


def test_repeats_never_change_batch():
    rng = random.Random(0)
    for excerpt in EXCERPTS:
        texts = [excerpt] * 12 + [rng.choice([excerpt, rng.choice(EXCERPTS)]) for _ in range(4)]
        blocks = ["\n".join(vary_numbers(line, rng) for text in texts for line in text.split("\n"))]
        system = rng.random() < 0.2
        actual, expected = (read_batch(blocks, repeats, system)[0] for repeats in (RepeatCounter(), None))
        for occurrences in (*actual, *expected):
            # A repeat without a timestamp is dated at the probe's time, not at that of the preceding line.
            if not find_timestamp(excerpt.lstrip().partition("\n")[0], NOW, UTC):
                occurrences.minute_counts = Counter({0: occurrences.count})
        assert actual == expected, blocks[0]


def test_flood_is_counted_by_minute_without_parsing():
    lines = [
        f"2027-01-04 10:{index // 60:02}:{index % 60:02} ERROR job {index**9:016x} took {index} s"
        for index in range(1000)
    ]
    assert count_parsed_records(lines) < 30


def test_repeated_stack_trace_is_counted_without_parsing():
    trace = "2027-01-04 10:00:00 ERROR order {} failed\njava.io.IOException: closed\n\tat a.B.run(B.java:7)"
    assert count_parsed_records([trace.format(index + 1) for index in range(100)]) < 10


@pytest.mark.parametrize(
    ("template", "usual", "last"),
    [
        ("ERROR cannot connect to db{}:5432", 1, 2),
        ("ERROR read tcp 10.0.0.1:{} reset", 54321, 5432),
        ("ERROR device {} is gone", "aa:bb:cc:00:11:22", "aa:bb:cc:00:11:23"),
        ("backup finished with {} errors", 0, 7),
        ('{{"level":{},"msg":"pool state"}}', 40, 50),
        ("INFO GET /cart {} in 3 ms", 200, 503),
        ("ERROR upstream returned status {}", 404, 503),
        ("nas systemd[1]: worker{}.service: Failed with result 'exit-code'.", 1, 2),
        ("ERROR order failed{}", "", "\njava.io.IOException: closed\n\tat a.B.run(B.java:7)"),
    ],
)
def test_significant_difference_after_flood_is_parsed(template, usual, last):
    prefix = "" if template.startswith("{") else "Jan  4 10:00:00 "
    lines = [prefix + template.format(value) for value in [*[usual] * 50, last, usual, usual]]
    assert count_parsed_records(lines) < 10


def test_trace_in_next_block_joins_repeated_line():
    blocks = ["\n".join(["2027-01-04 10:00:00 ERROR order failed"] * 20), "java.io.IOException: closed"]
    batch, _ = read_batch(blocks, RepeatCounter())
    assert [(item.template, item.count) for item in batch] == [
        ("order failed", 19),
        ("order failed | IOException closed", 1),
    ]


def test_next_batch_reuses_patterns_and_gets_its_own_samples():
    repeats = RepeatCounter()
    blocks = ["\n".join(f"2027-01-04 10:00:00 ERROR cannot reach db{index % 2}" for index in range(50))]
    _, first_count = read_batch(blocks, repeats)
    batch, second_count = read_batch(blocks, repeats)
    assert batch == read_batch(blocks, None)[0]
    assert second_count < first_count
