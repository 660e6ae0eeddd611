"""Which paths are watched, and which are ignored."""

import os
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from ..common.base import Model
from ..common.home import Home
from .masked_paths import mask_path

MAX_PATH_BYTES = 2000
"""Applies to the stored path, which masking can lengthen. PostgreSQL cannot index much more."""
IGNORED_DIRECTORIES = frozenset({".git", ".hg", ".svn", ".venv", "__pycache__", "node_modules"})

_TEMPORARY_NAME = re.compile(
    r"""
      .*(?i:\.(?:tmp|temp|part|partial|crdownload|opdownload|download|filepart|aria2|!qb))
    | \.?(?:com\.google\.Chrome|org\.chromium\.Chromium|com\.microsoft\.Edge)\.\w{6}
    | .*~ | \..*\.sw[a-px]                                 # vim
    | \#.*\# | \.\#.*                                      # Emacs
    | .*___jb_(?:tmp|old|bak)___ | .*\.(?:vsctmp|crswap|kate-swp)
    | \.~lock\..*\# | ~\$.*                                # LibreOffice, Microsoft Office
    | \..+\.(?=[a-z0-9]*[A-Z])[A-Za-z0-9]{6}               # rsync; the capital excludes .env.sample
    | \.goutputstream-\w{6} | \.nfs[0-9a-f]{16,} | \.fuse_hidden[0-9a-f]+ | \.DS_Store | \._.*
    """,
    re.VERBOSE | re.DOTALL,
)


def is_subpath(path: str, directory: str) -> bool:
    return f"{path}/".startswith(directory.rstrip("/") + "/")


def _is_too_long(path: str) -> bool:
    # Masking is too slow for every event, and never makes a path four times as long.
    if (size := len(os.fsencode(path))) <= MAX_PATH_BYTES / 4:
        return False
    return size > MAX_PATH_BYTES or len(os.fsencode(mask_path(path))) > MAX_PATH_BYTES


@lru_cache(maxsize=1024)
def _get_name_ignore_reason(name: str) -> str:
    if name in IGNORED_DIRECTORIES:
        return f"{name} is always ignored"
    return f"{name} is a temporary name" if _TEMPORARY_NAME.fullmatch(name) else ""


class RootRecord(Model):
    """The stored fields of `RootState`."""

    new_since: float | None
    was_mounted: bool = False


@dataclass(frozen=True)
class WatchRoot:
    """A watch directory. Ignore rules apply only below it, so it may be inside `node_modules`."""

    directory: str
    home_path: str = ""
    """The path of Pulse's home through `directory`, if the home is inside it."""

    @classmethod
    def from_directory(cls, directory: Path, home: Home) -> WatchRoot:
        real_path, home_path = os.path.realpath(directory), os.path.realpath(home.path)
        if is_subpath(real_path, os.path.realpath(home.prefect)):
            return cls(str(directory), str(directory))
        if is_subpath(home_path, real_path):
            return cls(str(directory), str(directory / Path(home_path).relative_to(real_path)))
        return cls(str(directory))

    def get_ignore_reason(self, path: str) -> str:
        """Return why `path`, which must be inside `directory`, is ignored, or ""."""
        if self.home_path and is_subpath(path, self.home_path):
            return f"{self.home_path} is Pulse's own home"
        if _is_too_long(path):
            return f"its path is longer than {MAX_PATH_BYTES:,} bytes"
        names = path[len(self.directory) :].split("/")
        return next((reason for name in names if (reason := _get_name_ignore_reason(name))), "")

    def contains_path(self, path: str) -> bool:
        return is_subpath(path, self.directory) and not self.get_ignore_reason(path)
