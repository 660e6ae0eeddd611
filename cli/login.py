"""`pulse login`"""

import getpass
import os
import sys
import webbrowser
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Annotated

from cyclopts import Parameter

from ..blocks.collectors.account import AccountCollector
from ..blocks.collectors.base import CollectorContext
from ..blocks.collectors.errors import CollectorError
from ..blocks.collectors.login_prompt import LoginPrompt
from ..blocks.collectors.tokens import TokenStore
from ..models.common.base import PulseError
from ..models.common.config_errors import format_suggestion
from ..models.common.text import format_count
from ..models.common.times import get_utc_now
from ..tasks.briefing.circuit_breaker import reset_breaker
from .common import open_runtime, sanitize_text

Flag = Annotated[bool, Parameter(negative="")]


def login(name: str, *, no_browser: Flag = False, device_code: Flag = False, forget: Flag = False) -> int:
    """Sign a collector in to Microsoft 365, Google or ClickUp, and run it once.

    Parameters
    ----------
    name
        A collector of the type m365, gworkspace or clickup.
    no_browser
        Sign in on another machine and paste the result. This is the default where there is no display.
    device_code
        For Microsoft: enter a short code on another device. Many organizations block this.
    forget
        Delete the saved credentials instead of signing in.
    """
    runtime = open_runtime()
    token_store, zone = TokenStore(runtime.home, name), runtime.config.timezone
    if forget and token_store.delete_credentials():  # also if the collector is no longer configured
        print(f"Deleted the credentials of {name}.")
        return 0
    if name not in runtime.config.collectors:
        hint = format_suggestion(name, runtime.config.collectors) or f"; add one to {runtime.home.config}"
        raise PulseError(f"there is no collector {name!r}{hint}")
    if forget:
        print(f"{name} has no saved credentials.")
        return 0
    if not isinstance(account := runtime.resolved.build_collector(name), AccountCollector):
        raise PulseError(f"{name} needs no sign-in; only the types m365, gworkspace and clickup do")

    context = CollectorContext(name, get_utc_now().astimezone(zone).date(), zone, runtime.home)
    open_browser = webbrowser.open if not no_browser and _has_browser() else None
    account.log_in(context, LoginPrompt(_print_line, _read_input, _read_secret, open_browser, device_code))
    with runtime.store.write_transaction() as db:
        reset_breaker(runtime, db, name, get_utc_now(), by="a new sign-in")
    try:
        kind_counts = Counter(item.kind for item in account.collect_items(context).items)
    except CollectorError as error:
        _print_line(f"Signed in, but reading failed: {error}")
        return 1
    summary = " and ".join(format_count(number, kind) for kind, number in kind_counts.items())
    _print_line(f"Signed in. Today {name} finds {summary or 'nothing'}.")
    return 0


def _has_browser() -> bool:
    """Without a display, Python would start a text browser, in which the sign-in pages do not work."""
    if os.environ.get("BROWSER"):
        return True
    has_display = sys.platform in ("darwin", "win32") or bool({"DISPLAY", "WAYLAND_DISPLAY"} & {*os.environ})
    return has_display and "SSH_CONNECTION" not in os.environ


def _print_line(text: str) -> None:
    print(sanitize_text(text), flush=True)  # the console would wrap a long URL


def _read_input(prompt: str) -> str:
    # Without readline, a terminal can limit a line to 1,024 characters, and Microsoft's URL is longer.
    with suppress(ImportError):
        import_module("readline")
    return _prompt_user(input, prompt)


def _read_secret(prompt: str) -> str:
    return _prompt_user(getpass.getpass, prompt)


def _prompt_user(read_terminal: Callable[[str], str], prompt: str) -> str:
    try:
        return read_terminal(prompt) if sys.stdin.isatty() else input(f"{prompt}\n")
    except EOFError:
        raise PulseError("the input ended before the sign-in did") from None
