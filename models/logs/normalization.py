"""Normalizes a record into a template: its words, with `*` in place of variable values."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from hashlib import blake2b

from ..common.base import Model
from ..common.masking import mask_secrets
from .levels import CALENDAR_WORDS, ERROR_WORDS, LEVEL_NAMES
from .prefilter import ZERO_DIGITS_TABLE
from .records import LogRecord

WILDCARD = "*"
MAX_TEMPLATE_WORDS = 48
_MAX_TEXT_LENGTH = 1500
_MAX_CACHE_ENTRIES = 4096

_NAME = r"[\w.@$\\-]++"
_KEPT_KEYS = "err|error|errno|exception|reason|cause|msg|message|event|op|action|service|component|unit|code"
_VALUE = r"""(?:"[^"]*"|'[^']*'|[^\s,;)\]}]*)"""
# In each pattern, the group `keep` is preserved and the rest of the match is a variable value.
_VALUE_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r'(?P<keep>)"(?:GET|HEAD|POST|PUT|PATCH|DELETE|OPTIONS) [^"]*"',
        r"(?P<keep>)(?<![\w+])[a-z][a-z0-9+]{1,15}://[^\s\"'<>]*[^\s\"'<>:,.]",
        r"""(?P<keep>)(?<![\w.])(?:(?:~|\.{1,2})?/|[a-z]:\\|\\\\)[^\s"'()\[\],;]*[^\s"'()\[\],;:]""",
        rf"""(?P<keep>(?<![\w.-])(?!(?:{_KEPT_KEYS})\b)[a-z_][\w.-]*+(?:=|": ?)(?![{{\[])){_VALUE}""",
        r"""(?P<keep>)(?<!\w)(?:"[^\s"]*"|['`\u2018][^\s'`]*['`\u2019])(?![\w:])""",
        r"(?P<keep>\b(?:(?:for|of|by|from|to|as|invalid|illegal|unknown|such) (?:user|account|customer)"
        rf"|user ?name|user(?=:)):? +)(?!from ){_NAME}",
        rf"(?P<keep>\b(?:user|account) )(?!not |is |was |has ){_NAME}"
        r"(?= (?:from|at|on|in|not|is|was|has|does|cannot|could|failed to|with)\b| ?[:,(]|$)",
        r"(?P<keep>\b(?:password|publickey|log[io]n|auth\w*|denied)(?: \w+){0,2} for )"
        rf"(?!(?:invalid |illegal )?user ){_NAME}",
        rf"(?P<keep>\bfor ){_NAME}(?= from \d)",
        r"(?P<keep>)(?<![\w:])[0-9a-f]{0,4}(?::[0-9a-f]{0,4}){3,7}(?![\w:])",
    )
]
_KEPT_VALUE = re.compile(rf'\b({_KEPT_KEYS})(?:=|": ?)"([^"]*)"', re.IGNORECASE)
# A number next to a colon keeps its length, which decides whether it is part of an IPv6 address.
_NUMBER_OR_ID = re.compile(rb"[0a-f]{8,}|0(?<![0:]0)0++(?!:)")
_STATUS = re.compile(r"^HTTP \d{3}$|\b(?:HTTP|[Ss]tatus(?:[ _][Cc]ode)?)[ =:]{1,2}[45]\d\d\b")
_TOKEN = re.compile(r"\*|[\w$]++(?:[-.@/\\+']{1,2}[\w$]++)*+(?:=|\()?")
_DIGITS = re.compile(r"\d+")
_HEX = re.compile(r"[a-f]{6,}|[A-F]{6,}")
_CAMEL_CASE_WORD = re.compile(r"[A-Z]+[a-z]*|[a-z]+")
_SYSTEMD_UNIT = re.compile(r"([\w.\\-]+?)(@.*)?\.(service|mount|timer|socket|swap|scope)")
_NAMED_UNIT_SUFFIX = re.compile(r"\.(?:service|mount|timer|socket|swap)")
_CODE_NAME = re.compile(r"(?:[\w$]+[.\\])+([A-Z]+[a-z][A-Za-z$]*)|(?:com|org)(?:\.[A-Za-z_-]+){2,}")
_UNIT_OF_MEASURE = re.compile("ns|us|ms|s|secs?|seconds?|min|bytes|b|[kmg]i?b")
_template_cache: dict[bytes, str] = {}
MIN_VARIANTS = 6
"""The number of distinct words at one index that makes it a variable."""
_MIN_WORDS, _MAX_RECENT_MESSAGES, _MAX_TEMPLATES = 4, 200, 500
# Error codes, exception classes and units distinguish problems, so they never become variables.
_SIGNIFICANT_TOKEN = re.compile(r"[A-Z_]{3,}|.*(?:Error|Exception)|.*\.\w+|\dxx|\|")


def normalize_record(record: LogRecord) -> str:
    """Return the template of `record`: its program, message, root cause and raising function."""
    head, root_cause = record.head, record.root_cause
    parts = (
        _DIGITS.sub("", head.source),
        normalize_message(head.message),
        normalize_message(root_cause.cause) if root_cause.cause and root_cause.cause != head.message else "",
        _DIGITS.sub("", root_cause.function[:80]),
    )
    return " | ".join(filter(None, parts)) or WILDCARD


def compute_pattern_id(template: str, is_alerting: bool) -> str:
    """Hash `template` and `is_alerting`, so that a warning and an error are different patterns."""
    return blake2b(f"{is_alerting} {template}".encode(errors="replace"), digest_size=6).hexdigest()


def normalize_message(text: str) -> str:
    # Masking is slow, and most records differ from an earlier one only in their digits.
    zeroed = text[:_MAX_TEXT_LENGTH].encode(errors="replace").translate(ZERO_DIGITS_TABLE)
    key = _NUMBER_OR_ID.sub(b"0", zeroed)
    if (template := _template_cache.get(key)) is None:
        if len(_template_cache) >= _MAX_CACHE_ENTRIES:
            _template_cache.clear()
        template = _replace_variables(mask_secrets(text[: 2 * _MAX_TEXT_LENGTH])[:_MAX_TEXT_LENGTH])
        if not _NAMED_UNIT_SUFFIX.search(template):  # a unit's name depends on digits that `key` omits
            _template_cache[key] = template
    if status := _STATUS.search(text, 0, _MAX_TEXT_LENGTH):
        # Access log errors differ only by status. For other logs, the status class is enough.
        return text if status[0] == text else f"{template} {status[0][-3]}xx"
    return template


def _replace_variables(text: str) -> str:
    text = _KEPT_VALUE.sub(r"\1 \2", text)
    for pattern in _VALUE_PATTERNS:
        text = pattern.sub(rf"\g<keep> {WILDCARD} ", text)
    words: list[str] = []
    for token in _TOKEN.findall(text):
        word = _normalize_token(token)
        after_value = not words or words[-1] == WILDCARD
        if not after_value or (word != WILDCARD and not _UNIT_OF_MEASURE.fullmatch(word.lower())):
            words.append(word)
    return " ".join(words[:MAX_TEMPLATE_WORDS]).removesuffix(f" {WILDCARD}")


def _normalize_token(token: str) -> str:
    if token[-1] == "=":
        return _DIGITS.sub("", token[:-1])[:40] or WILDCARD
    is_call, token = token[-1] == "(", token.removesuffix("(")
    if len(token) > 120 or token.lower() in CALENDAR_WORDS:
        return WILDCARD
    if not token.isascii() and token.isalnum():  # some scripts put no spaces around a number
        return _DIGITS.sub("", token) or WILDCARD
    if unit := _SYSTEMD_UNIT.fullmatch(token):
        name = WILDCARD if re.search(r"\d{3}|[0-9a-f]{8}", unit[1]) or unit[3] == "scope" else unit[1]
        return f"{name}.{unit[3]}"
    if name := _CODE_NAME.fullmatch(token):
        return name[1] or token
    if _DIGITS.search(token) or _HEX.fullmatch(token) or "@" in token or token.count("/") > 1:
        return WILDCARD
    if "." in token and not is_call:  # a host or a file
        return WILDCARD
    has_capitals = len(token) >= 8 and not token.islower()
    return WILDCARD if has_capitals and len(_CAMEL_CASE_WORD.findall(token)) * 3 > len(token) else token


class TemplateMiner(Model):
    """Learns variables that no rule detects, such as bare user names, from messages differing in one word."""

    recent: tuple[str, ...] = ()
    """The latest normalized messages that match no template."""
    templates: tuple[str, ...] = ()

    def update_templates(self, messages: Collection[str]) -> tuple[TemplateMiner, dict[str, str]]:
        """Return the miner after learning from `messages`, and the template of each message that has one."""
        templates = dict.fromkeys(self.templates)
        recent = dict.fromkeys(self.recent)
        unseen = [text for text in messages if text not in recent and not _find_template(text, templates)]
        if unseen:
            recent |= dict.fromkeys(unseen)
            counts = Counter(template for text in recent for template in _iter_candidate_templates(text))
            learned = dict.fromkeys(template for template, count in counts.items() if count >= MIN_VARIANTS)
            templates |= learned
            recent = [text for text in recent if not _find_template(text, learned)]
        miner = TemplateMiner(
            recent=tuple(recent)[-_MAX_RECENT_MESSAGES:], templates=tuple(templates)[-_MAX_TEMPLATES:]
        )
        return miner, _match_templates(messages, templates)

    def match_templates(self, messages: Iterable[str]) -> dict[str, str]:
        """Return the learned template of each message that has one."""
        return _match_templates(messages, set(self.templates))

    def has_variant(self, message: str, names: Collection[str]) -> bool:
        """Return whether a recent message differs from `message` only in a word that is one of `names`."""
        words = _split_without_level(message)
        return any(
            other != words and (other[:index], other[index + 1 :]) == (words[:index], words[index + 1 :])
            for index, word in enumerate(words)
            if word.lower() in names
            for other in map(_split_without_level, self.recent)
            if len(other) == len(words)
        )


@lru_cache(2 * _MAX_RECENT_MESSAGES)
def _split_without_level(message: str) -> tuple[str, ...]:
    """Return the words of `message` without level names, which the parser leaves in a short message."""
    return tuple(word for word in message.split(" ") if not (word.isupper() and word.lower() in LEVEL_NAMES))


def _match_templates(messages: Iterable[str], templates: Collection[str]) -> dict[str, str]:
    return {text: matched for text in messages if (matched := _find_template(text, templates))}


def _find_template(message: str, templates: Collection[str]) -> str | None:
    candidates = _iter_candidate_templates(message) if templates else ()
    return next((candidate for candidate in candidates if candidate in templates), None)


def _iter_candidate_templates(message: str) -> Iterator[str]:
    words = message.split(" ")
    if len(words) - words.count(WILDCARD) - words.count("|") < _MIN_WORDS:
        return
    for index, word in enumerate(words):
        is_source_name = index == 0 and words[1] == "|"
        is_significant = word.lower() in ERROR_WORDS or _SIGNIFICANT_TOKEN.fullmatch(word)
        if word != WILDCARD and not is_source_name and not is_significant:
            # The form that `normalize_message` would produce if it treated the word as a variable.
            before, after = words[:index], words[index + 1 :]
            between = [WILDCARD] if before and after and WILDCARD not in (before[-1], after[0]) else []
            yield " ".join(before + between + after)
