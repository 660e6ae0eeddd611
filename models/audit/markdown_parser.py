"""Extracts the headings and links of a Markdown note, following Obsidian's rules."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote

_NOT_PROSE = re.compile(
    r"\A---\n.*?\n---$|^ {0,3}(?P<fence>`{3,}+|~{3,}+)[^\n]*\n.*?(?:^ {0,3}(?P=fence)|\Z)"
    r"|(?<!\\)<!--.*?(?:-->|\Z)",
    re.S | re.M,
)
_ESCAPED_OR_CODE = re.compile(r"\\[\\\[\]`]|(?P<ticks>`{1,3})[^\n]{1,1000}?(?P=ticks)")
_LINK = re.compile(
    r"\[\[(?P<name>[^\[\]\n]{1,500})\]\]"
    r"|\[[^\[\]\n]{0,500}\]\((?:<(?P<spaced>[^<>\n]{1,1000})>|(?P<path>(?:[^\s()]|\([^\s()]{0,50}\)){1,1000}))"
)
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*:|//", re.I)
_HEADING = re.compile(r"^#{1,6}[ \t]+(.+)$", re.M)


def strip_non_prose(text: str) -> str:
    """Blank out front matter, comments and code blocks, preserving line numbers."""
    return _NOT_PROSE.sub(lambda match: "\n" * match[0].count("\n"), text)


def extract_headings(text: str) -> list[str]:
    return [" ".join(heading.split()) for heading in _HEADING.findall(strip_non_prose(text))]


def extract_links(text: str) -> Iterator[str]:
    """Yield the linked and embedded files, without anchors. URLs are skipped."""
    for match in _LINK.finditer(_ESCAPED_OR_CODE.sub(" ", strip_non_prose(text))):
        address = match["spaced"] or match["path"]
        if match["name"]:
            target = re.split(r"\\?\||#", match["name"])[0].strip()
        else:
            target = "" if _SCHEME.match(address) else unquote(address.partition("#")[0])
        if target:
            yield target


class LinkIndex:
    """Resolves links by any suffix of a file's path, case-insensitively, with or without `.md`."""

    def __init__(self, paths: Iterable[str]) -> None:
        split_paths = (f"/{path}".casefold().split("/") for path in paths)
        self._suffixes = {"/".join(parts[start:]) for parts in split_paths for start in range(len(parts))}

    def has_target(self, target: str, *, source_note: str) -> bool:
        resolved = posixpath.normpath(posixpath.join("/", posixpath.dirname(source_note), target))
        variants = (f"{path}{suffix}".casefold() for path in (target, resolved) for suffix in ("", ".md"))
        return not self._suffixes.isdisjoint(variants)
