"""The loopback HTTP servers of mass_outage.py. They run in their own process, and use little CPU."""

import asyncio
import multiprocessing
import socket
from contextlib import contextmanager, suppress

FAILING_PATH = "/failing"


@contextmanager
def run_targets(port_count, failure):
    """Yield `port_count` ports, and a function that starts the outage of `FAILING_PATH`.

    `failure` is "status", "hang" or "refuse". The first port never refuses connections.
    """
    connection, child_connection = multiprocessing.Pipe()
    process = multiprocessing.Process(target=_run_server, args=(child_connection, port_count, failure))
    process.start()

    def start_outage():
        connection.send(None)
        connection.recv()

    try:
        yield connection.recv(), start_outage
    finally:
        process.kill()
        process.join()


def _run_server(connection, port_count, failure):
    asyncio.run(_serve_requests(connection, port_count, failure))


async def _serve_requests(connection, port_count, failure):
    has_failed = False

    async def handle_request(reader, writer):
        with suppress(ConnectionError, asyncio.IncompleteReadError):
            request = await reader.readuntil(b"\r\n\r\n")
            is_failing = has_failed and FAILING_PATH.encode() in request
            if is_failing and failure == "hang":
                await reader.read()
            else:
                status = b"503 Service Unavailable" if is_failing else b"200 OK"
                writer.write(b"HTTP/1.1 %s\r\nContent-Length: 0\r\nConnection: close\r\n\r\n" % status)
        writer.close()

    servers = [
        await asyncio.start_server(handle_request, "127.0.0.1", 0, backlog=1024) for _ in range(port_count)
    ]
    ports = [server.sockets[0].getsockname()[1] for server in servers]
    connection.send(ports)
    await asyncio.to_thread(connection.recv)
    has_failed, reserved_sockets = True, []
    if failure == "refuse":
        for server, port in zip(servers[1:], ports[1:], strict=True):
            server.close()
            # A socket that is bound but not listening keeps other programs from taking the port.
            reserved_sockets.append(reserved := socket.socket())
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reserved.bind(("127.0.0.1", port))
    connection.send(None)
    with suppress(EOFError):
        await asyncio.to_thread(connection.recv)
