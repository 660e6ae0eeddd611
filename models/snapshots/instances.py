"""Derives restarts and new container images from consecutive readings of a check."""

from collections.abc import Mapping
from datetime import datetime

from ..changes import Change, ChangeKind
from ..checks.instances import Instance

MAX_INSTANCES = 500

type Instances = dict[str, Instance]


def list_instance_changes(
    check: str, previous: Mapping[str, Instance], current: Mapping[str, Instance], now: datetime
) -> list[Change]:
    changes: list[Change] = []
    for name, instance in current.items():
        if (old := previous.get(name)) is None:
            continue
        if instance.image_id != old.image_id:
            kind = ChangeKind.IMAGE
            summary = f"{name} runs a new image: {old.format_image()} → {instance.format_image()}"
        elif instance.is_restart_of(old):
            kind, summary = ChangeKind.RESTART, f"{name} was restarted"
        else:
            continue
        changes.append(
            Change(time=min(instance.started_at, now), kind=kind, summary=summary, checks=(check,))
        )
    return changes


def merge_instances(previous: Mapping[str, Instance], current: Mapping[str, Instance]) -> Instances:
    """Keep the stopped instances of `previous`, so that their next start is detected."""
    stopped = [item for item in previous.items() if item[0] not in current]
    return dict([*current.items(), *stopped][:MAX_INSTANCES])
