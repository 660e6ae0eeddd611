"""Limits heap fragmentation in long-running processes."""

import ctypes
import platform

_M_ARENA_MAX = -8
_PR_SET_THP_DISABLE = 41


def configure_allocator() -> None:
    """Use one malloc arena and no transparent huge pages. Call this before any thread starts.

    glibc creates up to eight arenas per core, and each keeps its peak size. Probe threads would in time fill
    them all, and under the GIL more arenas gain nothing. A huge page fills the gaps that a heap has released,
    and copies the pages that a forked process shares. Child processes inherit the huge page setting.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_ARENA_MAX, 1)
        libc.prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def release_free_memory() -> None:
    """Return the heap's free pages to the system, which glibc does by itself only at the heap's end."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
