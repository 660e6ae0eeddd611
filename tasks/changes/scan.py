"""Looks for changes on this host."""

import logging
from collections.abc import Collection
from functools import partial

from ...models.common.masking import mask_secrets
from ...models.common.text import format_exception
from ...models.common.times import get_utc_now
from ..runtime.context import Runtime
from .config_files import scan_config_files
from .host import scan_boot, scan_packages

log = logging.getLogger(__name__)


def scan_changes(runtime: Runtime, checks: Collection[str]) -> None:
    """Record the host's changes, and edits to the `config_files` of `checks`.

    Call it outside a transaction. It logs errors instead of raising them, but a file system can block it.
    """
    if runtime.host == "":  # a worker of only the shared queue monitors no host
        return
    for scan in (partial(scan_config_files, checks=checks), scan_boot, scan_packages):
        try:
            scan(runtime, now=get_utc_now())
        except Exception as error:
            log.warning("A scan for changes failed: %s", mask_secrets(format_exception(error)))
