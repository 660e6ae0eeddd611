"""Extracts a signal's features. Each is a readable phrase, so that it also serves as an explanation."""

import math
import re
import sys
import unicodedata
from collections.abc import Iterator
from datetime import datetime, tzinfo
from functools import lru_cache
from itertools import pairwise

from ..common.text import truncate_text
from ..signals.event import SignalEvent

_MAX_TEXT_LENGTH = 1000
_MAX_WORDS = 60
_MAX_DIRECTORIES = 12
_MAX_NUMERIC_FEATURES = 16
_MAX_NAME_LENGTH = 60
_WORD = re.compile(r"[^\W\d_]+|\d+")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_HEX_ID = re.compile(r"\b(?:0x[0-9a-f]+|(?=[a-f]*\d)[0-9a-f]{8,})\b", re.IGNORECASE)
_PLURAL = re.compile(r"(?<=[a-z]{2}[^aisu])s$")
_MULTI_DIGIT_NUMBER = re.compile(r"\d{2,}")
_COPY_SUFFIX = re.compile(
    r"(?:[\W_]{0,3}(?:(?<![a-z])(?:copy|(?:v|ver|version|rev)?\d++)|\d++)\)?){1,6}\Z", re.I
)
_SIZES = ("10 B", "100 B", "1 kB", "10 kB", "100 kB", "1 MB", "10 MB", "100 MB", "1 GB")


def split_words(text: str) -> list[str]:
    """Split `text` into lower-case words: `TaxReturn_2026.pdf` gives tax, return, 2026, pdf."""
    return _WORD.findall(_CAMEL_CASE_BOUNDARY.sub(" ", unicodedata.normalize("NFKC", text)).casefold())


def get_signal_text(signal: SignalEvent) -> str:
    """Return the string features of `signal` other than its location, or "" for a file."""
    if signal.source == "filesystem":
        return ""
    texts = (value for value in signal.features.values() if isinstance(value, str))
    return " ".join(text for text in texts if text != signal.location)


def extract_content_features(signal: SignalEvent, relative_path: str) -> tuple[str, ...]:
    """Return the features of the signal's text, or of `relative_path` for a file."""
    if signal.source == "filesystem":
        return _extract_path_features(relative_path)
    return _extract_text_features(signal.location, get_signal_text(signal)[:_MAX_TEXT_LENGTH])


def extract_metadata_features(signal: SignalEvent, zone: tzinfo) -> Iterator[str]:
    """Yield the features that many unrelated signals share, such as the time of day."""
    if signal.source != "time":
        yield f"being {signal.delta_type}"
    local_time = datetime.fromtimestamp(signal.timestamp, zone)
    quarter = local_time.hour // 6 * 6
    yield f"a time between {quarter}:00 and {quarter + 6}:00"
    yield "a time at the weekend" if local_time.weekday() >= 5 else "a time on a weekday"
    if signal.source == "time":
        yield f"a time in the hour from {local_time.hour}:00"
        yield f"a time on a {local_time:%A}"
    if signal.magnitude < 0.5:
        yield "being a small change"
    for name, value in list(signal.features.items())[:_MAX_NUMERIC_FEATURES]:
        if isinstance(value, bool):
            yield f"{name} being {str(value).lower()}"
        elif not isinstance(value, int | float) or not 0 <= value < 1e18 or name.endswith(("_sin", "_cos")):
            continue
        elif name == "size_bytes":
            yield _format_size_bucket(value)
        elif name != "directory_depth":
            yield f"{name} near {2 ** round(math.log2(value)) if value else 0:g}"


def _format_size_bucket(size: float) -> str:
    digits = len(str(int(size)))
    if size == 0:
        return "being empty"
    if digits == 1:
        return f"a size under {_SIZES[0]}"
    if digits > len(_SIZES):
        return f"a size over {_SIZES[-1]}"
    return f"a size of {_SIZES[digits - 2]} to {_SIZES[digits - 1]}"


@lru_cache(maxsize=8192)
def _extract_path_features(path: str) -> tuple[str, ...]:
    *directories, name = path.strip("/").split("/")
    directories = [_normalize_name(directory) for directory in directories[-_MAX_DIRECTORIES:]]
    stem, _, suffix = name.rpartition(".") if "." in name[1:] else (name, "", "")
    base_name = _strip_copy_suffix(stem)
    words = _tokenize_text(base_name)
    features = [f"the name {_normalize_name(base_name + name.removeprefix(stem))}"]
    kind = f"{_normalize_name(f'.{suffix}')} file" if suffix else "file with no extension"
    features.append(f"being a {kind}")
    features += (*_build_ngrams(words), *_build_unigrams(_tokenize_text(" ".join(directories))))
    features += (f"the directory {directory}" for directory in directories)
    features += (f"the directory {outer}/{inner}" for outer, inner in pairwise(directories))
    features += (f"being a {kind} under {directory}" for directory in directories)
    if words:
        features += (f'a name that starts with "{words[0]}"', f'a name that ends with "{words[-1]}"')
    return _deduplicate_features(features)


@lru_cache(maxsize=8192)
def _extract_text_features(location: str, text: str) -> tuple[str, ...]:
    features = [*_build_ngrams(_tokenize_text(text)), *_build_unigrams(_tokenize_text(location))]
    features.append(f"the location {truncate_text(location, _MAX_NAME_LENGTH)}")
    return _deduplicate_features(features)


def _strip_copy_suffix(stem: str) -> str:
    """Remove a trailing counter, date or copy mark: `essay2`, `essay (1)` and `essay_v3` give `essay`."""
    stem = _HEX_ID.sub("0000", stem)
    match = _COPY_SUFFIX.search(stem, max(len(stem) - _MAX_NAME_LENGTH, 0))
    return stem[: match.start()] if match and match.start() else stem


def _tokenize_text(text: str) -> list[str]:
    """Return singular words. Short numbers may be codes such as 503; longer ones become `#`."""
    words = [_PLURAL.sub("", word) for word in split_words(_HEX_ID.sub("0000", text))[:_MAX_WORDS]]
    return ["#" if len(word) > 3 and word.isdigit() else word[:_MAX_NAME_LENGTH] for word in words]


def _build_unigrams(words: list[str]) -> list[str]:
    """Return a feature per word, except for short numbers: the 1 of `exit 1` needs its bigram."""
    return [f'the word "{word}"' for word in words if word != "#" and (len(word) > 2 or not word.isdigit())]


def _build_ngrams(words: list[str]) -> list[str]:
    return [*_build_unigrams(words), *(f'the words "{first} {second}"' for first, second in pairwise(words))]


def _normalize_name(name: str) -> str:
    """Replace IDs and numbers: `IMG_0412.JPG` becomes `img_#.jpg`. A single digit, as in `.mp4`, stays."""
    name = _HEX_ID.sub("#", unicodedata.normalize("NFKC", name).casefold())
    return truncate_text(_MULTI_DIGIT_NUMBER.sub("#", name), _MAX_NAME_LENGTH)


def _deduplicate_features(features: list[str]) -> tuple[str, ...]:
    # Not a set, whose order differs between processes.
    return tuple(dict.fromkeys(map(sys.intern, features)))
