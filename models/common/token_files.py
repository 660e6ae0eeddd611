"""Tokens generated on first use and stored in the home directory with mode 0600."""

import secrets

from .base import PulseError
from .home import Home
from .masking import register_secret


def ensure_token(home: Home, name: str) -> str:
    file = home.path / name
    try:
        token = home.ensure_secret(name, secrets.token_hex(24))
    except OSError as error:
        raise PulseError(f"cannot access {file} ({error.strerror})") from None
    if not (token and token.isascii() and token.isprintable()):
        raise PulseError(f"{file} must contain one line of ASCII; delete it to generate a new token")
    register_secret(token)
    return token
