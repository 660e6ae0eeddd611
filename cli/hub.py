"""`pulse hub`."""

import logging
from functools import partial

from ..hub.server import run_hub
from ..models.common.home import Home
from ..models.common.text import format_count
from ..models.config.settings import Config
from ..models.hub.registry import AgentRegistry
from ..utils.pid_lock import acquire_hub_lock
from .process import log_to_terminal


def hub() -> None:
    """Run the hub standalone, without Prefect. Press Ctrl-C to stop it.

    It reads agent-registry.json in PULSE_HOME, or the file in PULSE_REGISTRY, and reloads it on changes.
    """
    home = Home.from_environment()
    acquire_hub_lock(home)
    log_to_terminal()
    logging.getLogger("prefect_pulse.hub").setLevel(logging.INFO)
    read_config = partial(Config.read_file, home.config)
    run_hub(home, read_config().get_database_url(), lambda: read_config().keep, partial(_print_banner, home))


def _print_banner(home: Home, registry: AgentRegistry) -> None:
    address = f"port {registry.port} on {registry.listen_host or 'every interface'}"
    access = "no token needed" if registry.api_without_token else "`pulse env` prints its token"
    peer_count = format_count(len(registry.peers), "peer")
    print(f"The hub {registry.agent} is running, with {peer_count}. Press Ctrl-C to stop.")
    print(f"  Peers  {address}{', with TLS' if registry.tls.cert else ''}")
    print(f"  API    {registry.api_url} ({access})", flush=True)
    if not home.registry:
        print(f"To add peers, write agent-registry.json in {home.path}.", flush=True)
