import pytest
from signal_streams import (
    GENERATORS,
    WORDS,
    build_examples,
    build_log_signal,
    generate_sequence,
    generate_stream,
    train_and_compute_f1,
)

from prefect_pulse.models.relevance.learner import LearningScorer
from prefect_pulse.models.relevance.module import Module
from prefect_pulse.models.relevance.scorer import Scorer
from prefect_pulse.models.signals.event import SignalEvent

INBOX = Module(watch_directories="/in")


def build_file_signal(name):
    return SignalEvent.from_file(f"/in/{name}", "created", 5000, 1_800_000_000)


def train_scorer(module, samples):
    scorer = LearningScorer(module)
    scorer.fit_examples(build_examples(samples))
    return scorer


def predict_escalations(scorer, *names):
    return [
        score.value >= 0.65 for score in scorer.score_signals([build_file_signal(name) for name in names])
    ]


@pytest.fixture(scope="module")
def trained_sequence():
    samples = generate_sequence("signals", 400)
    return samples, [signal for signal, _ in samples], train_scorer(Module(), samples[:130])


@pytest.mark.parametrize("kind", GENERATORS)
def test_scorer_learns_rule_from_100_labels(kind):
    assert train_and_compute_f1(LearningScorer(Module()), generate_stream(kind, 400), 100) >= 0.92


@pytest.mark.parametrize("rule", ["signals", "seconds", "pairs"])
def test_lstm_learns_dependency_on_preceding_signal(rule):
    samples = generate_sequence(rule, 700)
    assert train_and_compute_f1(LearningScorer(Module()), samples, 300) >= 0.9
    assert train_and_compute_f1(LearningScorer(Module(), lstm=False), samples, 300) < 0.7


def test_score_explanation_names_preceding_signal(trained_sequence):
    samples, signals, scorer = trained_sequence
    raised = [
        score
        for score, (_, is_useful) in zip(scorer.score_signals(signals), samples, strict=True)
        if is_useful
    ]
    assert all("occurring after trigger.flag" in score.why.partition(";")[0] for score in raised)


def test_score_explanation_names_word():
    scorer = train_scorer(Module(), generate_stream("rare", 200))
    assert (
        '"signed"' in scorer.score_signals([build_file_signal("lease_signed.pdf")])[0].why.partition(";")[0]
    )


def test_scorer_without_labels_returns_priors(trained_sequence):
    samples, signals, _ = trained_sequence
    scorer = train_scorer(INBOX, samples[:20])
    scorer.fit_examples([])
    assert scorer.score_signals(signals) == Scorer(INBOX).score_signals(signals)


def test_single_noise_label_affects_only_similar_signals():
    scorer = train_scorer(INBOX, [(build_file_signal("IMG_0412.jpg"), False)])
    assert predict_escalations(scorer, "IMG_0412.jpg", "IMG_0977.jpg", "passport.jpg", "a.pdf") == [
        False,
        False,
        True,
        True,
    ]


def test_single_useful_label_affects_only_similar_signals():
    scorer = train_scorer(
        Module(watch_directories="/in", keywords="invoice"), [(build_file_signal("lease_2026.pdf"), True)]
    )
    assert predict_escalations(scorer, "lease_2027.pdf", "manual.pdf", "cat.jpg") == [True, False, False]


@pytest.mark.parametrize("labelled_name", ["essay.txt", "essay1.txt"])
def test_single_useful_label_applies_to_copies_and_versions(labelled_name):
    module = Module(watch_directories="/in", relevant_extensions=".pdf")
    scorer = train_scorer(module, [(build_file_signal(labelled_name), True)])
    copies = ["essay2.txt", "essay (1).txt", "Essay_v3.txt", "essay - Copy (2).txt", "essay-2027-01-08.txt"]
    assert all(predict_escalations(scorer, *copies))
    assert not any(predict_escalations(scorer, "notes2.txt", "2.txt", "essay2.jpg"))


def test_noise_only_labels_train_distinctive_features():
    names = [
        "a.pdf",
        "b.doc",
        "c.png",
        "red.bak",
        "d.pdf",
        "e.txt",
        "green.bak",
        "f.md",
        "blue.bak",
    ]
    samples = build_examples([(build_file_signal(name), False) for name in names])
    scorer = LearningScorer(INBOX)
    scorer.fit_examples([item for item in samples if item.signal.extension == ".bak"])
    assert predict_escalations(scorer, "pink.bak", "pink.pdf", "a.pdf") == [False, True, True]


def test_many_noise_labels_do_not_suppress_new_log_pattern():
    scorer = train_scorer(Module(), [item for item in generate_stream("log_texts", 80) if not item[1]])
    texts = ["ERROR failed to write /var/db: no space left on device", "WARN slow query on cart took 90 ms"]
    new, known = scorer.score_signals([build_log_signal("app", text, 1_800_000_000) for text in texts])
    assert new.value >= 0.65 > known.value


def test_labels_override_prior():
    module = Module(watch_directories="/in", relevant_extensions=".pdf", irrelevant_extensions=".log")
    samples = [
        (build_file_signal(f"{word}.{kind}"), kind == "log") for word in "abcd" for kind in ("log", "pdf")
    ]
    assert predict_escalations(train_scorer(module, samples), "new.log", "new.pdf") == [True, False]


def test_incremental_training_matches_batch_training(trained_sequence):
    samples, signals, batch_scorer = trained_sequence
    labelled, scorer = build_examples(samples[:130]), LearningScorer(Module())
    for count in (1, 2, 60, 127, 128, 129):
        scorer.fit_examples(labelled[:count])
    mistaken = labelled[5].model_copy(update={"useful": not labelled[5].useful})
    scorer.fit_examples([*labelled[:5], mistaken, *labelled[6:]])
    assert scorer.score_signals(signals) != batch_scorer.score_signals(signals)
    scorer.fit_examples(labelled[:129])
    scorer.fit_examples(labelled)
    assert scorer.score_signals(signals) == batch_scorer.score_signals(signals)


def test_scores_do_not_depend_on_batch_size(trained_sequence):
    _, signals, scorer = trained_sequence
    single_scores = [scorer.score_signals([signals[index]], signals[:index])[0].value for index in range(60)]
    assert single_scores == pytest.approx(
        [score.value for score in scorer.score_signals(signals[:60])], abs=2e-4
    )


def test_loaded_weights_give_same_scores_and_support_further_training(trained_sequence):
    samples, signals, scorer = trained_sequence
    loaded = LearningScorer(Module(cooldown="1h"))
    assert loaded.load_weights(scorer.dump_weights("130"), "130")
    assert loaded.score_signals(signals) == scorer.score_signals(signals)
    loaded.fit_examples(build_examples(samples[:131]))
    assert loaded.score_signals(signals) == train_scorer(Module(), samples[:131]).score_signals(signals)


def test_load_weights_rejects_corrupt_or_outdated_weights(trained_sequence):
    weights = trained_sequence[2].dump_weights("130")
    for corrupt in (b"", b"\x80\x04.", weights[:-1], weights.replace(b"trigger", b"trigges")):
        assert not LearningScorer(Module()).load_weights(corrupt, "130")
    assert not LearningScorer(Module()).load_weights(weights, "131")
    assert not LearningScorer(Module(keywords="report")).load_weights(weights, "130")


def test_scorer_handles_unusual_signals_and_contradictory_labels():
    features = {"text": "é" * 5000, "size_bytes": -1, "load": 1e-320, "huge": 10**400, "up": True, "x": [1]}
    signals = [
        SignalEvent(source="network", location="/", delta_type="tick", timestamp=0, features=features),
        SignalEvent(source="filesystem", location="/", delta_type="moved", timestamp=3e10),
        SignalEvent(source="time", location="clock", delta_type="tick"),
    ]
    scorer = train_scorer(INBOX, [(signal, useful) for useful in (True, False) * 4 for signal in signals])
    assert all(0.3 < score.value < 0.8 for score in scorer.score_signals(signals))


def test_rare_noise_labels_do_not_suppress_new_signals():
    samples = [(build_file_signal(f"{word}.pdf"), index % 4 > 0) for index, word in enumerate(WORDS[:20])]
    assert predict_escalations(train_scorer(INBOX, samples), "unheard_of.pdf", f"{WORDS[0]}.pdf") == [
        True,
        False,
    ]
