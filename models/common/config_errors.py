"""Formats pydantic validation errors as messages that name the key and suggest a correction."""

import re
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from .base import PulseError
from .masking import mask_secrets

MAX_PROBLEMS_SHOWN = 10

# Key names from other monitoring tools, which fuzzy matching would not find.
_KEY_SYNONYMS = {
    **dict.fromkeys(("interval", "interval_seconds", "period", "frequency"), "every"),
    "kind": "type",
    "file": "path",
    "cmd": "command",
    "tz": "timezone",
    "level": "severity",
    "budget": "monthly_budget_usd",
    "from": "start",
    **dict.fromkeys(("to", "until"), "end"),
    "condition": "when",
}
# TOML assigns a key to the preceding table, so these are misplaced when appended to the file.
_TOP_LEVEL_KEYS = re.compile(
    "timezone|database_url|default_channel|watchdog_url|quiet_hours|vault|python|keep"
)


class ConfigError(PulseError):
    def __init__(self, *problems: str, file: str = "pulse.toml") -> None:
        self.problems = problems
        lines = [f"{file}: {mask_secrets(problem)}" for problem in problems[:MAX_PROBLEMS_SHOWN]]
        if omitted_count := len(problems) - len(lines):
            lines.append(f"and {omitted_count} more")
        super().__init__("\n".join(lines))


def format_suggestion(word: str, known: Iterable[str]) -> str:
    """Return a message suffix with the closest match to `word` in `known`, or else the valid choices."""
    choices = {choice.lower(): choice for choice in known}
    word = word.lower()
    synonym = _KEY_SYNONYMS.get(word, "")
    if matches := [synonym] if synonym in choices else get_close_matches(word, choices, n=1):
        return f"; did you mean {choices[matches[0]]!r}?"
    return f"; choose from {', '.join(sorted(choices.values()))}" if 0 < len(choices) <= 30 else ""


def format_unknown_name(noun: str, name: str, known: Iterable[str]) -> str:
    """Return a message such as `unknown check 'dsik'; did you mean 'disk'?`."""
    return f"unknown {noun} {name!r}{format_suggestion(name, known)}"


def validate_table[M: BaseModel](
    model: type[M], table: Mapping[str, Any], *key_path: str, extra_keys: Iterable[str] = ()
) -> M:
    """Build `model` from the table at `key_path`. `extra_keys` are valid keys that the caller removed."""
    # Blocks ignore unknown keys, so the outermost table is checked here for every model.
    known_keys = [*_list_keys(model), *extra_keys]
    problems = [_format_unknown_key((*key_path, key), known_keys) for key in table if key not in known_keys]
    try:
        instance = model.model_validate({key: value for key, value in table.items() if key in known_keys})
    except ValidationError as error:
        problems += [_format_error(details, model, key_path) for details in error.errors()]
        raise ConfigError(*problems) from None
    if problems:
        raise ConfigError(*problems)
    return instance


def _format_error(error: ErrorDetails, model: type[BaseModel], key_path: Sequence[str]) -> str:
    path = (*key_path, *(str(part) for part in error["loc"] if "[" not in str(part)))
    if error["type"] == "extra_forbidden":
        return _format_unknown_key(path, _list_keys(_find_nested_model(model, error["loc"][:-1])))
    if error["type"] == "missing":
        reason = "this key is required"
    elif error["type"] == "value_error":
        reason = error["msg"].removeprefix("Value error, ")
    elif error["type"] in ("dict_type", "model_type"):
        reason = f"this should be a table, like [{'.'.join(path)}]"
    else:
        expected = error.get("ctx", {}).get("expected", "")
        reason = error["msg"].replace("Input should", "this should")
        if "<" in expected:  # pydantic prints the members of an enum by their repr
            reason = "this should be one of " + ", ".join(expected.split("'")[1::2])
    return f"{'.'.join(path)}: {reason}" if path else reason


def _format_unknown_key(path: Sequence[str], known: Iterable[str]) -> str:
    if len(path) > 1 and _TOP_LEVEL_KEYS.fullmatch(path[-1]):
        return f"{'.'.join(path)}: unknown key here; move it to the top of pulse.toml, above the first table"
    return f"{'.'.join(path)}: unknown key{format_suggestion(path[-1], known)}"


def _list_keys(model: type[BaseModel] | None) -> list[str]:
    return [field.alias or name for name, field in model.model_fields.items()] if model else []


def _find_nested_model(annotation: Any, path: Sequence[str | int]) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        if not path:
            return annotation
        field = annotation.model_fields.get(str(path[0]))
        return field and _find_nested_model(field.annotation, path[1:])
    rest = path[1:] if get_origin(annotation) in (dict, list, tuple) else path
    return next(filter(None, (_find_nested_model(inner, rest) for inner in get_args(annotation))), None)
