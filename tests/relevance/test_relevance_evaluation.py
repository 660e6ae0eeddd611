import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
from signal_streams import build_examples, generate_stream

from prefect_pulse.cli.relevance import evaluate
from prefect_pulse.models.common.base import PulseError
from prefect_pulse.models.relevance import scorer
from prefect_pulse.models.relevance.learner import LearningScorer
from prefect_pulse.models.relevance.module import Module
from prefect_pulse.tasks.relevance import evaluation, module_registry

SAMPLES = generate_stream("downloads", 40)
LINES = [json.dumps(signal.model_dump() | {"label": int(is_useful)}) for signal, is_useful in SAMPLES]


@pytest.fixture
def signals_file(home):
    file = home.path / "signals.jsonl"
    file.write_text("\r\n".join(LINES) + "\r\n\r\n", encoding="utf-8-sig")
    return file


def test_evaluate_scores_before_training_and_is_deterministic_across_processes(signals_file):
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "prefect_pulse",
        "relevance",
        "evaluate",
        signals_file,
    ]
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    result = subprocess.run([*command, "--json"], capture_output=True, text=True, check=True, env=environment)
    reference_scorer, labelled, expected = LearningScorer(Module()), build_examples(SAMPLES), []
    for index, example in enumerate(labelled):
        reference_scorer.fit_examples(labelled[:index])
        expected.append(reference_scorer.score_signals([example.signal], example.before)[0].value)
    assert [json.loads(line)["score"] for line in result.stdout.splitlines()] == expected
    assert all(line.startswith("import time:") for line in result.stderr.splitlines())
    assert "torch._dynamo" not in result.stderr


def test_evaluate_prints_summary(signals_file, capsys):
    evaluate(signals_file)
    output = capsys.readouterr().out
    assert "40 signals, 40 labelled." in output
    assert "31-40" in output
    assert "The latest misclassifications" in output


def test_evaluate_uses_priors_of_configured_or_registered_module(signals_file, configure, capsys):
    runtime = configure('[modules.bills]\nkeywords = ["zebra"]\n')
    extensions = runtime.resolved.extensions.with_module("coded", {"keywords": ["zebra"]})
    runtime.resolved = replace(runtime.resolved, extensions=extensions)
    module_registry.save_registered_modules(runtime)
    for name in ("bills", "coded"):
        evaluate(signals_file, module=name, as_json=True)
        first = json.loads(capsys.readouterr().out.splitlines()[0])
        assert (first["wakes"], first["reasons"][0]["text"]) == (False, "having no keyword")
    with pytest.raises(PulseError, match="did you mean 'bills'"):
        evaluate(signals_file, module="bill")


def test_evaluate_accepts_word_labels_and_warns_of_unknown_keys_and_reverse_order(signals_file, capsys):
    evaluate(signals_file, as_json=True)
    assert not capsys.readouterr().err
    extra_fields = [{"label": "Useful"}, {"label": "noise", "text": "hello"}, {"Label": 1}]
    lines = (SAMPLES[2 - index][0].model_dump() | extra for index, extra in enumerate(extra_fields))
    signals_file.write_text("\n".join(map(json.dumps, lines)))
    evaluate(signals_file, as_json=True)
    output = capsys.readouterr()
    assert [json.loads(line)["label"] for line in output.out.splitlines()] == [True, False, None]
    assert "ignored: 'Label'." in output.err and "put the oldest first" in output.err


def test_evaluate_trains_in_batches_beyond_max_labels(signals_file, monkeypatch):
    training_sizes = []

    class CountingScorer(scorer.Scorer):
        def fit_examples(self, examples):
            training_sizes.append(len(examples))

    monkeypatch.setattr(evaluation, "MAX_LABELS", 3)
    scores = list(
        evaluation.evaluate_scorer(CountingScorer(Module()), evaluation.read_signals(signals_file) * 6)
    )
    assert (len(scores), training_sizes) == (240, [1, 2, 3, 100, 200])


def test_evaluate_without_torch_uses_priors_and_prints_install_command(signals_file, capsys, monkeypatch):
    monkeypatch.setattr(scorer, "find_spec", lambda name: None)
    evaluate(signals_file, as_json=True)
    output = capsys.readouterr()
    assert len({json.loads(line)["score"] for line in output.out.splitlines()}) == 1
    assert "whl/cpu" in output.err


@pytest.mark.parametrize(
    ("line", "expected_error"),
    [
        ("{oops", "Invalid JSON.*each line must be one JSON object"),
        ("[]", "Input should be an object"),
        ('{"source": "log", "delta_type": "created"}', "location: Field required"),
        ('{"source": "log", "location": "a", "delta_type": "created", "label": 7}', "label: "),
        ("[" * 5000, "Invalid JSON"),
        ("x" * 1_000_001, "the line is longer than"),
    ],
    ids=range(6),
)
def test_evaluate_reports_number_of_invalid_line(signals_file, line, expected_error):
    signals_file.write_text("\n".join([LINES[0], "", line, LINES[1]]))
    with pytest.raises(PulseError, match=f"line 3: {expected_error}"):
        evaluate(signals_file)


def test_evaluate_rejects_missing_or_empty_file(signals_file):
    with pytest.raises(PulseError, match="No such file"):
        evaluate(signals_file.with_name("other"))
    signals_file.write_text("\n")
    with pytest.raises(PulseError, match="no signals"):
        evaluate(signals_file)
