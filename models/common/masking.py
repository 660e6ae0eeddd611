"""Masks secrets in text. The `Masked` field types apply it during validation, so no caller can omit it."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Any, cast

from pydantic import AfterValidator
from pydantic_core import to_jsonable_python

from .escapes import DecodedText, decode_layers
from .secret_patterns import (
    AMBIGUOUS_NAME,
    ARGUMENT_SEPARATOR,
    OPAQUE_VALUE,
    SECRET_NAME,
    SECRET_PATTERNS,
    SecretPattern,
)

MASK = "***"
MIN_SECRET_LENGTH = 6
_MASKING_MARGIN = 4096
"""How far past a truncation point `mask_prefix` looks for the end of a secret."""
_MAX_PARTIAL_SECRET_LENGTH = 500

_ANSI_COLOR = re.compile(r"\x1b\[[\d;]*m")
_UNQUOTED_JSON_VALUE = re.compile(rf'(?<!\\)(?P<quote>\\*+")\s*+:\s*+{re.escape(MASK)}(?=\s*+[,}}])')
"""`quote` ends the key. It has backslashes if the object is itself inside a JSON string."""
_KEYWORDS = frozenset(keyword for pattern in SECRET_PATTERNS for keyword in pattern.keywords)
_SECRET_KEY = SecretPattern((), rf"(?:{SECRET_NAME}|cookie)$")
_AMBIGUOUS_KEY = SecretPattern((), rf"{AMBIGUOUS_NAME}$")
_OPAQUE_VALUE = SecretPattern((), OPAQUE_VALUE)
_known_secrets: tuple[str, ...] = ()


def register_secret(secret: str) -> None:
    """Mask every later occurrence of `secret`, in any context."""
    global _known_secrets
    if len(secret) >= MIN_SECRET_LENGTH and secret not in _known_secrets:
        _known_secrets = tuple(sorted((*_known_secrets, secret), key=len, reverse=True))


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_KEY.regex.search(name))


def is_secret_header(name: str, value: str) -> bool:
    """Masking the other values everywhere would hide common strings like `application/json` or `status`."""
    plain_names = r"accept(-encoding|-language)?|cache-control|content-type|host|origin|referer|user-agent"
    if re.fullmatch(plain_names, name, re.IGNORECASE):
        return False
    if re.search(r"auth|key|token|secret|pass|pw|cred|cookie|sess|sig|code|access|jwt|pin|otp", name, re.I):
        return True
    is_descriptive = re.search(
        r"(mode|env|environment|type|format|source|region|requested-with)$", name, re.I
    )
    word_pattern = r"[A-Za-z]{1,15}([_/-][A-Za-z\d]{1,10}){0,2}" if is_descriptive else r"[A-Z]?[a-z]{1,9}"
    return not re.fullmatch(rf"{word_pattern}|v?\d{{1,4}}([.-]\d{{1,2}}){{0,2}}", value)


def mask_secrets(text: str) -> str:
    # Short strings, such as names and paths, recur often.
    return (_mask_cached if len(text) <= 300 else _mask_uncached)(text, _known_secrets)


def mask_json_text(text: str) -> str:
    """Mask `text` for a caller that then parses JSON in it. `mask_secrets` also replaces a value's quotes."""
    return _UNQUOTED_JSON_VALUE.sub(rf"\g<quote>: \g<quote>{MASK}\g<quote>", mask_secrets(text))


def mask_prefix(text: str, length: int) -> str:
    """Mask `text` for a caller that keeps only its first `length` characters, in time linear in `length`."""
    if len(text) <= length + _MASKING_MARGIN:
        return mask_secrets(text)
    # Masking shortens the text, which can move the truncation point within `length`.
    return remove_partial_word(mask_secrets(text[: length + _MASKING_MARGIN])) + "…"


def remove_partial_word(text: str) -> str:
    """Remove the last word of `text`, which was truncated before masking: it may be part of a secret."""
    return text.removesuffix(re.split(r"[\s*]", text[-_MAX_PARTIAL_SECRET_LENGTH:])[-1])


def _mask_uncached(text: str, secrets: tuple[str, ...]) -> str:
    text = _ANSI_COLOR.sub("", text)  # a color code could separate a name from its value
    layers = decode_layers(text)
    for secret in secrets:
        if any(secret in layer.text for layer in layers):
            # It may be a prefix of a longer secret.
            layers = _mask_matches(layers, re.compile(rf"(?P<keep>){re.escape(secret)}[\w-]*"))
    folded = "\n".join(layer.text for layer in layers).casefold()
    keywords = set(filter(folded.__contains__, _KEYWORDS))
    for pattern in SECRET_PATTERNS:
        if not keywords.isdisjoint(pattern.keywords):
            layers = _mask_matches(layers, pattern.regex)
    text = layers[0].text
    # PostgreSQL rejects NUL, and encoders reject the lone surrogates of an undecodable file name.
    return text.replace("\0", "").encode(errors="replace").decode()


_mask_cached = lru_cache(2048)(_mask_uncached)


def _mask_matches(layers: list[DecodedText], regex: re.Pattern[str]) -> list[DecodedText]:
    """Mask the matches of `regex` in any of `layers` in the original text, and return its new layers."""
    spans = [
        (layer.get_original_index(match.end("keep")), layer.get_original_index(match.end()))
        for layer in layers
        for match in regex.finditer(layer.text)
        if match.end("keep") < match.end()
    ]
    if not spans:
        return layers
    text, index = layers[0].text, 0
    parts: list[str] = []
    for start, end in sorted(spans):
        if start >= index:
            parts += text[index:start], MASK
        index = max(index, end)
    return decode_layers("".join(parts) + text[index:])


def mask_data(data: Mapping[str, Any]) -> dict[str, Any]:
    """Return `data` as JSON values, masking secrets inside strings and values under secret key names."""

    def mask_value(value: object) -> object:
        if isinstance(value, str):
            return mask_secrets(value)
        if isinstance(value, list):
            return _mask_arguments([mask_value(item) for item in cast(list[object], value)])
        if isinstance(value, dict):
            entries = cast(dict[str, object], value)
            names = {"value": str(entries.get("name") or entries.get("key"))} if "value" in entries else {}
            return {
                mask_secrets(key): MASK if _is_secret_entry(names.get(key, key), item) else mask_value(item)
                for key, item in entries.items()
            }
        return value

    json_data = to_jsonable_python(data, fallback=str, bytes_mode="base64", inf_nan_mode="null")
    return cast(dict[str, Any], mask_value(json_data))


def _mask_arguments(items: list[object]) -> list[object]:
    """If `items` is a command's argument list, mask the values of its secret options."""
    arguments = [item for item in items if isinstance(item, str)]
    if len(items) < 2 or len(arguments) < len(items) or " " in arguments[0]:
        return items
    masked = mask_secrets(ARGUMENT_SEPARATOR.join(arguments)).split(ARGUMENT_SEPARATOR)
    if len(masked) != len(items):
        return items if len(masked) > len(items) else [*masked]
    # An argument can contain spaces, so the text after a mask is part of the secret.
    return [
        new if new == old else new.partition(MASK)[0] + MASK for new, old in zip(masked, items, strict=True)
    ]


def _is_secret_entry(key: str, value: object) -> bool:
    if isinstance(value, str) and _AMBIGUOUS_KEY.regex.search(key) and _OPAQUE_VALUE.regex.match(value):
        return True
    # A number under `tests_pass` or `next_token` is data that a condition may need.
    is_exempt = isinstance(value, bool) or (isinstance(value, int | float) and "password" not in key.lower())
    return bool(value) and not is_exempt and is_secret_name(key)


Masked = Annotated[str, AfterValidator(mask_secrets)]
MaskedData = Annotated[dict[str, Any], AfterValidator(mask_data)]
