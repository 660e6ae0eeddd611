"""Path predicates that raise on permission and I/O errors, where `Path.exists` would return False."""

import errno
import stat
from pathlib import Path


def is_existing_path(path: Path) -> bool:
    return _get_mode(path) != 0


def is_file(path: Path) -> bool:
    return stat.S_ISREG(_get_mode(path))


def is_directory(path: Path) -> bool:
    return stat.S_ISDIR(_get_mode(path))


def _get_mode(path: Path) -> int:
    """Return `st_mode`, or 0 if `path` does not exist. Raise `OSError` on any other failure."""
    try:
        return path.stat().st_mode
    except ValueError:  # a NUL in the name
        return 0
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            raise
        return 0
