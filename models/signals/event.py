"""Signals: the events that modules score for relevance."""

import json
import math
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self, cast

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, model_validator

from ..common.base import Model, normalize_case
from ..common.masking import mask_data, mask_secrets
from ..common.text import truncate_text

SignalSource = Literal["filesystem", "memory", "time", "network", "log"]
DeltaType = Literal["created", "modified", "deleted", "tick", "moved"]

MAX_LOCATION_LENGTH = 4096
MAX_TEXT_LENGTH = 2000
"""A longer `text` feature is truncated."""
MAX_FEATURES_LENGTH = 32_000
"""In characters of JSON. A larger signal is rejected."""
MAX_FEATURES_DEPTH = 32
"""A signal is nested inside labels and decisions, and JSON serializers limit the depth."""
MAX_TIMESTAMP = 32_503_680_000
"""The year 3000. A larger number is nearly always milliseconds."""

# `log` is half a step from the similar `network`, and `moved` half a step from `modified`.
_SOURCE_CODES = {"filesystem": 0.25, "memory": 0.5, "time": 0.75, "network": 1.0, "log": 0.875}
_DELTA_CODES = {"created": 0.25, "modified": 0.5, "deleted": 0.75, "tick": 1.0, "moved": 0.375}
_TIME_FEATURES = ("hour_sin", "hour_cos", "dow_sin", "dow_cos")
_MINUTES_PER_DAY = 1440
_WORD = re.compile(r"[^\W_]+")


def _sanitize_features(features: dict[str, Any]) -> dict[str, Any]:
    # These names only resemble those of secrets: a memory's key, and the words of a file name.
    exempt = {name: features[name] for name in ("key", "filename_tokens") if name in features}
    masked = mask_data({name: value for name, value in features.items() if name not in exempt})
    masked |= zip(exempt, mask_data({"values": list(exempt.values())})["values"], strict=True)
    if isinstance(text := masked.get("text"), str):
        masked["text"] = truncate_text(text, MAX_TEXT_LENGTH)
    if len(json.dumps(masked, ensure_ascii=False)) > MAX_FEATURES_LENGTH:
        raise ValueError(f"features exceed {MAX_FEATURES_LENGTH:,} characters of JSON")
    if _measure_depth(masked) > MAX_FEATURES_DEPTH:
        raise ValueError(f"features are nested more than {MAX_FEATURES_DEPTH} levels deep")
    return masked


def _measure_depth(value: JsonValue) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_measure_depth, value.values() if isinstance(value, dict) else value), default=0)


def _mask_string(value: object) -> object:
    # Runs before pydantic's validation, which rejects the surrogates of a file name that is not UTF-8.
    return mask_secrets(value) if isinstance(value, str) else value


def _parse_timestamp(text: str) -> float | datetime:
    with suppress(ValueError):
        return float(text)
    try:
        return datetime.fromisoformat(text.upper())
    except ValueError:
        expected = "Unix seconds or a time like 2027-01-15T08:00:00Z"
        raise ValueError(f"invalid timestamp {truncate_text(text, 40)!r}; expected {expected}") from None


def _to_unix_seconds(value: object) -> object:
    if isinstance(value, str):
        value = _parse_timestamp(value.strip())
    if isinstance(value, datetime):
        if not value.tzinfo:
            raise ValueError(f"{value} has no time zone; end it with Z or an offset such as +01:00")
        return value.timestamp()
    if isinstance(value, int | float) and value > MAX_TIMESTAMP:
        raise ValueError(f"{value} is after the year 3000; expected seconds, not milliseconds")
    return value


class LastTick(Model):
    first: datetime  # the time of the first tick
    quarter: int | None = None
    """The last tick's quarter of an hour, counted from the Unix epoch."""


class SignalEvent(Model):
    """One signal. Secrets in it are masked on construction."""

    source: Annotated[SignalSource, BeforeValidator(normalize_case)]
    location: Annotated[
        str, Field(min_length=1, max_length=MAX_LOCATION_LENGTH), BeforeValidator(_mask_string)
    ]
    """A path, a namespace, an endpoint or the name of a log."""
    delta_type: Annotated[DeltaType, BeforeValidator(normalize_case)]
    magnitude: Annotated[float, Field(ge=0, le=1)] = 1.0
    """The relative size of the change, from 0 to 1."""
    timestamp: Annotated[
        float,
        Field(ge=0, le=MAX_TIMESTAMP, default_factory=lambda: datetime.now(UTC).timestamp()),
        BeforeValidator(_to_unix_seconds),
    ]
    """Unix time, in seconds. An ISO 8601 time with a zone is converted."""
    features: Annotated[dict[str, Any], AfterValidator(_sanitize_features), Field(default_factory=dict)]
    """Source-specific data."""

    @model_validator(mode="before")
    @classmethod
    def _move_text_to_features(cls, value: object) -> object:
        """Move a top-level `text`, which senders often use, into `features`, where keywords match it."""
        fields = dict(cast(dict[str, Any], value)) if isinstance(value, dict) else {}
        if isinstance(fields.get("text"), str) and isinstance(fields.setdefault("features", {}), dict):
            fields["features"] = {"text": fields.pop("text")} | fields["features"]
        return fields or cast(object, value)

    @classmethod
    def from_file(
        cls,
        path: str,
        delta: DeltaType,
        size: int,
        timestamp: float,
        *,
        size_before: int | None = None,
        moved_from: str = "",
    ) -> Self:
        """Build a file's signal. The magnitude of an edit is the relative size change, at least 0.1."""
        file = PurePath(mask_secrets(path))
        features: dict[str, Any] = {
            "path": str(file),
            "extension": file.suffix.lower(),
            "size_bytes": size,
            "directory_depth": max(len(file.parts) - 2, 0),
            "filename_tokens": _WORD.findall(file.stem.lower()),
        }
        if moved_from:
            features["moved_from"] = moved_from
        return cls(
            source="filesystem",
            location=path,
            delta_type=delta,
            magnitude=_compute_magnitude(size_before, size) if delta == "modified" else 1.0,
            timestamp=timestamp,
            features=features,
        )

    @classmethod
    def from_memory(
        cls, namespace: str, key: str, before: str | None, after: str | None, timestamp: float
    ) -> Self:
        """Build a memory's signal, which excludes the value. None means that there is no value."""
        return cls(
            source="memory",
            location=namespace,
            delta_type="created" if before is None else "deleted" if after is None else "modified",
            magnitude=1.0 if before is None or after is None else _compute_magnitude(len(before), len(after)),
            timestamp=timestamp,
            features={"namespace": namespace, "key": key, "value_length": len(after or "")},
        )

    @classmethod
    def from_tick(cls, local_time: datetime, minutes_since_last_activation: float) -> Self:
        """Build a time tick. `local_time` is in the user's time zone."""
        hour = math.tau * (local_time.hour + local_time.minute / 60) / 24
        day = math.tau * local_time.weekday() / 7
        values = math.sin(hour), math.cos(hour), math.sin(day), math.cos(day)
        features = dict[str, float](zip(_TIME_FEATURES, values, strict=True))
        features["minutes_since_last_activation"] = round(minutes_since_last_activation)
        timestamp = local_time.timestamp()
        return cls(source="time", location="clock", delta_type="tick", timestamp=timestamp, features=features)

    @property
    def time(self) -> datetime:
        return datetime.fromtimestamp(self.timestamp, UTC)

    @property
    def extension(self) -> str:
        """A file's extension in lower case, with its dot. Empty if there is none."""
        value = self.features.get("extension")
        if isinstance(value, str):
            return value.lower()
        return PurePath(self.location).suffix.lower() if self.source == "filesystem" else ""

    @property
    def text(self) -> str:
        """The text of a log record or a message, or ""."""
        value = self.features.get("text")
        return value if isinstance(value, str) else ""

    def to_feature_vector(self) -> list[float]:
        """Return 16 values from -1 to 1, laid out as in docs/signals.md. A missing feature gives 0."""
        features, extension = self.features, self.extension
        return [
            self.magnitude,
            _DELTA_CODES[self.delta_type],
            _SOURCE_CODES[self.source],
            *(max(-1.0, min(_get_number(features, name), 1.0)) for name in _TIME_FEATURES),
            _clamp_ratio(_get_number(features, "minutes_since_last_activation"), _MINUTES_PER_DAY),
            _clamp_ratio(math.log10(1 + max(_get_number(features, "size_bytes"), 0)), 10),
            _clamp_ratio(_get_number(features, "directory_depth"), 20),
            zlib.crc32(extension.encode()) % 1000 / 1000,
            *[0.0] * 5,
        ]


def _compute_magnitude(before: int | None, after: int) -> float:
    return 1.0 if before is None else max(abs(after - before) / max(before, after, 1), 0.1)


def _get_number(features: Mapping[str, Any], name: str) -> float:
    value = features.get(name)
    return float(value) if isinstance(value, int | float) and abs(value) < 1e300 else 0.0


def _clamp_ratio(value: float, maximum: float) -> float:
    return max(0.0, min(value / maximum, 1.0))
