"""Escapes untrusted text for Markdown."""

import re

from .masking import mask_secrets

MAX_FILE_NAME_BYTES = 100

# CommonMark syntax, plus that of Obsidian and its plugins: tags, math, comments, highlights, fields.
_SPECIAL_CHARACTERS = re.compile(
    r"[\\`*_\[\]<>|~#$]|&(?=#?\w+;)|(?<=%)%|(?<==)=|(?<=:):|:(?=//)|(?<=www)\.|^[-+=]", re.I
)
_ORDERED_LIST_MARKER = re.compile(r"^(\d+)([.)])(?=\s|$)")
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def to_single_line(text: str) -> str:
    """Replace line breaks, control characters and bidirectional overrides with spaces."""
    return " ".join(_CONTROL_CHARACTERS.sub(" ", text).split())


def format_inline(text: str) -> str:
    """Return `text` as one masked line that renders no image, tag, heading, list, HTML or labelled link."""
    return escape_markdown(mask_secrets(text))


def escape_markdown(text: str) -> str:
    """Escape `text` like `format_inline`, but skip masking, which is most of the cost."""
    return _ORDERED_LIST_MARKER.sub(r"\1\\\2", _SPECIAL_CHARACTERS.sub(r"\\\g<0>", to_single_line(text)))


def to_file_name(title: str) -> str:
    """Convert `title` to a file name that is valid on every platform and in a `[[link]]`."""
    cleaned = " ".join(re.sub(r'[\x00-\x1f\x7f/\\:*?"<>|#^\[\]]', " ", mask_secrets(title)).split())
    return cleaned.encode()[:MAX_FILE_NAME_BYTES].decode(errors="ignore").strip(". ") or "untitled"


def format_code_block(text: str) -> str:
    """Wrap `text` in a code fence longer than any run of backticks in it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text}\n{fence}"
