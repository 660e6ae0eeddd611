"""Masks secrets in stored paths. A short hash keeps masked names distinct."""

import hashlib
import os
import re

from ..common.masking import MASK, mask_secrets

# The extension stays visible, since modules match on it. A longer suffix may be the end of the secret.
_EXTENSION = r"(?:\.[A-Za-z][A-Za-z0-9]{0,3})?"
_MASKED_NAME = re.compile(rf".*{re.escape(MASK)}.*~(?P<digest>[0-9a-f]{{8}}){_EXTENSION}", re.DOTALL)
_TRAILING_EXTENSION = re.compile(rf"{_EXTENSION}\Z")


def mask_path(path: str) -> str:
    return "/".join(map(_mask_name, path.split("/"))) if _has_secret(path) else path


def to_signal_location(path: str) -> str:
    """Return the `location` that a signal of `path` has."""
    return mask_secrets(mask_path(path))


def hash_name(name: str) -> str:
    return hashlib.blake2s(os.fsencode(name), digest_size=4).hexdigest()


def extract_name_hash(name: str) -> str:
    """Return the hash of the original name, or "" if `name` is not masked."""
    return match["digest"] if (match := _MASKED_NAME.fullmatch(name)) else ""


def _mask_name(name: str) -> str:
    if not _has_secret(name) or extract_name_hash(name):
        return name
    extension = _TRAILING_EXTENSION.findall(name)[0]
    return f"{mask_secrets(name).removesuffix(extension)}~{hash_name(name)}{extension}"


def _has_secret(text: str) -> bool:
    return mask_secrets(text).count(MASK) > text.count(MASK)
