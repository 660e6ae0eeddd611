from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from signal_streams import build_log_signal

from prefect_pulse.models.common.config_errors import ConfigError, validate_table
from prefect_pulse.models.relevance.module import Module
from prefect_pulse.models.relevance.scorer import Scorer
from prefect_pulse.models.signals.event import SignalEvent

NOON = datetime(2027, 1, 5, 12, tzinfo=UTC)
BILLS = Module(
    watch_directories="/tax/inbox",
    relevant_extensions=["PDF", "*.js", ".tar.gz"],
    irrelevant_extensions=[".tmp", ".min.js"],
    keywords=["invoice", "tax", "past due", "GitHub", "发票"],
)


def build_file_signal(path, delta="created"):
    return SignalEvent.from_file(path, delta, 1000, NOON.timestamp())


def compute_score(module, signal, zone=UTC):
    return Scorer(module, zone).score_signals([signal])[0]


@pytest.mark.parametrize(
    ("name", "should_escalate", "expected_reason"),
    [
        ("scan.PDF", True, "raised by the relevant extension .pdf"),
        ("all.tar.gz", True, "raised by the relevant extension .tar.gz"),
        ("MyInvoices2026.txt", True, 'raised by the keyword "invoice"'),
        ("Past_Due.txt", True, 'raised by the keyword "past due"'),
        ("GitHub.txt", True, 'raised by the keyword "GitHub"'),
        ("一月发票.txt", True, 'raised by the keyword "发票"'),
        ("syntax.txt", False, "lowered by having no relevant extension or keyword"),
        ("app.min.js", False, "lowered by the irrelevant extension .min.js"),
        ("tax.tmp", False, 'raised by the keyword "tax"; lowered by the irrelevant extension .tmp'),
    ],
)
def test_priors_score_file_with_explanation(name, should_escalate, expected_reason):
    score = compute_score(BILLS, build_file_signal(f"/tax/inbox/{name}"))
    assert (score.value >= 0.65, score.why) == (should_escalate, expected_reason)


def test_default_module_escalates_changes_but_not_deletions_or_ticks():
    signals = [
        build_file_signal("/a/b"),
        build_file_signal("/a/b", "deleted"),
        SignalEvent.from_tick(NOON, 5),
    ]
    assert [item.value >= 0.65 for item in Scorer(Module()).score_signals(signals)] == [True, False, False]


def test_keywords_match_texts_and_memory_keys():
    assert compute_score(BILLS, build_log_signal("mail", "Invoice 7 bounced", 0)).value > 0.65
    assert compute_score(BILLS, SignalEvent.from_memory("/mem", "tax_year", None, "2026", 0)).value > 0.65
    assert compute_score(BILLS, build_log_signal("mail", "hello", 0)).why == "lowered by having no keyword"


def test_keyword_matches_at_end_of_long_text():
    assert compute_score(BILLS, build_log_signal("mail", "and so on " * 190 + "invoice", 0)).value > 0.65


def test_keyword_with_trailing_symbols_requires_them():
    module = Module(keywords=["C++", "F#"])
    names = ["/c++ primer.pdf", "/Learn F#.pdf", "/cat food.csv"]
    assert [compute_score(module, build_file_signal(name)).value > 0.65 for name in names] == [
        True,
        True,
        False,
    ]


def test_active_hours_use_configured_time_zone():
    module = Module(active_hours={"start": "9am", "end": "5pm"})
    assert compute_score(module, build_file_signal("/a")).value > 0.65
    late = compute_score(module, build_file_signal("/a"), ZoneInfo("Asia/Tokyo"))
    assert late.value < 0.65
    assert "outside the active hours" in late.why


def test_module_matches_only_its_configured_sources():
    module = Module(watch_directories="/in", memory_namespaces="/mem/work/", locations="nginx-*")
    signals = [
        (build_file_signal("/in/deep/a"), True),
        (build_file_signal("/inbox/a"), False),
        (SignalEvent.from_memory("/mem/work", "k", None, "v", 0), True),
        (SignalEvent.from_memory("/mem/workshop", "k", None, "v", 0), False),
        (build_log_signal("nginx-error", "", 0), True),
        (build_log_signal("mail", "", 0), False),
        (SignalEvent.from_tick(NOON, 5), False),
    ]
    assert [module.matches_signal(signal) for signal, _ in signals] == [expected for _, expected in signals]
    assert [Module().matches_signal(signal) for signal, _ in signals] == [True] * 6 + [False]
    assert [Module(ticks=True).matches_signal(signal) for signal, _ in signals] == [False] * 6 + [True]


def test_format_question_does_not_expand_braces_in_file_name():
    module = Module(question_template="{module}: is {name} due?")
    assert (
        module.format_question("bills", build_file_signal("/in/{module}.pdf"))
        == "bills: is {module}.pdf due?"
    )


@pytest.mark.parametrize(
    ("table", "expected_error"),
    [
        ({"question_template": "{path}?"}, "unknown placeholder {path}"),
        ({"relevant_extensions": "pdf, docx"}, "is not a file extension"),
        ({"keywords": ["!!"]}, "no letter or digit"),
        ({"default_threshold": 65}, "less than or equal to 1"),
    ],
)
def test_module_validation_reports_invalid_setting(table, expected_error):
    with pytest.raises(ConfigError, match=expected_error):
        validate_table(Module, table, "modules", "bills")
