"""A module's settings: the signals that it subscribes to, and its priors."""

import re
from datetime import UTC, datetime, tzinfo
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from ..common.base import ConfigSection, Model, coerce_to_list
from ..common.masking import mask_secrets
from ..common.times import MINUTE, DailyWindow, Duration
from ..signals.event import SignalEvent
from ..signals.masked_paths import to_signal_location
from ..signals.watch_roots import is_subpath
from .features import get_signal_text, split_words

PLACEHOLDERS = ("location", "name", "delta_type", "source", "module")
_PLACEHOLDER = re.compile(r"\{(\w*)\}")


def _normalize_extension(value: str) -> str:
    """Normalize `PDF` and `*.pdf` to `.pdf`."""
    if not (suffix := value.strip().lower().lstrip("*.")) or re.search(r"[\s/,*]", suffix):
        raise ValueError(f'{value!r} is not a file extension; expected a value like ".pdf"')
    return f".{suffix}"


def _validate_keyword(value: str) -> str:
    if not split_words(value):
        raise ValueError(f"keyword {value!r} has no letter or digit")
    return value.strip()


_FileExtension = Annotated[str, AfterValidator(_normalize_extension)]
_Keyword = Annotated[str, AfterValidator(_validate_keyword)]
_AS_LIST = BeforeValidator(coerce_to_list)


class Module(ConfigSection):
    """`[modules.NAME]`, or a fingerprint in Python. Without a source, it gets all signals but time ticks."""

    watch_directories: Annotated[tuple[Path, ...], _AS_LIST] = ()
    """Directories to watch, including their subdirectories."""
    memory_namespaces: Annotated[tuple[str, ...], _AS_LIST] = ()
    """Memory namespaces to subscribe to, including the namespaces below them."""
    locations: Annotated[tuple[str, ...], _AS_LIST] = ()
    """Names or globs of the network and log signals to subscribe to."""
    ticks: bool = False
    """Whether to subscribe to time ticks."""

    relevant_extensions: Annotated[tuple[_FileExtension, ...], _AS_LIST] = ()
    """Files with these extensions start with a higher score."""
    irrelevant_extensions: Annotated[tuple[_FileExtension, ...], _AS_LIST] = ()
    """Files with these extensions start with a lower score."""
    keywords: Annotated[tuple[_Keyword, ...], _AS_LIST] = ()
    """Signals with these words start with a higher score."""
    active_hours: DailyWindow | None = None
    """Signals outside these hours score lower."""

    question_template: Annotated[str, Field(min_length=1, max_length=2000)] = (
        "{location} was {delta_type}. Does it need attention?"
    )
    """The question for the LLM. It may also contain `{name}`, `{source}` and `{module}`."""
    default_threshold: Annotated[float, Field(ge=0, le=1)] = 0.65
    """The lowest score that escalates."""
    cooldown: Duration = 5 * MINUTE
    """The minimum interval between two decisions of the module."""
    channel: str | None = None
    """The channel for the module's notifications. It overrides the routes."""

    @field_validator("question_template")
    @classmethod
    def _validate_placeholders(cls, template: str) -> str:
        for name in _PLACEHOLDER.findall(template):
            if name not in PLACEHOLDERS:
                choices = ", ".join(f"{{{placeholder}}}" for placeholder in PLACEHOLDERS)
                raise ValueError(f"unknown placeholder {{{name}}}; choose from {choices}")
        return template

    def format_question(self, module_id: str, signal: SignalEvent) -> str:
        values = {
            "location": signal.location,
            "name": Path(signal.location).name or signal.location,
            "delta_type": signal.delta_type,
            "source": signal.source,
            "module": module_id,
        }
        return _PLACEHOLDER.sub(lambda match: values[match[1]], self.question_template)

    def matches_signal(self, signal: SignalEvent) -> bool:
        """Return whether the module subscribes to `signal`. `watch_directories` must be absolute."""
        if signal.source == "time":
            return self.ticks
        if not (self.watch_directories or self.memory_namespaces or self.locations or self.ticks):
            return True
        if signal.source == "filesystem":
            return bool(self._find_watch_directory(signal.location))
        if signal.source == "memory":
            return any(is_subpath(signal.location, mask_secrets(name)) for name in self.memory_namespaces)
        return any(fnmatchcase(signal.location, pattern) for pattern in self.locations)

    def get_relative_path(self, location: str) -> str:
        """Return `location` without its watch directory, whose name says nothing about the file."""
        return location[len(self._find_watch_directory(location)) :] or Path(location).name

    def _find_watch_directory(self, location: str) -> str:
        """Return the innermost watch directory that contains `location`, masked as in a signal, or ""."""
        directories = (to_signal_location(str(directory)) for directory in self.watch_directories)
        return max((path for path in directories if is_subpath(location, path)), key=len, default="")

    def compute_priors(self, signal: SignalEvent, zone: tzinfo) -> list[tuple[str, float]]:
        """Return each prior's reason and log-odds. A sum of 0.62 is a score of 0.65."""
        is_tick = signal.source == "time"
        effects = [("being only a time tick", -1.0)] if is_tick else self._compute_content_priors(signal)
        if signal.delta_type == "deleted":
            effects.append(("being a deletion", -1.0))
        timestamp = datetime.fromtimestamp(signal.timestamp, UTC)
        if self.active_hours and not self.active_hours.get_start_date(timestamp, zone):
            effects.append(("a time outside the active hours", -1.0))
        return effects

    def _compute_content_priors(self, signal: SignalEvent) -> list[tuple[str, float]]:
        is_file = signal.source == "filesystem"
        name = signal.location.lower() if is_file else ""
        # The longest suffix wins, so that `.min.js` can be an exception to `.js`.
        relevant = max(filter(name.endswith, self.relevant_extensions), key=len, default="")
        irrelevant = max(filter(name.endswith, self.irrelevant_extensions), key=len, default="")
        effects: list[tuple[str, float]] = []
        if irrelevant and len(irrelevant) >= len(relevant):
            effects.append((f"the irrelevant extension {irrelevant}", -3.0))
        elif relevant:
            effects.append((f"the relevant extension {relevant}", 1.2))
        if keyword := self._find_keyword(signal):
            effects.append((f'the keyword "{keyword}"', 1.4))
        if effects:
            return effects
        unmatched = ["relevant extension"] * bool(is_file and self.relevant_extensions)
        unmatched += ["keyword"] * bool(self.keywords)
        if unmatched:
            return [(f"having no {' or '.join(unmatched)}", -0.8)]
        return [("being a change that the module watches", 0.9)]

    def _find_keyword(self, signal: SignalEvent) -> str:
        """Return the first keyword that starts a word: `invoice` matches `Invoices`, `tax` not `syntax`."""
        if not self.keywords:
            return ""
        text = f"{self.get_relative_path(signal.location)} {get_signal_text(signal)}"
        variants = [" " + " ".join(split_words(variant)) for variant in (text, text.lower())]
        for keyword in self.keywords:
            # Without its symbols, `C++` would match every word that starts with c.
            if keyword.endswith(("+", "#")) and keyword.lower() not in text.lower():
                continue
            prefix = " ".join(split_words(keyword.lower()))
            # Scripts such as Chinese put no spaces between words.
            prefix = f" {prefix}" if prefix[0] < "\u0e00" else prefix
            if any(prefix in words for words in variants):
                return keyword
        return ""


class RegisteredModules(Model):
    """What a program has registered through `PulseRegistry`."""

    modules: dict[str, Module] = {}
    watch_dirs: tuple[Path, ...] = ()
    receives_all_signals: bool = False
