"""The identity of a running process, unit or container. A new identity means a restart."""

from datetime import datetime

from ..common.base import Model


class Instance(Model):
    id: str
    """Differs after each start."""
    started_at: datetime
    last_started_at: datetime | None = None
    """For a group of processes, the start of the newest. `id` and `started_at` describe the oldest."""
    image: str = ""
    image_id: str = ""

    def is_restart_of(self, previous: Instance) -> bool:
        """Return whether nothing of `previous` still runs, unlike in a pool that replaces one worker."""
        return self.id != previous.id and self.started_at > (previous.last_started_at or previous.started_at)

    def format_image(self) -> str:
        return f"{self.image} ({self.image_id.removeprefix('sha256:')[:12]})"
