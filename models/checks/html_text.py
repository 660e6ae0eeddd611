"""Extracts the visible text of an HTML error page."""

import re
from html.parser import HTMLParser

from ..common.masking import mask_prefix

MAX_PARSED_LENGTH = 32_000
_HTML_START = re.compile(
    r"\s*(?:<\?xml[^>]*>\s*)?<(?:!doctype html|!--|html|head|body|title|h1)", re.IGNORECASE
)
_HIDDEN_TAGS = ("script", "style")


class _TextCollector(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.texts: list[str] = []
        self._is_hidden = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._is_hidden = tag in _HIDDEN_TAGS

    def handle_endtag(self, tag: str) -> None:
        self._is_hidden = False

    def handle_data(self, data: str) -> None:
        # A page's first heading usually repeats its title.
        if not self._is_hidden and (text := data.strip()) and [text] != self.texts:
            self.texts.append(text)


def extract_page_text(body: str) -> str:
    """Return the text of `body` without markup if it is an HTML page, and otherwise `body`."""
    if not _HTML_START.match(body):
        return body
    collector = _TextCollector()
    collector.feed(mask_prefix(body, MAX_PARSED_LENGTH)[:MAX_PARSED_LENGTH])
    collector.close()
    return " ".join(collector.texts)
