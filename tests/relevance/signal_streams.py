"""Seeded signal streams, each labelled by a rule. The tests and the benchmark share them."""

import random
import string

from prefect_pulse.models.relevance.scores import HISTORY_LENGTH, TrainingExample
from prefect_pulse.models.signals.event import SignalEvent

NOUNS = """account alert api auth backup billing cache cart client config core data email event export feed
graph group image index job mail menu order page plan price queue report route search session shop store
task team theme token user view"""
WORDS = NOUNS.split()


def build_log_signal(name, text, timestamp):
    return SignalEvent(
        source="log",
        location=name,
        delta_type="created",
        magnitude=1.0,
        timestamp=timestamp,
        features={"text": text},
    )


def _generate_token(rng):
    return "".join(rng.choices(string.ascii_lowercase, k=rng.randint(4, 8)))


def generate_downloads(rng):
    """Bills and coursework are useful; other PDFs are not."""
    word, number = rng.choice(WORDS), rng.randint(1, 9999)
    if rng.random() < 0.25:
        name = rng.choice([f"invoice_{number}", f"Invoice-{word}-{number}", f"hw{number % 12}", "statement"])
        return f"/home/ann/Downloads/{name}.{rng.choice(['pdf', 'pdf', 'pdf', 'docx'])}", True
    name = rng.choice(
        [f"{word}-manual", f"IMG_{number}", f"{word}_setup", _generate_token(rng), f"{word} ({number})"]
    )
    return f"/home/ann/Downloads/{name}.{rng.choice(['pdf', 'jpg', 'zip', 'dmg', 'mp4', 'png'])}", False


def generate_photos(rng):
    """Raw files are useful, except under `cache` and `rejects`."""
    directory = rng.choice(["import", "import", "clients", "cache", "rejects", "exports"])
    suffix = rng.choice(["CR3", "NEF", "jpg", "jpg", "xmp"])
    path = f"/photos/{rng.randint(2019, 2026)}/{directory}/{rng.choice(WORDS)}/DSC{rng.randint(1, 9999):04}"
    return f"{path}.{suffix}", suffix in ("CR3", "NEF") and directory not in ("cache", "rejects")


def generate_web_project(rng):
    """Server source files and migrations are useful, but their tests are not."""
    area = rng.choice(["server/src", "server/src", "web/src", "web/src", "docs", "db/migrations", "scripts"])
    suffixes = {"docs": ["md"], "db/migrations": ["sql"], "scripts": ["sh", "ts"]}
    suffix = rng.choice(suffixes.get(area, ["ts", "ts", "spec.ts", "json"]))
    path = f"/repo/{area}/{rng.choice(WORDS[:12])}/{rng.choice(WORDS)}{rng.choice(WORDS).title()}.{suffix}"
    return path, suffix == "sql" or (area == "server/src" and suffix == "ts")


def generate_rust_project(rng):
    """A few files that change at very different rates. Manifests and library roots are useful."""
    crate = WORDS[min(int(rng.expovariate(0.25)), 39)]
    files = ["Cargo.toml", "src/lib.rs", "README.md", "Cargo.lock", "build.rs", "benches/run.rs"]
    files += [f"{directory}/{word}.rs" for directory in ("src", "tests") for word in WORDS[20:]]
    file = rng.choices(files, [5, 7, 5, 6, 1, 1] + [1] * 40)[0]
    return f"/work/crates/{crate}/{file}", file in ("Cargo.toml", "src/lib.rs", "build.rs")


def generate_rare(rng):
    """One file in twenty is useful."""
    directory, suffix = rng.choice(WORDS[:8]), rng.choice(["csv", "txt", "json", "pdf"])
    is_useful = rng.random() < 0.05
    return (
        f"/share/{directory}/{rng.choice(WORDS)}_{'signed' if is_useful else _generate_token(rng)}.{suffix}",
        is_useful,
    )


def generate_log_texts(rng):
    """Twelve log statements with overlapping words, of which four are useful."""
    texts = [
        ("ERROR connection to {w} reset by peer, retrying in {n} ms", False, 8),
        ("ERROR connection to {w} refused, giving up after {n} attempts", True, 2),
        ("WARN slow query on {w} took {n} ms", False, 6),
        ("ERROR request {j} for /{w}/{n} returned 404", False, 6),
        ("ERROR request {j} for /{w}/{n} returned 503", True, 2),
        ("ERROR failed to write /var/{w}/{j}: no space left on device", True, 1.5),
        ("ERROR failed to read cache entry {j}, rebuilding", False, 4),
        ("WARN user {j} failed to sign in from 10.0.{n}.4", False, 4),
        ("FATAL worker {n} out of memory, killed", True, 1.5),
        ("WARN worker {n} restarted after reload", False, 2),
        ("ERROR client closed connection during {w}", False, 2),
        ("WARN option {w} is deprecated", False, 1),
    ]
    text, is_useful, _ = rng.choices(texts, [item[2] for item in texts])[0]
    return text.format(w=rng.choice(WORDS), n=rng.randint(1, 250), j=_generate_token(rng)), is_useful


GENERATORS = {
    kind.__name__.removeprefix("generate_"): kind
    for kind in (
        generate_downloads,
        generate_photos,
        generate_web_project,
        generate_rust_project,
        generate_rare,
        generate_log_texts,
    )
}


def generate_stream(kind, count, seed=0):
    """Return `count` pairs of a signal and its label."""
    rng, now, samples = random.Random(seed), 1_800_000_000, []
    for _ in range(count):
        now += rng.expovariate(1 / 900)
        text, is_useful = GENERATORS[kind](rng)
        if text.startswith("/"):
            delta = rng.choice(["created", "modified"])
            samples.append((SignalEvent.from_file(text, delta, int(10 ** rng.uniform(2, 7)), now), is_useful))
        else:
            samples.append((build_log_signal("app", text, now), is_useful))
    return samples


def generate_sequence(rule, count, seed=0):
    """A report is useful only shortly after `trigger.flag`: within 3 `signals`, or 90 `seconds`.

    With `pairs`, a dump is also useful within 3 signals of `schema.sql`. Each has only its own trigger.
    """
    rng, now, samples = random.Random(seed), 1_800_000_000, []
    for _ in range(count):
        now += rng.expovariate(1 / 30)
        other = f"{rng.choice(WORDS)}_{_generate_token(rng)}.{rng.choice(['txt', 'csv', 'png', 'log'])}"
        names = ["trigger.flag", f"report_{rng.randint(10, 9999)}.csv", "schema.sql", "dump.tar", other]
        name = rng.choices(names, [14, 25, 14, 25, 22] if rule == "pairs" else [14, 30, 3, 3, 50])[0]
        if rule == "seconds":
            recent = [signal for signal, _ in samples[-30:] if now - signal.timestamp <= 90]
        else:
            recent = [signal for signal, _ in samples[-3:]]
        trigger = {names[1]: names[0], names[3]: names[2] if rule == "pairs" else None}.get(name)
        is_useful = any(signal.location == f"/data/{trigger}" for signal in recent)
        samples.append(
            (SignalEvent.from_file(f"/data/{name}", "created", rng.randint(100, 90_000), now), is_useful)
        )
    return samples


def build_examples(samples):
    signals = [signal for signal, _ in samples]
    return [
        TrainingExample(
            signal=signal, before=signals[max(index - HISTORY_LENGTH, 0) : index], useful=is_useful
        )
        for index, (signal, is_useful) in enumerate(samples)
    ]


def compute_f1(scores, labels):
    predictions = [score.value >= 0.65 for score in scores]
    true_positives = sum(predicted and label for predicted, label in zip(predictions, labels, strict=True))
    return 2 * true_positives / max(sum(predictions) + sum(labels), 1)


def train_and_compute_f1(scorer, samples, label_count):
    """Train on the first `label_count` samples, and return the F1 score on the rest."""
    signals, labels = zip(*samples, strict=True)
    scorer.fit_examples(build_examples(samples[:label_count]))
    return compute_f1(
        scorer.score_signals(signals[label_count:], signals[:label_count]), labels[label_count:]
    )
