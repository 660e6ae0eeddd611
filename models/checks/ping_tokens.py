"""The credentials in ping URLs."""

import re
from hashlib import sha256
from typing import Annotated

from pydantic import AfterValidator, SecretStr

from ..common.masking import MIN_SECRET_LENGTH, register_secret

MAX_TOKEN_LENGTH = 200
_UUID = re.compile(r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}", re.IGNORECASE | re.ASCII)


def is_uuid(text: str) -> bool:
    return bool(_UUID.fullmatch(text))


def hash_token(token: str) -> bytes:
    """Return the key for looking up `token`, so that the lookup time reveals nothing about valid tokens."""
    return sha256((token.lower() if is_uuid(token) else token).encode(errors="replace")).digest()


def _validate_token(secret: SecretStr) -> SecretStr:
    token = secret.get_secret_value().strip()
    if not re.fullmatch(rf"[!-~]{{{MIN_SECRET_LENGTH},{MAX_TOKEN_LENGTH}}}", token):
        raise ValueError(
            f"this should be {MIN_SECRET_LENGTH} to {MAX_TOKEN_LENGTH} ASCII characters, without spaces"
        )
    register_secret(token)
    return SecretStr(token)


def _validate_slug(slug: str) -> str:
    if not re.fullmatch(r"[^\s/]{1,200}", slug := slug.strip().lower()):
        raise ValueError('expected 1 to 200 characters without spaces or slashes, like "db-backup"')
    return slug


PingToken = Annotated[SecretStr, AfterValidator(_validate_token)]
PingSlug = Annotated[str, AfterValidator(_validate_slug)]
