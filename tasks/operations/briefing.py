"""The latest briefing or digest."""

from datetime import datetime
from typing import NamedTuple

from ...store import events
from ...store.briefing.state import BRIEFING_VARIANTS, LATEST_BRIEFING
from ..runtime.context import Runtime


class PublishedBriefing(NamedTuple):
    time: datetime
    text: str
    is_markdown: bool


def get_latest_briefing(runtime: Runtime, *, include_private: bool | None = None) -> list[PublishedBriefing]:
    """Return the latest briefing and the latest digest, where they exist, newest first.

    `include_private` overrides `briefing.private_in_ui`. False also omits commitments.
    """
    with runtime.store.read_transaction() as db:
        briefing, digests = LATEST_BRIEFING.get(db), events.find_events(db, types=["digest.done"], last=1)
        variants = BRIEFING_VARIANTS.get(db) if include_private is not None else None
    settings = runtime.config.briefing
    if briefing and variants:
        public_text, private_text = variants
        briefing = briefing[0], private_text if include_private else public_text
    elif briefing and include_private is False and (settings.private_in_ui or not settings.channel):
        briefing = briefing[0], "This briefing is omitted, because it may contain private items."
    published = [PublishedBriefing(event.time, event.data.get("text", ""), False) for event in digests]
    return sorted([*published, *([PublishedBriefing(*briefing, True)] if briefing else [])], reverse=True)
