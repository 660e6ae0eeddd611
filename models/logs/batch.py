"""Groups one probe's records by pattern."""

from collections.abc import Mapping
from datetime import datetime

from ..common.masking import mask_secrets
from ..common.text import truncate_text
from .normalization import TemplateMiner, compute_pattern_id, normalize_record
from .patterns import PatternOccurrences, RecordSample
from .rate_limit import MAX_HEADLINE_LENGTH
from .records import MAX_QUOTE_LENGTH, LogRecord
from .targets import extract_targets

MAX_BATCH_SAMPLES = 2000
"""A probe stops reading at about this many patterns and targets, and the next probe resumes there."""


class RecordBatch:
    def __init__(self) -> None:
        self._occurrences: dict[tuple[str, bool], PatternOccurrences] = {}
        self._sample_count = 0

    def __bool__(self) -> bool:
        return bool(self._occurrences)

    @property
    def is_full(self) -> bool:
        return self._sample_count >= MAX_BATCH_SAMPLES

    def add_record(self, record: LogRecord, time: datetime) -> None:
        key = template, is_alerting = normalize_record(record), record.is_alerting
        targets = extract_targets(record) if is_alerting else []
        if (occurrences := self._occurrences.get(key)) is None:
            sample = self._create_sample(record)
            occurrences = PatternOccurrences(template, is_alerting, sample, dict.fromkeys(targets, sample))
            self._occurrences[key] = occurrences
        elif (
            targets := occurrences.list_unsampled(targets, record.level)
        ) or record.level > occurrences.level:
            occurrences.add_sample(self._create_sample(record), targets)
        occurrences.minute_counts[int(time.timestamp() // 60)] += 1

    def add_repeats(self, record: LogRecord, minute_counts: Mapping[int, int]) -> None:
        """Count further records that are equivalent to `record`, which was already added."""
        self._occurrences[normalize_record(record), record.is_alerting].minute_counts.update(minute_counts)

    def group_by_pattern(
        self, miner: TemplateMiner, id_aliases: Mapping[str, str] | None = None
    ) -> tuple[dict[str, PatternOccurrences], TemplateMiner]:
        """Return the occurrences by pattern id, in log order, and the updated `miner`."""
        messages = [template for template, is_alerting in self._occurrences if is_alerting]
        updated_miner, templates = miner.update_templates(messages)
        by_pattern: dict[str, PatternOccurrences] = {}
        for occurrences in self._occurrences.values():
            if names := {target.name for target in occurrences.targets}:
                occurrences.has_variant = miner.has_variant(occurrences.template, names)
            occurrences.template = templates.get(occurrences.template, occurrences.template)
            pattern_id = compute_pattern_id(occurrences.template, occurrences.is_alerting)
            first = by_pattern.setdefault((id_aliases or {}).get(pattern_id, pattern_id), occurrences)
            if first is not occurrences:
                first.minute_counts.update(occurrences.minute_counts)
                first.add_sample(occurrences.sample, ())
                for target, sample in occurrences.targets.items():
                    first.add_sample(sample, first.list_unsampled([target], sample.level))
        return by_pattern, updated_miner

    def _create_sample(self, record: LogRecord) -> RecordSample:
        self._sample_count += 1
        quote = record.format_quote()
        return RecordSample(
            record.level, quote, _format_headline(record, quote), record.line_number, record.position
        )


def _format_headline(record: LogRecord, quote: str) -> str:
    """Return `record` as one masked line. A long line loses the fields before its message."""
    headline = quote.partition("\n")[0]
    if len(headline) > MAX_HEADLINE_LENGTH and (start := headline.find(record.head.message[:20])) > 0:
        headline = headline[start:]
    if (cause := record.root_cause.cause) and cause not in headline:
        cause = mask_secrets(cause[:MAX_QUOTE_LENGTH])
        headline = f"{truncate_text(headline, MAX_HEADLINE_LENGTH // 2)} {cause}"
    return truncate_text(" ".join(headline.split()), MAX_HEADLINE_LENGTH)
