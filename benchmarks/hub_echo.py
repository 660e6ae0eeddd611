"""The lower bound for a pair of hubs: two processes that relay each `/send` body to `/events`.

They validate and authenticate nothing. With `DATABASE`, each commits the body to one SQLite table without
indexes, which is the least that a durable hub must do. `hub.py speed` starts them:

    python benchmarks/hub_echo.py API_PORT RELAY_PORT sender|receiver [DATABASE]
"""

import asyncio
import json
import sqlite3
import sys

import uvicorn
import uvloop


def open_message_store(database):
    """Return a function that commits a message, with the hub's durability settings."""
    db = sqlite3.connect(database, autocommit=True)
    db.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; CREATE TABLE messages (body)")
    return lambda body: db.execute("INSERT INTO messages VALUES (?)", [body])


async def serve_echo(api_port, relay_port, role, database=None):
    store_message = open_message_store(database) if database else lambda _: None
    subscribers = []

    async def forward_lines(reader, _writer):
        async for line in reader:
            store_message(line)
            for send in subscribers:
                await send({"type": "http.response.body", "body": b"data: %b\n" % line, "more_body": True})

    async def handle_request(scope, receive, send):
        body = (await receive())["body"]
        await send({"type": "http.response.start", "status": 200})
        if scope["path"] == "/events":
            subscribers.append(send)
            await receive()
            subscribers.remove(send)
            return
        if scope["path"] == "/send":
            store_message(body)
            relay.write(body + b"\n")
        await send({"type": "http.response.body", "body": json.dumps({"agent": role, "rounds": []}).encode()})

    if role == "receiver":
        await asyncio.start_server(forward_lines, "127.0.0.1", relay_port)
    else:
        _, relay = await asyncio.open_connection("127.0.0.1", relay_port)
    config = uvicorn.Config(
        handle_request, port=api_port, lifespan="off", log_level="error", timeout_keep_alive=600
    )
    await uvicorn.Server(config).serve()


if __name__ == "__main__":
    uvloop.run(serve_echo(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:]))
