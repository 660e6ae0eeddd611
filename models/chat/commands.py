"""Parses chat commands. Any other text is a question for the LLM."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from enum import StrEnum

from ..common.base import Model
from ..common.times import parse_duration

MAX_COMMAND_LENGTH = 2200
_MAX_NAME_WORDS, _MAX_DURATION_WORDS = 50, 7


class Verb(StrEnum):
    STATUS = "status"
    WHY = "why"
    COST = "cost"
    HELP = "help"
    ACK = "ack"
    SNOOZE = "snooze"
    MUTE = "mute"
    UNMUTE = "unmute"
    PAUSE = "pause"
    RESUME = "resume"
    RUN = "run"
    USEFUL = "useful"
    NOISE = "noise"
    NAG_ADD = "nag add"
    NAG_LIST = "nag list"
    NAG_DONE = "nag done"
    NAG_SNOOZE = "nag snooze"
    RESET = "breaker reset"
    CONFIRM = "confirm"
    CANCEL = "cancel"
    APPROVE = "approve"
    """Only the button of an action produces it. No text is parsed to it."""

    @property
    def is_read_only(self) -> bool:
        return self in (Verb.STATUS, Verb.WHY, Verb.COST, Verb.HELP, Verb.NAG_LIST)

    @property
    def is_nag_command(self) -> bool:
        return self.startswith("nag ")


class ChatCommand(Model):
    verb: Verb
    name: str = ""
    """The canonical spelling, if the name is known."""
    arguments: str = ""
    """A note, a duration, words from a log record, or the text after a two-word verb."""
    is_exact: bool = True
    """False if the text may be addressed to a person, for example because `name` is unknown."""
    target_id: str = ""
    """The target of the pressed button."""

    def to_text(self) -> str:
        """Return the command in its canonical spelling."""
        arguments = f"for {self.arguments}" if self.verb is Verb.PAUSE and self.arguments else self.arguments
        return " ".join(filter(None, (self.verb, self.name, arguments)))


_ALIASES = {"acknowledge": Verb.ACK, "acknowledged": Verb.ACK, "acked": Verb.ACK, "costs": Verb.COST}
_BUTTON_VERBS = (Verb.CONFIRM, Verb.CANCEL, Verb.APPROVE)
_VERBS = {verb.value: verb for verb in Verb if verb not in (Verb.RUN, *_BUTTON_VERBS)} | _ALIASES
_BOT_PREFIX = re.compile(r"(?P<slash>/)?(?P<pulse>@?pulse(?:@\w+)?(?:[\s,:]+|$))?(?P<second>/)?", re.I)
_COURTESY_WORDS = re.compile(r"^(?:(?:please|pls|(?:can|could|would|will) you),? )+|,? (?:please|pls)$", re.I)
# Slack sends an emoji as its name.
_THANKS_EMOJI = r"[👍👌🙏][🏻-🏿]?|:(?:\+1|thumbsup|ok_hand|pray|skin-tone-\d):"
_THANKS = re.compile(rf",? (?:(?:thanks|thank you|thx|{_THANKS_EMOJI})[,.! ]*+){{1,4}}$", re.I)
_QUESTION_MARKS = "?\N{FULLWIDTH QUESTION MARK}"
_TRAILING_PUNCTUATION = f" .!…。\N{FULLWIDTH EXCLAMATION MARK}{_QUESTION_MARKS}"
_QUOTES = "\"'`“”„«»‘’‚"  # noqa: RUF001
_EMPHASIS = re.compile(r"^([*_]{1,2})(.+)\1$")
# Bidirectional marks and zero-width spaces, which pasted text often contains.
_INVISIBLE = re.compile(r"[\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")
_ON_OR_OFF = r"(?:back )?(?P<direction>on|off)"
_PAUSE_PATTERNS = [
    rf"(?:turn|switch|shut) {_ON_OR_OFF} (?P<name>.+?)(?: again)?",
    rf"(?:turn|switch|shut) (?P<name>.+?) {_ON_OR_OFF}(?: again)?",
    r"(?P<direction>pause|resume|unpause|disable|(?:re-?)?enable|stop|start)(?:@\w+)? "
    r"(?P<name>.+?)(?: again)?",
    rf"(?P<name>\S+) {_ON_OR_OFF}",
]
_RUN_PATTERN = re.compile(r"run(?:@\w+)? (?P<name>.+?)(?: now| again)?", re.I)
_RESET_PATTERN = r"(?:breaker(?:@\w+)? reset|reset (?:the )?breaker(?: of| for)?)(?: (?P<rest>.+))?"
# The flag is `is_exact`: "nag Bob by friday" and "done" may also be addressed to a person.
_PHRASE_PATTERNS = [
    (Verb.NAG_LIST, r"nags?(?:@\w+)? (?:list|ls)", True),
    (Verb.NAG_LIST, r"nags?(?:@\w+)?", False),
    (Verb.NAG_DONE, r"nag(?:@\w+)? done(?: (?P<rest>.+))?", True),
    (Verb.NAG_SNOOZE, r"nag(?:@\w+)? snooze(?: (?P<rest>.+))?", True),
    (Verb.NAG_ADD, r"nag(?:@\w+)? add(?: (?P<rest>.+))?", True),
    (Verb.NAG_ADD, r"(?:(?:nag|remind) me to|nag me about|nag) (?P<rest>.+)", False),
    (Verb.NAG_DONE, r"done(?: (?P<rest>#?[0-9]+))?", False),
    (Verb.RESET, _RESET_PATTERN, True),
]
_DATE_FIRST_REMINDER = re.compile(r"(?:remind|nag) me (?P<due>.+?) (?:to|about|that) (?P<text>.+)", re.I)
_PAUSE_WORDS = {"off", "pause", "disable", "stop"}
_ARTICLE = re.compile(r"^(?:the|my|our) ", re.I)
_PRONOUNS = {"it", "this", "that"}
_SMALL_TALK = re.compile(r"[\W_]*(?:(?:ok(?:ay)?|thanks?(?: you)?|thx|cheers|great|got it)[\W_]*){0,3}", re.I)
_EMOJI_CODE = re.compile(r":[\w+-]+:")


def parse_command(
    text: str,
    *,
    names: Collection[str],
    deployments: Collection[str],
    is_due_date: Callable[[str], bool] = lambda text: False,
) -> ChatCommand | None:
    """Return the command in `text`, or None. `names` are the checks and other valid subjects of `why`."""
    if len(text) > MAX_COMMAND_LENGTH or "\n" in text.strip():
        return None
    line = _EMPHASIS.sub(r"\2", " ".join(_INVISIBLE.sub("", text).strip().strip("`").split()))
    prefix = _BOT_PREFIX.match(line)
    assert prefix  # all its groups are optional
    has_slash = bool(prefix["slash"] or prefix["second"])
    unprefixed_text = _THANKS.sub("", line[prefix.end() :])
    stripped_text = unprefixed_text.rstrip(_TRAILING_PUNCTUATION)
    body, courtesy_count = _COURTESY_WORDS.subn("", stripped_text)
    # "heartbeat off?" is a question, but "could you turn off the heartbeat?" is a command.
    punctuation = unprefixed_text[len(stripped_text) :]
    is_question = any(mark in punctuation for mark in _QUESTION_MARKS) and not courtesy_count
    if not body:
        return ChatCommand(verb=Verb.HELP, is_exact=has_slash) if prefix["pulse"] else None
    if not is_question and (command := _parse_deployment_command(body, deployments)):
        return command
    if not is_question and (match := _DATE_FIRST_REMINDER.fullmatch(body)) and is_due_date(match["due"]):
        arguments = f"{match['text']} --due {match['due']}"
        return ChatCommand(verb=Verb.NAG_ADD, arguments=arguments, is_exact=has_slash)
    for verb, pattern, is_exact in _PHRASE_PATTERNS:
        if (phrase := re.fullmatch(pattern, body, re.I)) and (verb.is_read_only or not is_question):
            arguments = phrase.groupdict().get("rest") or ""
            return ChatCommand(verb=verb, arguments=arguments, is_exact=is_exact or has_slash)
    word, _, arguments = body.partition(" ")
    verb = _VERBS.get(word.partition("@")[0].rstrip(",:").lower())
    command = _parse_arguments(verb, arguments, [*names, *deployments], is_question) if verb else None
    if command or not has_slash:
        return command
    if (verb is Verb.PAUSE or verb is Verb.RESUME) and not is_question:
        return ChatCommand(verb=verb, name=arguments, is_exact=False)
    # Telegram opens each chat with /start. Text after /pulse is a question, and a path is not a command.
    return ChatCommand(verb=Verb.HELP, is_exact=False) if word.isalpha() and not arguments else None


def is_small_talk(text: str) -> bool:
    """Return whether `text` is only thanks, an emoji or empty, and so needs no LLM call."""
    is_question = any(mark in text for mark in _QUESTION_MARKS)
    return len(text) < 100 and not is_question and bool(_SMALL_TALK.fullmatch(_EMOJI_CODE.sub("", text)))


def strip_quotes(text: str) -> str:
    """Strip straight quotes, and the locale-specific quotes that phone keyboards substitute for them."""
    return text.strip(_QUOTES + " ")


def _parse_deployment_command(body: str, deployments: Collection[str]) -> ChatCommand | None:
    if command := _parse_run_command(body, deployments) or _parse_pause_command(body, deployments):
        return command
    words = body.split(" ")
    for index in range(max(len(words) - _MAX_DURATION_WORDS, 1), len(words)):
        suffix = " ".join(words[index:])
        # A number without a unit is kept, so that the command's error asks for the unit.
        number = re.fullmatch(r"(?:(?:--)?for )?([0-9]+(?:\.[0-9]+)?)", suffix, re.I)
        if (duration := number[1] if number else _extract_duration(suffix)) and duration != "off":
            command = _parse_pause_command(" ".join(words[:index]), deployments)
            is_pause = command and command.verb is Verb.PAUSE
            return command.model_copy(update={"arguments": duration}) if command and is_pause else None
    return None


def _parse_run_command(body: str, deployments: Collection[str]) -> ChatCommand | None:
    if not (match := _RUN_PATTERN.fullmatch(body)):
        return None
    raw_name = _ARTICLE.sub("", match["name"])
    if name := _build_name_matcher(deployments)(raw_name):
        return ChatCommand(verb=Verb.RUN, name=name)
    if " " in raw_name or raw_name.lower() in _PRONOUNS:
        return None
    return ChatCommand(verb=Verb.RUN, name=raw_name, is_exact=False)


def _parse_pause_command(body: str, deployments: Collection[str]) -> ChatCommand | None:
    for pattern in _PAUSE_PATTERNS:
        if not (match := re.fullmatch(pattern, body, re.I)):
            continue
        direction, raw_name = match["direction"].lower(), _ARTICLE.sub("", match["name"])
        verb = Verb.PAUSE if direction in _PAUSE_WORDS else Verb.RESUME
        match_name = _build_name_matcher(deployments)
        if name := match_name(raw_name) or match_name(raw_name.lower().removesuffix("s")):
            return ChatCommand(verb=verb, name=name)
        if direction in (Verb.PAUSE, Verb.RESUME) and " " not in raw_name:
            return ChatCommand(verb=verb, name=raw_name, is_exact=False)
    return None


def _parse_arguments(verb: Verb, arguments: str, names: list[str], is_question: bool) -> ChatCommand | None:
    if not arguments or arguments.lower() in _PRONOUNS:
        # A bare "useful" outside Pulse's threads is most likely addressed to a person.
        is_exact = verb not in (Verb.USEFUL, Verb.NOISE)
        return None if is_question and not verb.is_read_only else ChatCommand(verb=verb, is_exact=is_exact)
    name, remainder = _split_leading_name(arguments, names)
    may_be_typo = not is_question and " " not in arguments
    if verb in (Verb.WHY, Verb.STATUS):
        if name and not remainder:
            return ChatCommand(verb=Verb.WHY, name=name)
        return ChatCommand(verb=Verb.WHY, name=arguments, is_exact=False) if may_be_typo else None
    if is_question:
        return None
    if verb is Verb.SNOOZE:
        return _parse_snooze(name, remainder, arguments, names)
    if verb in (Verb.USEFUL, Verb.NOISE):
        return ChatCommand(verb=verb, name=name) if name and not remainder else None
    if verb in (Verb.ACK, Verb.MUTE, Verb.UNMUTE):
        return ChatCommand(verb=verb, name=name, arguments=strip_quotes(remainder), is_exact=bool(name))
    return None


def _parse_snooze(name: str, remainder: str, arguments: str, names: Collection[str]) -> ChatCommand | None:
    if name and (duration := _extract_duration(remainder)) is not None:
        return ChatCommand(verb=Verb.SNOOZE, name=name, arguments=duration)
    if duration := _extract_duration(arguments):
        return ChatCommand(verb=Verb.SNOOZE, arguments=duration)
    if name:
        # "web 2 hours" refers to `web`, even if a check `web-2` exists.
        shorter_name, rest = _split_leading_name(arguments, [other for other in names if other != name])
        if shorter_name and (duration := _extract_duration(rest)):
            return ChatCommand(verb=Verb.SNOOZE, name=shorter_name, arguments=duration)
        return ChatCommand(verb=Verb.SNOOZE, name=name, arguments=remainder, is_exact=False)
    first_word, _, remainder = arguments.partition(" ")
    if (duration := _extract_duration(remainder)) is None:
        return None
    return ChatCommand(verb=Verb.SNOOZE, name=first_word, arguments=duration, is_exact=False)


def _extract_duration(text: str) -> str | None:
    """Return `text` reduced to a duration, "off" or "", or None if it contains other words."""
    text = re.sub(r"^(?:(?:it|this|that) )?(?:(?:--)?for )?", "", text.lower())
    text = re.sub(r"^(?:an?|one) ", "1 ", text)
    if text in ("", "off"):
        return text
    with suppress(ValueError):
        parse_duration(text)
        return text
    return None


def _split_leading_name(text: str, names: Collection[str]) -> tuple[str, str]:
    """Split `text` into its longest leading name or incident number, and the remainder."""
    match_name = _build_name_matcher(names)
    for words in (text.split(" "), _ARTICLE.sub("", text).split(" ")):
        for word_count in range(min(len(words), _MAX_NAME_WORDS), 0, -1):
            if name := match_name(" ".join(words[:word_count])):
                return name, " ".join(words[word_count:])
    first_word, _, remainder = text.partition(" ")
    # The 2 in "snooze 2 hours" is not an incident number.
    is_number = re.fullmatch(r"#?[0-9]+", first_word) and _extract_duration(text) is None
    return (first_word, remainder) if is_number else ("", text)


def _build_name_matcher(names: Collection[str]) -> Callable[[str], str | None]:
    index = {_normalize_name(name): name for name in names}
    return lambda raw_name: raw_name if raw_name in names else index.get(_normalize_name(raw_name))


def _normalize_name(name: str) -> str:
    return re.sub(r"[-_ ]+", " ", name.strip(_QUOTES + ",:")).casefold()
