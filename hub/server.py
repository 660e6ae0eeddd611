"""The hub process: startup, registry reloading, maintenance and shutdown."""

import asyncio
import gc
import logging
import signal
import ssl
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from pathlib import Path

import uvloop

from ..models.common.base import PulseError
from ..models.common.home import Home
from ..models.hub import registry_file
from ..models.hub.registry import LOOPBACK, AgentRegistry
from ..store import Store
from ..store.hub import messages
from . import tls
from .api import HookEndpoint, HubRestApi
from .connection import InboundConnection
from .conversations import ConversationService, RetentionGetter
from .event_stream import HubEventStream
from .http_server import HttpListener
from .peer import PeerRoute
from .router import MessageRouter
from .writer import GroupCommitWriter

POLL_INTERVAL_S, KEEPALIVE_INTERVAL_S, STOP_TIMEOUT_S = 1, 15, 2
MAX_HOOK_CONNECTION_S = 60
"""The maximum lifetime of a connection to the peer port that is not upgraded to WebSocket."""

log = logging.getLogger(__name__)


def run_hub(
    home: Home,
    database_url: str | None,
    get_retention: RetentionGetter | None = None,
    on_started: Callable[[AgentRegistry], None] | None = None,
) -> None:
    """Run the hub until SIGTERM or SIGINT. The caller must hold the hub lock."""
    registry = registry_file.load_registry(home)

    async def run_server(store: Store) -> None:
        stop, hub = _install_stop_handlers(), HubServer(home, store, registry, get_retention)
        try:
            await hub.start()
            if on_started:
                on_started(registry)
            gc.freeze()  # excludes imported modules from full garbage collections
            await hub.run_until(stop)
        finally:
            await hub.stop()

    with closing(Store.open_and_migrate(home, database_url)) as store:
        uvloop.run(run_server(store))


def _install_stop_handlers() -> asyncio.Event:
    stop = asyncio.Event()
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signum != signal.SIGHUP or signal.getsignal(signum) is not signal.SIG_IGN:  # as under nohup
            asyncio.get_running_loop().add_signal_handler(signum, stop.set)
    return stop


class HubServer:
    def __init__(
        self, home: Home, store: Store, registry: AgentRegistry, get_retention: RetentionGetter | None
    ) -> None:
        self._home, self._store, self._get_retention = home, store, get_retention
        self._writer = GroupCommitWriter(store)
        with store.read_transaction() as db:
            self._event_stream = HubEventStream(self._writer, messages.get_latest_serial(db))
        router = self._router = MessageRouter(registry, self._writer, self._event_stream)
        token = registry_file.get_api_token(home, registry)
        self._api = HubRestApi(router, ConversationService(store, registry, get_retention), token)
        self._api_port = HttpListener("apiPort", self._api)
        self._peer_port = HttpListener("port", HookEndpoint(router), self._accept_peer, MAX_HOOK_CONNECTION_S)
        self._certificate: tuple[object, ssl.SSLContext | None] = ((None, None), None)
        self._file_versions: object = None

    async def start(self) -> None:
        self._api.conversations.import_directory()
        registry = self._router.registry
        # Load the backlogs before opening a port, so that no message is counted twice.
        await self._router.apply_registry(registry, _build_routes(registry))
        await self._open_ports(registry)

    async def run_until(self, stop: asyncio.Event) -> None:
        jobs: list[tuple[float, Callable[[], Awaitable[None]]]] = [
            (POLL_INTERVAL_S, self._reload_registry),
            (POLL_INTERVAL_S, lambda: asyncio.to_thread(self._api.conversations.run_maintenance)),
            (POLL_INTERVAL_S, lambda: asyncio.to_thread(self._writer.run_checkpoint)),
            (KEEPALIVE_INTERVAL_S, self._send_keepalives),
        ]
        tasks = [asyncio.create_task(_run_periodically(*job)) for job in jobs]
        await stop.wait()
        for task in tasks:
            task.cancel()

    async def stop(self) -> None:
        self._peer_port.stop_listening()
        self._event_stream.close()
        await self._api_port.drain_connections(STOP_TIMEOUT_S)
        await asyncio.gather(self._router.stop(), self._peer_port.drain_connections(STOP_TIMEOUT_S))
        with suppress(TimeoutError, PulseError, OSError):
            await asyncio.wait_for(self._writer.flush_writes(), STOP_TIMEOUT_S)
            await asyncio.to_thread(self._api.conversations.run_maintenance)
        self._writer.close()

    def _accept_peer(self) -> InboundConnection:
        return InboundConnection(self._router.registry.agent, self._router.authenticate_peer)

    async def _open_ports(self, registry: AgentRegistry) -> None:
        versions = (_get_file_version(registry.tls.cert), _get_file_version(registry.tls.key))
        if versions != self._certificate[0]:
            self._certificate = versions, tls.create_server_context(registry.tls)
        await self._peer_port.start_listening(registry.listen_host, registry.port, self._certificate[1])
        await self._api_port.start_listening(LOOPBACK, registry.api_port)

    async def _reload_registry(self) -> None:
        old = self._router.registry
        file = self._home.registry
        versions = [_get_file_version(path) for path in (file, old.tls.cert, old.tls.key)]
        # An editor may briefly remove the file, which must not be treated as an empty registry.
        if not file or versions == self._file_versions:
            return
        try:
            registry = registry_file.load_registry(self._home)
            routes, token = _build_routes(registry), registry_file.get_api_token(self._home, registry)
            await self._open_ports(registry)
            await self._router.apply_registry(registry, routes)
        except PulseError as error:
            await self._open_ports(old)
            raise PulseError(f"{error}\nThe hub keeps the previous registry.") from None
        self._file_versions, self._api.token = versions, token
        if registry != old:
            self._api.conversations = ConversationService(self._store, registry, self._get_retention)
            log.info("Reloaded the registry.")

    async def _send_keepalives(self) -> None:
        self._event_stream.wake_subscribers()


def _build_routes(registry: AgentRegistry) -> dict[str, PeerRoute]:
    return {name: PeerRoute.from_registry(name, registry) for name in registry.peers}


async def _run_periodically(interval_s: float, task: Callable[[], Awaitable[None]]) -> None:
    """Run `task` every `interval_s`. Log a failure only if it differs from the previous one."""
    last_error = ""
    while True:
        await asyncio.sleep(interval_s)
        try:
            await task()
            last_error = ""
        except Exception as error:
            if str(error) != last_error:
                log.warning("%s", error, exc_info=not isinstance(error, PulseError | OSError))
            last_error = str(error)


def _get_file_version(file: Path | None) -> object:
    try:
        return file and (file, (stat := file.stat()).st_mtime_ns, stat.st_size, stat.st_ino)
    except OSError:
        return file
