"""Versions of configuration files, the masking of their content, and diffs."""

import re
from pathlib import PurePath
lazy from difflib import unified_diff

from ..changes import MAX_DETAIL_LENGTH
from ..common.base import Model
from ..common.masking import MASK, is_secret_name, mask_secrets
from ..common.secret_patterns import SECRET_NAME, SecretPattern
from ..common.text import format_count, truncate_text

MAX_FILE_BYTES = 128 * 1024
MAX_DIFF_LINES, MAX_DIFF_LINE_LENGTH = 40, 200

_SECRET_FILE_NAME = re.compile(
    r"passw|secret|credential|token|shadow|^id_|^userlist\b|(?:^|[._-])"
    r"(?:keys?|privkey|pem|p12|pfx|jks|keystore|keytab|gpg|psk|env|pass|pgpass|pwd|netrc|htdigest)(?:$|[._-])",
    re.IGNORECASE,
)
_SECRET_DIRECTORIES = {"private", "secrets", "credentials", "keys", ".ssh", ".gnupg"}
# Unlike in a log, a value extends to the end of its line, and includes triple-quoted and indented lines.
_SECRET_SETTING = SecretPattern(
    (),
    r"(?m:^)(?P<keep>(?P<indent>[ \t]*+)(?:[#;] ?|export )?"
    rf"""["']?[\w.-]{{0,60}}?(?:{SECRET_NAME}|passwords)["']?[ \t]*+[=:][ \t]*+)"""
    r"""(?:(?P<quote>"{3}|'{3})[\s\S]*?(?P=quote))?.*(?:\n(?P=indent)(?:[ \t]++\S|- ).*)*""",
)
# The name may be the argument of a directive that sets a variable, a header or a user's password.
_DIRECTIVE = re.compile(
    r"^([ \t#;]*+(?:(?:env|setenv|set|proxy_set_header|requestheader set|user \S++)[ \t]++\$?)?"
    r"([\w.-]+)[ \t]+)(?![ \t=:]).+",
    re.MULTILINE | re.IGNORECASE,
)
_HAPROXY_LOGIN = re.compile(r"(\bstats auth [^\s:]++:)\S+")
_UPSTREAM_DIRECTIVE = re.compile(r"(?:proxy|fastcgi|uwsgi|scgi|grpc|memcached)_?pass", re.IGNORECASE)


class ConfigFileVersion(Model):
    stat: tuple[int, int, int, int]
    """The size, mtime, ctime and inode. The file is read only if they differ."""
    permissions: str
    digest: str = ""
    """A keyed hash, so that the database does not allow guessing a masked value. Empty if not read."""

    def has_same_content(self, other: ConfigFileVersion) -> bool:
        return (
            self.digest == other.digest if self.digest and other.digest else self.stat[:2] == other.stat[:2]
        )


class GlobSnapshot(Model):
    """The files that one entry of `config_files` matches."""

    key_id: str
    """Identifies the key of the digests."""
    files: dict[str, ConfigFileVersion]
    """By masked path."""
    is_complete: bool = True
    """False if a directory was unreadable, or too many files match."""


def is_secret_file(path: PurePath) -> bool:
    return bool(_SECRET_FILE_NAME.search(path.name)) or not _SECRET_DIRECTORIES.isdisjoint(path.parent.parts)


def mask_content(content: bytes) -> str | None:
    """Return the masked text, or None if `content` is binary, a private key, or maybe a bare password."""
    if b"\0" in content or b"PRIVATE KEY" in content or len(content.split()) == 1:
        return None

    def mask_directive(match: re.Match[str]) -> str:
        is_secret = is_secret_name(match[2]) and not _UPSTREAM_DIRECTIVE.fullmatch(match[2])
        return match[1] + MASK if is_secret else match[0]

    text = _SECRET_SETTING.regex.sub(rf"\g<keep>{MASK}", content.decode(errors="replace"))
    return _DIRECTIVE.sub(mask_directive, mask_secrets(_HAPROXY_LOGIN.sub(rf"\1{MASK}", text)))


def describe_edit(old: str, new: str, context_lines: int = 1) -> tuple[str, str]:
    """Return a one-line excerpt and a bounded diff of two masked texts. Both are "" if no line differs."""
    diff = list(unified_diff(old.splitlines(), new.splitlines(), n=context_lines, lineterm=""))[2:]
    lines: list[str] = []
    length = 0
    for line in diff[:MAX_DIFF_LINES]:
        line = truncate_text(line, MAX_DIFF_LINE_LENGTH)
        length += len(line) + 1
        if length > MAX_DETAIL_LENGTH - 50:
            break
        lines.append(line)
    if omitted_count := len(diff) - len(lines):
        lines.append(f"… {format_count(omitted_count, 'more line')}")
    edits = [line for line in diff if line[0] in "+-" and line[1:].strip()]
    # Prefer an added line to a removed one, and a setting to a comment.
    first = min(edits, key=lambda line: (line[1:].lstrip().startswith("#"), line[0] == "-"), default="")
    return first and truncate_text(f"{first[0]} {first[1:].strip()}", MAX_DIFF_LINE_LENGTH), "\n".join(lines)
