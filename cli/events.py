"""`pulse events`."""

import sys
from collections.abc import Sequence
from datetime import tzinfo
from typing import Annotated

from cyclopts import Parameter, validators
from rich.segment import Segment, Segments
from rich.style import Style

from ..models.events import Event
from ..tasks.operations.events import iter_event_pages
from .common import JsonFlag, console, format_local_time, open_runtime, print_json, sanitize_text

DEFAULT_LIMIT = 50
_DIM = Style(dim=True)


def events(
    *,
    type: Annotated[tuple[str, ...], Parameter(negative="")] = (),
    about: Annotated[str | None, Parameter(alias="--check")] = None,
    since: str | None = None,
    last: Annotated[
        int | None, Parameter(alias=["-n", "--limit"], validator=validators.Number(gte=0, lte=10**9))
    ] = None,
    follow: Annotated[bool, Parameter(alias="-f", negative="")] = False,
    json: JsonFlag = False,
) -> None:
    """List events, oldest first.

    Parameters
    ----------
    type
        Such as alert.opened, or alert for every alert.* type. May be repeated.
    about
        The name of a check, channel or deployment.
    since
        A duration back from now, such as 2h, or a date and time.
    last
        Only this many of the newest. Default: 50, or all with --json or --since.
    follow
        Keep printing new events.
    """
    runtime = open_runtime()
    if last is None and not (json or since):
        last = DEFAULT_LIMIT
    is_empty = True
    for page in iter_event_pages(runtime, types=type, about=about, since=since, last=last, follow=follow):
        is_empty = False
        if json:
            print_json(page)
        else:
            print_events(page, runtime.config.timezone)
        sys.stdout.flush()
    if is_empty and not json:
        print("No event matches.", file=sys.stderr)


def print_events(page: Sequence[Event], zone: tzinfo, *, show_subjects: bool = True) -> None:
    # Raw segments, because rich's layout of a `Text` per line takes several times as long as the query.
    segments: list[Segment] = []
    for event in page:
        subjects = ", ".join(event.subjects[:3]) + ", …" * (len(event.subjects) > 3)
        prefix = f"{subjects}: " if show_subjects else ""
        segments += (
            Segment(f"{format_local_time(event.time, zone)}  {event.type:<21} ", _DIM),
            Segment(sanitize_text(" ".join(f"{prefix}{event.text}".split())).plain + "\n"),
        )
    console.print(Segments(segments), soft_wrap=True)
