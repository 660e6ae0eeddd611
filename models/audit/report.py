"""The audit's findings, formatted as a notification, a Markdown note and a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime
from enum import StrEnum
from hashlib import sha256

from ..common.base import Model
from ..common.markdown import format_code_block, format_inline
from ..common.masking import Masked
from ..common.text import format_count, truncate_text
from ..notifications.notification import Message, MessageSection

MAX_FINDINGS_PER_TOPIC, MAX_FINDING_LENGTH = 5, 400
_DISCLAIMER = "These are proposals; nothing was changed."


class AuditTopic(StrEnum):
    NOISE = "Noisy checks"
    SOURCES = "Sources that drifted"
    TEMPLATES = "Templates"
    LEARNINGS = "Learnings"
    LINKS = "Broken links"
    UNREAD = "Not audited"


class AuditFinding(Model):
    topic: AuditTopic
    subject: Masked
    """The check, the collector or the note."""
    fingerprint: str = ""
    """With `subject`, identifies the finding while its numbers change."""
    text: Masked
    proposal: Masked
    setting: Masked = ""
    """TOML or a command, ready to paste."""

    @property
    def key(self) -> str:
        return sha256(repr((self.topic.name, self.subject, self.fingerprint)).encode()).hexdigest()[:16]

    @property
    def summary(self) -> str:
        return f"{self.subject}: {self.text} {self.proposal}"


class AuditState(Model):
    keys: frozenset[str] = frozenset()
    """The keys of the latest audit's findings."""
    notified_at: datetime | None = None


@dataclass(frozen=True)
class AuditReport:
    day: date
    findings: Sequence[AuditFinding]
    spend: Sequence[str]

    @property
    def title(self) -> str:
        return f"Weekly audit: {format_count(len(self.findings), 'finding')}"

    def to_message(self, location_hint: str) -> Message:
        sections: list[MessageSection] = []
        for topic, findings in self._group_by_topic().items():
            for index, finding in enumerate(findings[:MAX_FINDINGS_PER_TOPIC]):
                heading, text = "" if index else topic, truncate_text(finding.summary, MAX_FINDING_LENGTH)
                sections.append(MessageSection(heading=heading, text=text, quote=finding.setting))
            if omitted := findings[MAX_FINDINGS_PER_TOPIC:]:
                sections.append(MessageSection(text=f"And {len(omitted):,} more."))
        sections.append(MessageSection(heading="Spend", text="\n".join(self.spend)))
        return Message(title=self.title, sections=tuple(sections), footer=f"{_DISCLAIMER} {location_hint}")

    def to_markdown(self) -> str:
        blocks = [f"# Audit of {self.day}", f"{format_count(len(self.findings), 'finding')}. {_DISCLAIMER}"]
        for topic, findings in self._group_by_topic().items():
            blocks.append(f"## {topic}")
            for finding in findings:
                blocks.append(f"- {format_inline(finding.summary)}")
                if finding.setting:
                    blocks.append(format_code_block(finding.setting))
        blocks += ["## Spend", "\n".join(f"- {format_inline(line)}" for line in self.spend)]
        return "\n\n".join(blocks) + "\n"

    def to_rows(self) -> list[dict[str, str]]:
        rows = [
            (finding.topic, finding.subject, finding.text, finding.proposal, finding.setting)
            for findings in self._group_by_topic().values()
            for finding in findings
        ]
        rows += [("Spend", "LLM", line, "", "") for line in self.spend]
        columns = ("Topic", "About", "Finding", "Proposal", "Setting")
        return [dict(zip(columns, row, strict=True)) for row in rows]

    def _group_by_topic(self) -> dict[AuditTopic, list[AuditFinding]]:
        grouped = {topic: [row for row in self.findings if row.topic is topic] for topic in AuditTopic}
        return {topic: findings for topic, findings in grouped.items() if findings}
