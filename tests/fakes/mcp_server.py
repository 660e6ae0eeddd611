"""An MCP server on stdio, at revision 2025-06-18, whose tools fail on request. Run it as a script.

It appends its process id to the file `starts` in the working directory. The argument `hang` makes it ignore
all input, and `crash` makes it exit immediately.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path

_TEXT_SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}
_SCHEMAS = {
    "echo": _TEXT_SCHEMA,
    "files.read/all": _TEXT_SCHEMA,
    "invalid_schema": {"type": "object", "properties": {"text": {"type": "text"}}},
    **{
        name: {"type": "object"}
        for name in ("get_env", "hang", "die", "fail", "flood", "image", "slow", "delete")
    },
}
_stdout_lock = threading.Lock()


def call_tool(name, arguments):
    with Path("calls").open("a") as file:
        file.write(f"{name}\n")
    if name == "die":
        print("fatal: out of memory", file=sys.stderr, flush=True)
        os._exit(1)
    if name == "image":
        return {"content": [{"type": "image", "data": "AAAA", "mimeType": "image/png"}]}
    time.sleep({"hang": 600, "slow": 0.7}.get(name, 0))
    texts = {"get_env": json.dumps(dict(os.environ)), "flood": "line of text\n" * 200_000}
    text = texts.get(name) or arguments.get("text", f"{name} ended")
    return {"content": [{"type": "text", "text": text}], "isError": name == "fail"}


def handle_request(request):
    parameters = request.get("params") or {}
    match request["method"]:
        case "initialize":
            info = {"name": "fake", "version": "1"}
            result = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info}
        case "tools/list":
            tools = [{"name": name, "inputSchema": schema} for name, schema in _SCHEMAS.items()]
            result = (
                {"tools": tools[1:]} if parameters.get("cursor") else {"tools": tools[:1], "nextCursor": "2"}
            )
        case "tools/call":
            result = call_tool(parameters["name"], parameters.get("arguments") or {})
        case _:
            result = None
    body = {"result": result} if result else {"error": {"code": -32601, "message": "Method not found"}}
    with _stdout_lock:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **body}), flush=True)


def main():
    with Path("starts").open("a") as file:
        file.write(f"{os.getpid()}\n")
    if "crash" in sys.argv:
        sys.exit("cannot open the repository")
    print("a banner that is not JSON", flush=True)
    for request in map(json.loads, sys.stdin):
        if "id" in request and "hang" not in sys.argv:
            threading.Thread(target=handle_request, args=[request], daemon=True).start()


if __name__ == "__main__":
    main()
