from contextlib import ExitStack

import pytest

from support.simulation import build_http_checks
from support.web_site import serve_site


@pytest.fixture
def start_site(configure):
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(serve_site(configure, *arguments, **options))


@pytest.fixture
def site(start_site):
    """A site on which `shop` has the open incident #1 and `blog` passes."""
    site = start_site(build_http_checks("shop", "blog", extra='service = "store"'))
    site.probe_until_confirmed(shop="error", blog="ok")
    return site
