"""Fast paths that skip parsing for lines that are certainly quiet, as most lines of a healthy log are."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from functools import cache
from itertools import chain

from .access import REQUEST_MARKER, SERVER_ERROR_TOKEN
from .fields import SIGNIFICANT_KEYS
from .levels import ERROR_STEMS, LEVEL_LETTERS, LEVEL_NAMES, TRANSLATED_LEVELS, LogLevel
from .stack_traces import CRASH_STEMS
from .system_failures import FAILURE_STEMS

_MAX_HEADERS, _MAX_HEADER_LENGTHS, _MAX_HEADER_BYTES = 2000, 12, 200
_MIN_CHUNK_LINES, _SAMPLED_LINES = 4, 16
_MAX_WORDS, _MAX_WORD_BYTES = 20_000, 30
_MAX_LINES, _MAX_LINE_BYTES = 5000, 600

ZERO_DIGITS_TABLE = bytes.maketrans(b"123456789", b"0" * 9)
# JSON, priorities and color codes can hide a level from a word scan, so their markers count as letters.
_WORDS_ONLY_TABLE = bytes(
    byte if bytes([byte]).isalpha() or byte in b"{<\x1b#" or byte > 127 else 32 for byte in range(256)
)

_PROBLEM_LEVEL_NAMES = "|".join(name for name, level in LEVEL_NAMES.items() if level)
_PROBLEM_LEVEL_LETTERS = "".join(letter for letter, level in LEVEL_LETTERS.items() if level)
_PROBLEM_TRANSLATIONS = "|".join(name for name, level in TRANSLATED_LEVELS.items() if level)
_QUIET_LEVEL_NAMES = "|".join(name for name, level in LEVEL_NAMES.items() if level is LogLevel.QUIET)
_PROBLEM_INDICATOR = re.compile(
    rf"[{{<\x1b#]|\b(?:[{_PROBLEM_LEVEL_LETTERS}P]|(?i:{_PROBLEM_LEVEL_NAMES}))\b|{_PROBLEM_TRANSLATIONS}"
    rf"|(?i:{'|'.join((*ERROR_STEMS, *CRASH_STEMS, *FAILURE_STEMS, SIGNIFICANT_KEYS))})".encode()
)
_SERVER_ERROR_TOKEN = re.compile(SERVER_ERROR_TOKEN.encode())
_REQUEST_MARKER = re.compile(REQUEST_MARKER.encode())
_REQUEST_WORD = re.compile(REQUEST_MARKER.replace("/", " ").encode())

_LEVEL_KEY = r'"(?:level|severity|levelname|log\.level)": ?'
_match_quiet_json = re.compile(
    (
        rf'\{{(?:(?!{_LEVEL_KEY})"[^"]*+": ?(?:"(?:[^"\\]++|\\.)*+"|[\w.+-]++), ?)*+'
        rf'(?:"level": ?[123]0[,}}]|{_LEVEL_KEY}"(?i:{_QUIET_LEVEL_NAMES})")'
    ).encode()
).match
_match_quiet_request = re.compile(
    rb'[\w.:-]++ - [a-z0-9_.-]++ \[\d\d/[^\]]++\] "[A-Z]{3,8} [^ ]++ HTTP/[\d.]++" [1-4]\d\d '
).match


def find_server_error_candidates(block: bytes) -> Iterator[int]:
    """Yield the indexes of the lines of `block` that may report a 5xx response, even at a quiet level."""
    index = indexed_start = end = 0
    while token := _SERVER_ERROR_TOKEN.search(block, end):
        start = block.rfind(b"\n", 0, token.start()) + 1
        end = block.find(b"\n", token.end()) + 1 or len(block)
        if _REQUEST_MARKER.search(block, start, end):
            index, indexed_start = index + block.count(b"\n", indexed_start, start), start
            yield index


def _drop_matches(
    indexes: Sequence[int],
    lines: Sequence[bytes],
    match_line: Callable[[bytes], re.Match[bytes] | None],
    on_sample: Callable[[bytes], None] = lambda _: None,
) -> Sequence[int]:
    """Return the `indexes` of the `lines` that do not match, or all of them if none in a sample does."""
    sample = indexes[:: len(indexes) // _SAMPLED_LINES + 1]
    matches = [match for index in sample if (match := match_line(lines[index]))]
    for match in matches:
        on_sample(match[0])
    return [index for index in indexes if not match_line(lines[index])] if matches else indexes


class _LineSafety(Enum):
    SAFE = auto()
    SAFE_WORDS = auto()
    """Safe, unless one of its numbers is a 5xx status."""
    UNSAFE = auto()


class LinePrefilter:
    """The quiet prefixes and words learned from one log."""

    def __init__(self) -> None:
        self._line_count = 0
        self._hit_counts = Counter[int]()
        """The number of lines that had a header, by its length. The most frequent length is tested first."""
        self._headers: set[bytes] = set()
        """Line prefixes with a quiet level, translated with `ZERO_DIGITS_TABLE`."""
        self._new_headers: set[bytes] = set()
        self._safety_by_line: dict[bytes, _LineSafety] = {}
        """By line, translated with `_WORDS_ONLY_TABLE`."""
        self._safe_words: set[bytes] = set()
        """Words that cannot raise a line's level, translated with `_WORDS_ONLY_TABLE`."""

    def add_header(self, prefix: bytes) -> bool:
        """Learn the quiet `prefix`, whose digits may vary. Return whether it is new in the current chunk."""
        length, header = len(prefix), prefix.translate(ZERO_DIGITS_TABLE)
        if header in self._headers:
            return header in self._new_headers
        if not (0 < length <= _MAX_HEADER_BYTES and prefix.isascii() and len(self._headers) < _MAX_HEADERS):
            return False
        if length not in self._hit_counts and len(self._hit_counts) >= _MAX_HEADER_LENGTHS:
            return False
        self._headers.add(header)
        self._new_headers.add(header)
        self._hit_counts[length] += 1
        return True

    def iter_undecided_indexes(self, block: bytes, lines: Sequence[bytes]) -> Iterator[int]:
        """Yield the indexes of the `lines` of `block` without a quiet level or a status below 500."""
        return chain.from_iterable(self._filter_chunks(block, lines))

    def _filter_chunks(self, block: bytes, lines: Sequence[bytes]) -> Iterator[Sequence[int]]:
        """The first chunks of a log are short, so that the headers learned from one apply to the next."""
        list_zeroed_lines = cache(lambda: block.translate(ZERO_DIGITS_TABLE).split(b"\n"))
        list_server_errors = cache(lambda: set(find_server_error_candidates(block)))
        start, headers = 0, self._headers
        while start < len(lines):
            stop = min(start + max(self._line_count // 2, _MIN_CHUNK_LINES), len(lines))
            undecided = candidates = _drop_matches(range(start, stop), lines, _match_quiet_request)
            for length, _ in self._hit_counts.most_common():
                zeroed, previous_count = list_zeroed_lines(), len(undecided)
                undecided = [index for index in undecided if zeroed[index][:length] not in headers]
                self._hit_counts[length] += previous_count - len(undecided)
            undecided = _drop_matches(undecided, lines, _match_quiet_json, self._add_json_header)
            if len(undecided) < len(candidates) and (server_errors := list_server_errors()):
                undecided = sorted(server_errors.intersection(candidates).union(undecided))
            self._line_count, start = self._line_count + stop - start, stop
            self._new_headers.clear()
            yield undecided

    def _add_json_header(self, prefix: bytes) -> None:
        if prefix.endswith(b'"'):  # numeric levels differ only in their digits, which a header ignores
            self.add_header(prefix)

    def is_known_safe(self, raw: bytes) -> bool:
        """Return whether `is_safe` has accepted a line with the same words, whatever its numbers."""
        return self._safety_by_line.get(raw.translate(_WORDS_ONLY_TABLE)) is _LineSafety.SAFE

    def is_safe(self, raw: bytes) -> bool:
        """Return whether no word or HTTP status of `raw` may indicate a problem."""
        line = raw.translate(_WORDS_ONLY_TABLE)
        safety = self._safety_by_line.get(line) or self._classify_words(line)
        if safety is _LineSafety.SAFE_WORDS:
            return not (_SERVER_ERROR_TOKEN.search(raw) and _REQUEST_MARKER.search(raw))
        return safety is _LineSafety.SAFE

    def _classify_words(self, line: bytes) -> _LineSafety:
        has_safe_words = self._safe_words.issuperset(words := line.split()) or self._try_add_words(words)
        safety = _LineSafety.SAFE_WORDS if has_safe_words else _LineSafety.UNSAFE
        if len(self._safety_by_line) < _MAX_LINES and len(line) <= _MAX_LINE_BYTES:
            safety = _LineSafety.SAFE if has_safe_words and not _REQUEST_WORD.search(line) else safety
            self._safety_by_line[line] = safety
        return safety

    def _try_add_words(self, words: list[bytes]) -> bool:
        new_words = set(words) - self._safe_words
        text = b" ".join(new_words)
        is_hex_only = not text.strip(b"abcdef ")  # the letters between hexadecimal digits
        if not is_hex_only and _PROBLEM_INDICATOR.search(text):
            return False
        if len(self._safe_words) >= _MAX_WORDS:
            self._safe_words.clear()
        self._safe_words.update(word for word in new_words if len(word) <= _MAX_WORD_BYTES)
        return True
