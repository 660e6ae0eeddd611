"""Selects a host's local disks from its mounts, and computes their usage and time to full."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

_NON_DISK_FS_TYPES = {"squashfs", "iso9660", "udf", "erofs", "cramfs", "tmpfs", "devtmpfs", "ramfs", "fuse"}
_DEVICELESS_FS_TYPES = {"zfs", "ubifs", "jffs2", "bcachefs"}


class Mount(NamedTuple):
    device: str
    path: str
    type: str
    options: str

    @property
    def is_read_only(self) -> bool:
        return not {"ro", "emergency_ro"}.isdisjoint(self.options.split(","))  # ext4 uses both

    @property
    def is_writable_disk(self) -> bool:
        if self.is_read_only or self.type in _NON_DISK_FS_TYPES:
            return False
        if "overlay" in self.type:
            return self.path == "/"  # this container's root; other overlays are on a disk that is listed
        return self.device.startswith("/dev/") or self.type in _DEVICELESS_FS_TYPES

    @property
    def storage_id(self) -> str:
        """An identifier that is equal for mounts that share the same free space."""
        if self.type == "zfs":
            return self.device.partition("/")[0]
        return re.sub(r"(?<=\d)s\d.*", "", self.device) if self.type == "apfs" else self.device


class DiskUsage(NamedTuple):
    mount: str
    used: int
    free: int
    """Bytes available to unprivileged users, excluding those reserved for root."""
    inodes: int = 0
    inodes_free: int = 0

    @property
    def total(self) -> int:
        return self.used + self.free

    @property
    def percent(self) -> int:
        return _compute_percent(self.used, self.total)

    @property
    def inodes_percent(self) -> int:
        return _compute_percent(self.inodes - self.inodes_free, self.inodes)


def _compute_percent(part: int, total: int) -> int:
    """Return the percentage rounded up, as `df` does. Btrfs and FAT report a `total` of 0 inodes."""
    return max(-(-100 * part // total), 0) if total > 0 else 0


def list_local_disks(mounts: Iterable[Mount], measure: Callable[[str], DiskUsage | None]) -> list[DiskUsage]:
    """Return each writable local device once, by shortest path. `measure` returns None if inaccessible."""
    visible = {mount.path: mount for mount in mounts}  # a later mount hides an earlier one
    groups: dict[str, list[Mount]] = {}
    for mount in sorted(visible.values(), key=lambda mount: (len(mount.path), mount.path)):
        if mount.is_writable_disk:
            groups.setdefault(mount.storage_id, []).append(mount)

    disks: list[DiskUsage] = []
    overlay: DiskUsage | None = None
    for group in groups.values():
        datasets = {mount.device: mount for mount in reversed(group)}.values()
        if group[0].type == "zfs":
            disks += _merge_zfs_datasets([usage for mount in datasets if (usage := measure(mount.path))])
        elif usage := next(filter(None, (measure(mount.path) for mount in group)), None):
            # A container's root reports the usage of the host's disk, which often holds its volumes too.
            if not overlay or (usage.total, usage.inodes) != (overlay.total, overlay.inodes):
                disks.append(usage)
            if "overlay" in group[0].type:
                overlay = usage
    return disks


def _merge_zfs_datasets(datasets: list[DiskUsage]) -> list[DiskUsage]:
    """Sum a pool's datasets. Each reports only its own data, so all can appear half empty in a full pool."""
    if not datasets:
        return []
    free = max(usage.free for usage in datasets)
    # Free space changes between measurements, so only a clearly smaller value indicates a quota.
    with_quota = [usage for usage in datasets if usage.free < 0.9 * free - 100_000_000]
    shared = [usage.mount for usage in datasets if usage not in with_quota]
    name = min(shared, key=lambda path: (len(path), path))
    return [DiskUsage(name, sum(usage.used for usage in datasets), free), *with_quota]
