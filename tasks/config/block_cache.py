"""Caches saved Blocks, so that an edit in Prefect applies and a Prefect outage blocks no alert."""

import threading
from collections.abc import Callable
from concurrent.futures import wait
from time import monotonic

from pydantic import BaseModel

from ...utils.threads import run_in_thread

CACHE_TTL_S = 1.0
RELOAD_WAIT_S = 2.0


class CachedBlock[B: BaseModel]:
    """The last version of a saved Block that `load` returned. The constructor raises if `load` does."""

    def __init__(self, load: Callable[[], B]) -> None:
        self._load, self._block = load, load()
        self._loaded_at = monotonic()
        self._has_failed = False
        self._reload_lock = threading.Lock()

    def get_block(self) -> B:
        """Return the Block, reloading it after `CACHE_TTL_S`. A slow reload continues in the background."""
        if monotonic() - self._loaded_at >= CACHE_TTL_S and self._reload_lock.acquire(blocking=False):
            timeout_s = 0 if self._has_failed else RELOAD_WAIT_S
            wait([run_in_thread(self._reload_block)], timeout_s)
        return self._block

    def _reload_block(self) -> None:
        try:
            block = self._load()
            # An unchanged Block keeps its instance, which holds state such as a resolved chat ID.
            if block.model_dump() != self._block.model_dump():
                self._block = block
            self._has_failed = False
        except Exception:  # the cached version stays in use, and `pulse doctor` reports the error
            self._has_failed = True
        finally:
            self._loaded_at = monotonic()
            self._reload_lock.release()
