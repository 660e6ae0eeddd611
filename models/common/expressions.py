"""User-supplied regular expressions, whose searches time out and do not block other threads."""

import re
from collections.abc import Generator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from time import perf_counter, thread_time

lazy import regex

from .base import PulseError

SEARCH_TIMEOUT_S = 1.0
_GIL_TIMEOUT_S = 0.02
_GIL_RETRY_TIMEOUT_S = 0.2
_MAX_GIL_TEXT_LENGTH = 70_000
"""`regex` tests its timeout once every 256 steps, and one step may scan the whole text."""
_MIN_CHARGED_S = 0.001
_MAX_EXPANDED_TOKENS = 100_000

# `regex` would parse these literals of `re` as a fuzzy constraint (`{e}`) or a POSIX class (`[:alpha:]`).
_EXTENDED_SYNTAX = re.compile(r"\\N\{[^}]*\}|\\.|(\{)(?!\d+\}|\d*,\d*\})|(\[):", re.DOTALL)
_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]|\{(\d+)(?:,\d*)?\}|.", re.DOTALL)

_remaining_s = ContextVar("remaining_s", default=float("inf"))


class ExpressionTimeoutError(PulseError):
    def __init__(self, source: str) -> None:
        super().__init__(f"the expression '{source}' timed out; simplify it")


@contextmanager
def limit_search_time(total_s: float) -> Generator[None]:
    """Limit the total time of this thread's slow searches, each of which may be within its own timeout."""
    token = _remaining_s.set(total_s)
    try:
        yield
    finally:
        _remaining_s.reset(token)


class TimedPattern:
    """A regular expression in the syntax of `re`, which itself has no timeout and holds the GIL."""

    def __init__(self, pattern: str, flags: int = 0) -> None:
        """Raise ValueError if `pattern` is invalid."""
        try:
            re.compile(pattern, flags)
            if _count_expanded_tokens(pattern) > _MAX_EXPANDED_TOKENS:
                raise OverflowError(f"its repetition counts multiply to more than {_MAX_EXPANDED_TOKENS:,}")
            compiled = regex.compile(_EXTENDED_SYNTAX.sub(_escape_literal, pattern), flags | regex.VERSION0)
        except (re.error, regex.error, OverflowError, RecursionError) as error:
            raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
        self.pattern, self._compiled = pattern, compiled

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TimedPattern) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(self.pattern)

    def __repr__(self) -> str:
        return f"TimedPattern({self.pattern!r}, {self._compiled.flags})"

    def search(self, text: str) -> bool:
        """Return whether the pattern occurs in `text`, or raise `ExpressionTimeoutError`."""
        started = perf_counter()
        try:
            # Keep the GIL at first: while another thread is busy, each reacquisition takes 5 ms.
            if len(text) > _MAX_GIL_TEXT_LENGTH:
                raise TimeoutError
            match = self._compiled.search(text, None, None, False, False, _GIL_TIMEOUT_S)
        except TimeoutError:
            match = self._search_without_gil(text)
        if (elapsed_s := perf_counter() - started) > _MIN_CHARGED_S:
            _remaining_s.set(_remaining_s.get() - elapsed_s)
            if _remaining_s.get() < 0:
                raise ExpressionTimeoutError(self.pattern)
        return match is not None

    def _search_without_gil(self, text: str) -> object:
        started = thread_time()
        with suppress(TimeoutError, MemoryError):
            return self._compiled.search(text, concurrent=True, timeout=SEARCH_TIMEOUT_S)
        # The timeout counts the CPU time of all threads, so a busy one can starve a harmless search.
        if thread_time() - started < _GIL_RETRY_TIMEOUT_S / 2:
            with suppress(TimeoutError, MemoryError):
                return self._compiled.search(text, concurrent=False, timeout=_GIL_RETRY_TIMEOUT_S)
        raise ExpressionTimeoutError(self.pattern)


def _count_expanded_tokens(pattern: str) -> int:
    """Estimate the compiled size: `regex` compiles `x{1000}` to 1,000 copies of `x`."""
    group_sizes, last_size = [0], 0
    for token in _TOKEN.finditer(pattern):
        if token[0] == "(":
            group_sizes.append(0)
        elif token[1]:
            group_sizes[-1] += last_size * max(int(token[1]) - 1, 0)
        else:
            last_size = group_sizes.pop() if token[0] == ")" and len(group_sizes) > 1 else 1
            group_sizes[-1] += last_size
    return sum(group_sizes)


def _escape_literal(match: re.Match[str]) -> str:
    return r"\{" if match[1] else r"[\:" if match[2] else match[0]
