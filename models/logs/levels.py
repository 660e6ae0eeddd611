"""Determines a line's level from an explicit level field or, failing that, from keywords."""

import re
from enum import IntEnum
from itertools import chain
from typing import NamedTuple


class LogLevel(IntEnum):
    QUIET = 0
    WARNING = 1
    ERROR = 2
    CRITICAL = 3


def _split_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _build_level_map(*spellings: str) -> dict[str, LogLevel]:
    return {name: level for level, names in zip(LogLevel, spellings, strict=True) for name in names.split()}


LEVEL_NAMES = _build_level_map(
    "trace trce trac trc debug debu dbug dbg verbose vrb fine finer finest info inf information"
    " informational notice note log system success",
    "warn warning wrn",
    "error err erro eror severe fail",
    "fatal fata ftl crit critical crt alert emerg emergency panic pani dpanic",
)
LEVEL_LETTERS = _build_level_map("V T D I N", "W", "E", "F C")
TRANSLATED_LEVEL_NAMES = {
    # java.util.logging
    re.compile(r": | +\[|\]"): _build_level_map(
        "INFOS INFORMACIÓN INFORMAZIONI INFORMAÇÕES KONFIGURATION FEIN FEINER PRÉCIS DETALLADO DETALHADO"
        " 情報 정보 信息 資訊",
        "WARNUNG AVERTISSEMENT ADVERTENCIA AVVERTENZA ADVERTÊNCIA VARNING 警告 경고",
        "SCHWERWIEGEND GRAVE ALLVARLIG 重大 심각 严重 嚴重",
        "",
    ),
    # PostgreSQL. Its FATAL ends one session, so it is an error.
    re.compile(r" ?:  "): _build_level_map(
        "HINWEIS NOTIFICA LOGG NOTIS ОТЛАДКА СООБЩЕНИЕ ИНФОРМАЦИЯ ЗАМЕЧАНИЕ НАЛАГОДЖЕННЯ ЗАПИСУВАННЯ"
        " ІНФОРМАЦІЯ ПОВІДОМЛЕННЯ 디버그 로그 알림 调试 日志 注意",
        "ATTENTION ATTENZIONE ПРЕДУПРЕЖДЕНИЕ ПОПЕРЕДЖЕННЯ",
        "FEHLER ERREUR ERRORE FATALE FEL FATALT ОШИБКА ВАЖНО ПОМИЛКА ФАТАЛЬНО შეცდომა ფატალური"
        " 오류 치명적오류 错误 致命错误",
        "PANIK PANICO ПАНИКА ПАНІКА პანიკა 손상 比致命错误还过分的错误",
    ),
}
"""Case-sensitive level names, keyed by the delimiter that must follow them in a text line."""
TRANSLATED_LEVELS = {
    name: level for names in TRANSLATED_LEVEL_NAMES.values() for name, level in names.items()
}
SYSLOG_PRIORITIES = (*[LogLevel.CRITICAL] * 3, LogLevel.ERROR, LogLevel.WARNING, *[LogLevel.QUIET] * 3)
"""Indexed by priority number, from emerg to debug."""
CALENDAR_WORDS = _split_words("jan feb mar apr may jun jul aug sep oct nov dec mon tue wed thu fri sat sun")

MAX_HEADER_LENGTH = 240
"""The number of leading characters searched for a level or a timestamp."""

ERROR_WORDS = _split_words(
    "error errors fail fails failed failing failure failures fatal panic panicked exception critical"
    " denied refused unreachable segfault corrupt corrupted corruption crash crashed aborted deadlock"
    " traceback unable cannot"
)
_ERROR_PHRASES = (
    *("timed out", "out of memory", "no space left", "core dumped", "segmentation fault"),
    *("could not", "couldn't", "can't", "oom-killer", "oom-kill", "read-only file system"),
    *("faulted", "degraded", "unreadable", "uncorrectable", "is down", "no server available"),
    *("uncaught", "unhandled", "stack overflow"),
)
ERROR_STEMS = (
    *sorted(ERROR_WORDS),
    *("timed", "memory", r"\bspace", "dumped", "segmentation", "could", r"\bcan\b", r"\boom", r"\bonly"),
    *("faulted", "degraded", "unreadable", "uncorrectable", r"\bdown", r"\bavailable"),
    *("uncaught", "unhandled", "overflow", "warning", "deprecated"),
)
"""Every line that `infer_level` rates above QUIET contains one of these within a word."""
# The word boundary is checked after matching: a pattern that starts with literals is much faster.
_ERROR_KEYWORD = re.compile(rf"(?:{'|'.join(sorted((*ERROR_WORDS, *_ERROR_PHRASES)))})(?![\w/-]|\.\w)")
_CLASS_NAME = re.compile(
    r"(?<![\w/.-])(?:[\w$]{1,60}\.){0,12}[A-Z]\w{0,60}(?:Error|Exception)(?![\w/-]|\.\w)"
)
_INSIDE_NAME = re.compile(r"(?<=[\w/.-])")
_WARNING = re.compile(r"(?<![\w/.-])(?:warning|deprecated|[a-z]{1,40}warning(?=:))(?![\w/-]|\.\w)", re.I)
_NEGATION_BEFORE = re.compile(
    r"(?:(?<![\w.:=/-])(?:0|no|zero|without|not)(?: any| longer| known(?: data)?)? |[?&]\w+=)$", re.I
)
# A row of a report: "Failed requests:   0", "RX errors 0", "Error summary: no errors found".
_ZERO_COUNT = re.compile(
    r"(?:(?<=s):?| [a-z]{2,20}[^\Wsu]s:| summary:)[ \t]++(?:0(?=$|,| \(|  )|no (?:\w+ ){0,2}errors\b)", re.I
)
_NEGATION_AFTER = re.compile(
    r"""["']? ?(?:count)?[=:] ?(?:(?:0|null|nil|<nil>|none|false)(?![\w.]\w)(?!\w)|""|'')"""
    r"|(?<=errors)=(?:remount|continue|panic|ignore|replace|strict)"  # a mount or codec option
    rf"|(?<=panic)=-?\d|{_ZERO_COUNT.pattern}",
    re.I,
)

_FIELD = re.compile(r"[\[\]]|(?<![\w@$-])(?:[^\W\d_]++(?![\w@$]|-[^\W\d])|[IWEF](?=\d{4}(?:\d{4})? \d\d:))")
_PARENTHESIZED_LETTER = re.compile(r"\((?:[NIWE]\) |C\) \d+[-/:.]\d\d[-/:.])")  # not a copyright notice
_LEVEL_KEY = re.compile(r"""(?:level|lvl|severity)["']?(?:=|: ?)["']?$""", re.I)
_FACILITY = re.compile(r"\b(?:kern|user|daemon|auth|authpriv|cron|mail|syslog|local\d)\.$")
_PRONOUN = re.compile(r" (?:am|can|cannot|could|did|do|don|have|had|was|will|got|think|failed)\b")
_PROSE_WORDS = ERROR_WORDS | _split_words("a an the to for of in on is was not no with")
_AMBIGUOUS_LEVEL_NAMES = _split_words("trace fine note log system success fail alert emergency verbose")
_PROSE_PREFIX_WORDS = _split_words(
    "user account customer payment order client device file system version status more get getting fetch"
    " fetching read reading load loading update updating send sending drive disk volume plan step type"
)
_SEPARATORS = "|,;\t"
_MAX_WORDS_BEFORE_LEVEL = 3


class ExplicitLevel(NamedTuple):
    level: LogLevel
    end: int
    is_certain: bool
    """False for a word that could also begin a sentence."""


def find_explicit_level(text: str, limit: int = MAX_HEADER_LENGTH) -> ExplicitLevel | None:
    """Return the level in the leading fields of `text`, which end where prose begins."""
    word_count = depth = 0
    for field in _FIELD.finditer(text, 0, limit):
        name = field[0]
        if name in "[]":
            depth = depth + 1 if name == "[" else max(depth - 1, 0)
            continue
        start, end = field.span()
        lower = name.lower()
        before, after = text[start - 1 : start] or " ", text[end : end + 2]
        if len(name) == 1:
            if name in LEVEL_LETTERS and _is_level_letter(text, before, end, word_count, depth):
                return ExplicitLevel(LEVEL_LETTERS[name], end, True)
        elif name in TRANSLATED_LEVELS:
            if _has_level_delimiter(name, text, end):
                return ExplicitLevel(TRANSLATED_LEVELS[name], end, True)
        elif lower in LEVEL_NAMES:
            # PostgreSQL, sshd and git write "fatal:" when only one session has ended.
            level = LogLevel.ERROR if lower + after[:1] == "fatal:" else LEVEL_NAMES[lower]
            if _is_delimited_field(text, start, end, depth):
                return ExplicitLevel(level, end, True)
            is_bare = before == " " and after[:1] in " :" and not (depth or lower in _AMBIGUOUS_LEVEL_NAMES)
            is_bare = is_bare and not _ZERO_COUNT.match(text, end)
            if is_bare and (not word_count or lower == "warn" or _is_after_fields(text, start, end)):
                return ExplicitLevel(level, end, False)
        if depth or before != " " or lower in CALENDAR_WORDS:
            continue
        word_count += after[:1] == " " and not name.isupper()
        is_prose = lower in _PROSE_WORDS and after[:1] in " :" and name != "A"
        if is_prose or word_count > _MAX_WORDS_BEFORE_LEVEL:
            break
    return None


def _has_level_delimiter(name: str, text: str, end: int) -> bool:
    rows = TRANSLATED_LEVEL_NAMES.items()
    return any(name in names and delimiter.match(text, end) for delimiter, names in rows)


def _is_delimited_field(text: str, start: int, end: int, depth: int) -> bool:
    """Return whether capitals, brackets, separators or a key mark `text[start:end]` as a field."""
    name, before, after = text[start:end], text[start - 1 : start] or " ", text[end : end + 1] or " "
    if _LEVEL_KEY.search(text, max(start - 14, 0), start):
        return True
    if before in "/=\\" or after in "=.":
        return False
    if name.lower() in ("system", "success", "log"):  # also the names of accounts, results and loggers
        is_padded_column = text.endswith("  LOG", 0, end)
        return text[start - 1 : end + 1] == "[System]" or name + after == "LOG:" or is_padded_column
    if name.isupper():
        return True
    if before == ".":
        return bool(_FACILITY.search(text, max(start - 10, 0), start))
    left, right = text[:start].rstrip(' "')[-1:], text[end:].lstrip(' "')[:1]
    if left + right in ("[]", "<>", "()") or (depth and before + after == ":]"):
        return True
    is_delimited = (not left or left in _SEPARATORS) and (right in _SEPARATORS or text[end : end + 2] == "  ")
    return is_delimited or text[max(start - 2, 0) : start] + text[end : end + 2] == "-  -"


def _is_after_fields(text: str, start: int, end: int) -> bool:
    """Return whether the words before a level are fields, as in `10:00:00 nas info` but not `user info`."""
    before = text[:start].split()
    among_fields = any(character.isdigit() for character in text[:start] + text[end : end + 2])
    return among_fields and text[end : end + 1] == " " and before[-1].lower() not in _PROSE_PREFIX_WORDS


def _is_level_letter(text: str, before: str, end: int, word_count: int, depth: int) -> bool:
    after = text[end : end + 1]
    if before + after in ("[]", "<>") or after.isdigit() or (depth and before + after == " ]"):
        return True
    if before == "(":
        return end == 2 and bool(_PARENTHESIZED_LETTER.match(text))
    if before in _SEPARATORS:
        return after in _SEPARATORS
    if before not in " [" or (depth and before != "["):
        return False
    if after == "/":  # logcat's "E/Tag", but not "I/O" or "N/A"
        return not word_count and text[end + 1 : end + 3].isalpha()
    if after in "!:,":
        return not word_count and text[end + 1 : end + 2] == " "
    is_level_position = not word_count or _is_after_fields(text, end - 1, end)
    return after in " \t" and is_level_position and not _PRONOUN.match(text, end)


def infer_level(text: str) -> LogLevel:
    """Infer a level from keywords. `0 errors`, `error=null` and `/error.png` do not count."""
    lower = text.lower()
    class_names = _CLASS_NAME.finditer(text) if "Error" in text or "Exception" in text else ()
    for match in chain(_ERROR_KEYWORD.finditer(lower), class_names):
        line, (start, end) = match.string, match.span()
        is_negated = _NEGATION_BEFORE.search(line, max(start - 20, 0), start)
        if not (is_negated or _NEGATION_AFTER.match(line, end) or _INSIDE_NAME.match(line, start)):
            return LogLevel.ERROR
    has_warning = ("warning" in lower or "deprecated" in lower) and _WARNING.search(text)
    return LogLevel.WARNING if has_warning else LogLevel.QUIET
