import re
import threading
import time

import pytest
from jsonschema import ValidationError

from prefect_pulse.models.alerts.conditional_tasks import compile_condition, render_prompt
from prefect_pulse.models.common.expressions import ExpressionTimeoutError, TimedPattern, limit_search_time
from prefect_pulse.tasks.tools.validation import validate_arguments
from prefect_pulse.utils.threads import run_in_thread

EXPONENTIAL_PATTERN, EXPONENTIAL_TEXT = "(a|aa)+$", "a" * 100 + "!"
TEXTS = ["", "a", "aa", "b", "a{e}", "a{}", "a{e<=1}", ":]", "x", "{", "É 12 ms\n", "a" * 80_000 + " 5 ms"]


@pytest.mark.filterwarnings("ignore:Possible nested set")
@pytest.mark.parametrize(
    "source",
    [
        *("a{e}", "a{e<=1}", "a{}", "^a{2}$", "^a{,1}$", "[[:alpha:]]", "[:x]", r"\[:", "[{]"),
        *(r"\N{LEFT CURLY BRACKET}", r"(?i)é \d+ ms$", r"(?a)^\w\b", r"(?P<x>a)(?P=x)\z", "(?x) a a # b"),
    ],
)
def test_search_agrees_with_re(source):
    pattern = TimedPattern(source)
    assert [pattern.search(text) for text in TEXTS] == [bool(re.search(source, text)) for text in TEXTS]


@pytest.mark.parametrize("source", ["(", r"\p{L}", "(?R)", "((ab{1000}){1000})?"])
def test_invalid_or_oversized_pattern_is_rejected(source):
    with pytest.raises(ValueError, match="is not a regular expression"):
        TimedPattern(source)


def test_patterns_with_same_source_and_flags_are_equal():
    assert TimedPattern("a") == TimedPattern("a") != TimedPattern("a", re.IGNORECASE)


@pytest.mark.parametrize(
    ("source", "text"), [(r"(\w+\s?)+timeout", "a" * 100), (".*timeout", "a" * 10**6)], ids=["nested", "long"]
)
def test_search_finishes_where_re_backtracks(source, text):
    assert not TimedPattern(source, re.IGNORECASE).search(text)


def test_search_times_out_without_blocking_other_threads():
    future = run_in_thread(lambda: TimedPattern(EXPONENTIAL_PATTERN).search(EXPONENTIAL_TEXT))
    wakeup_count = 0
    while not future.done():
        time.sleep(0.01)
        wakeup_count += 1
    assert wakeup_count > 20
    with pytest.raises(ExpressionTimeoutError, match=re.escape(EXPONENTIAL_PATTERN)):
        future.result()


def test_busy_thread_does_not_make_linear_search_time_out():
    stop = threading.Event()

    def spin_until_stopped():
        while not stop.is_set():
            pass

    run_in_thread(spin_until_stopped)
    try:
        assert TimedPattern(r"[a-z]+ \d").search("some words " * 30_000 + "1")
    finally:
        stop.set()


def test_slow_searches_share_time_limit():
    pattern = TimedPattern(EXPONENTIAL_PATTERN)
    with limit_search_time(0.1), pytest.raises(ExpressionTimeoutError):
        for _ in range(1000):
            pattern.search("a" * 20 + "!")


@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ({"properties": {"name": {"pattern": EXPONENTIAL_PATTERN}}}, {"name": EXPONENTIAL_TEXT}),
        ({"patternProperties": {EXPONENTIAL_PATTERN: {}}}, {EXPONENTIAL_TEXT: 1}),
        (
            {"additionalProperties": False, "patternProperties": {EXPONENTIAL_PATTERN: {}}},
            {EXPONENTIAL_TEXT: 1},
        ),
    ],
)
def test_schema_pattern_times_out(schema, arguments):
    with pytest.raises(ExpressionTimeoutError):
        validate_arguments(arguments, schema)


@pytest.mark.parametrize("arguments", [{"x1": "b"}, {"y": "a"}])
def test_schema_patterns_are_enforced(arguments):
    schema = {"patternProperties": {"^x": {"pattern": "^a"}}, "additionalProperties": False}
    validate_arguments({"x1": "a"}, schema)
    with pytest.raises(ValidationError):
        validate_arguments(arguments, schema)


@pytest.mark.parametrize(
    "source",
    [
        "9 ** (9 ** 9) > 1",
        "message * 10 ** 10",
        "message | center(10 ** 10)",
        "message.zfill(10 ** 10)",
        "1 | round(-999999999)",
        "'%9999999999d' % 1",
        "'%9999999999d' | format(1)",
        "lipsum(10 ** 9)",
        "range(99999) | map('center', 9999) | map('unique') | map('list') | list",
    ],
)
def test_expensive_condition_raises_and_names_expression(source):
    with pytest.raises((OverflowError, ExpressionTimeoutError), match=re.escape(source)):
        compile_condition(source)({"message": "text"})


def test_condition_allows_ordinary_arithmetic_and_formatting():
    source = "size | round(1) > 2 * 1024 ** 3 and size % 2 == 0 and '{}'.format(1).zfill(2) == '%02d' % 1"
    assert compile_condition(source)({"size": 10**10}) is True


def test_prompt_ignores_oversized_format_width():
    assert render_prompt("{count:>9999999999}", {"count": 1}) == "1"
