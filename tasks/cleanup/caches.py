"""The location and deletable parts of each tool's cache, and the directories that are never a cache."""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ...models.cleanup import CleanupSettings
from ...models.common.home import Home

_DISABLED_VALUES = {"0", "off", "no", "false", "/dev/null"}
_USER_DIRECTORIES = ("Desktop", "Documents", "Downloads")
_APP_DIRECTORIES = ("Library/Caches", ".cache", ".config", ".local/share")
_SYSTEM_DIRECTORIES = ("/etc", "/home", "/opt", "/usr/local", "/var/cache")
_TEMP_DIRECTORIES = ("/private/tmp", "/tmp", "/var/tmp")
_NON_CACHE_MARKERS = {
    "a home folder": (".ssh", ".bashrc", ".zshrc", ".profile", "Documents", "Desktop"),
    "a project": (".git", "package.json", "pyproject.toml", ".obsidian"),
    "a browser profile": ("Local State", "Preferences", "Default/Preferences", "Cookies", "prefs.js"),
}


@dataclass(frozen=True)
class CacheType:
    name: str
    env_variable: str
    """The environment variable that overrides the location."""
    paths: tuple[str, ...]
    """The default locations, relative to the user's cache directory."""
    part_pattern: str
    """Matches the relative paths that the tool can download again. No other path is deleted."""
    deletion_unit: Literal["file", "part", "whole"]
    """The smallest unit that can be deleted without corrupting the cache."""
    program_pattern: str = ""
    """Matches the names of programs that use the cache for as long as they run."""
    macos_paths: tuple[str, ...] = ()
    """Replaces `paths` on macOS."""

    def get_part(self, file: str) -> str | None:
        match = re.match(rf"(?:{self.part_pattern})(?=/|$)", file)
        return match[0] if match else None


CACHE_TYPES = (
    CacheType(
        "brew", "HOMEBREW_CACHE", ("Homebrew",), r"downloads|Cask|[^/]+--[^/]+$", "file", r"brew(\.rb|\.sh)?"
    ),
    CacheType("npm", "npm_config_cache", ("~/.npm",), "_cacache", "whole", r"np[mx](-cli\.js)?"),
    CacheType("pip", "PIP_CACHE_DIR", ("pip",), "http|http-v2|wheels", "whole", r"pip[\d.]*"),
    CacheType(
        "chrome",
        "",
        ("google-chrome", "google-chrome-beta", "google-chrome-unstable", "chromium"),
        part_pattern="[^/]+/(?:Cache|Code Cache)",
        deletion_unit="file",
        program_pattern=r"(google[- ])?chrom(e|ium)([- ](browser|stable|beta|unstable|canary))?",
        macos_paths=("Google/Chrome", "Google/Chrome Beta", "Google/Chrome Canary", "Chromium"),
    ),
    # Playwright's MCP server stores browser profiles in the same directory, under other names.
    CacheType(
        "playwright",
        "PLAYWRIGHT_BROWSERS_PATH",
        ("ms-playwright",),
        part_pattern=r"(?:chromium|firefox|webkit|ffmpeg)[\w.-]*-\d+",
        deletion_unit="part",
    ),
)


@dataclass(frozen=True)
class CacheDirectory:
    kind: CacheType
    path: Path

    @property
    def has_symlink_in_path(self) -> bool:
        """Whether the path has a symlink, other than the home directory, which is one on some systems."""
        home = Path.home()
        start = home if self.path.is_relative_to(home) else Path(self.path.anchor)
        return self.path.resolve() != start.resolve() / self.path.relative_to(start)

    def get_rejection_reason(self, protected: Iterable[Path]) -> str | None:
        """Return why the path cannot be a cache, or None. A cache never is or contains a `protected` path."""
        if not self.path.is_absolute():
            return "it is not a full path"
        real_path, home = self.path.resolve(), Path.home()
        user_paths = (home / path for path in (*_USER_DIRECTORIES, *_APP_DIRECTORIES))
        system_paths = map(Path, sorted((*_SYSTEM_DIRECTORIES, *_TEMP_DIRECTORIES)))
        for directory in (home, *protected, _get_user_cache_directory(), *user_paths, *system_paths):
            # Compare with `samefile`, because paths on macOS are case-insensitive.
            resolved = directory.resolve()
            if any(path.exists() and path.samefile(real_path) for path in (resolved, *resolved.parents)):
                return f"it is, or holds, {directory}"
        for description, names in _NON_CACHE_MARKERS.items():
            if marker := next((name for name in names if os.path.lexists(real_path / name)), None):
                return f"it holds {marker}, like {description}"
        return None


def find_caches(settings: CleanupSettings, home: Home) -> Iterator[CacheDirectory]:
    """Yield the caches that exist at a default location, and those configured in `settings.paths`."""
    for kind in CACHE_TYPES:
        configured = settings.paths.get(kind.name)  # pyright: ignore[reportArgumentType]
        for path in [home.resolve_path(configured)] if configured else _get_default_paths(kind):
            if configured or not path.is_absolute() or os.path.isdir(path):  # noqa: PTH112 (Path may raise)
                yield CacheDirectory(kind, Path(os.path.normpath(path)))


def _get_default_paths(kind: CacheType) -> list[Path]:
    override = (os.environ.get(kind.env_variable) or os.environ.get(kind.env_variable.upper(), "")).strip()
    if override:
        return [] if override.lower() in _DISABLED_VALUES else [_expand_path(override)]
    paths = kind.macos_paths if sys.platform == "darwin" and kind.macos_paths else kind.paths
    return [_get_user_cache_directory() / _expand_path(path) for path in paths]


def _get_user_cache_directory() -> Path:
    if sys.platform == "darwin":
        return Path.home() / "Library/Caches"
    override = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return override if override.is_absolute() else Path.home() / ".cache"


def _expand_path(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
