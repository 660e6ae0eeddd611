"""A fake Docker Engine API on a Unix socket: list, inspect, stats, events and logs."""

import hashlib
import json
import re
import socketserver
import tempfile
import threading
from collections import deque
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from fakes.server import FakeServer, Response, _Handler


class FakeDocker(FakeServer):
    def __init__(self):
        super().__init__()
        self.containers = {}
        self.now = datetime(2027, 1, 4, 10, tzinfo=UTC)
        self.events = deque(maxlen=256)
        self.is_podman = False
        """Podman's container list omits the health."""
        self.overrides = {}
        """Handlers by the last segment of a path, such as `stats`."""
        self.outage = None
        """If set, the `Response` to every request."""
        # Not `tmp_path`, because the length of a socket path is limited.
        self._directory = tempfile.TemporaryDirectory(prefix="docker-")
        self.socket = Path(self._directory.name, "docker.sock")

    @property
    def url(self):
        return f"unix://{self.socket}"

    def start(self):
        self.stopping.clear()
        self._server = socketserver.ThreadingUnixStreamServer(str(self.socket), _Handler)
        self._server.fake, self._server.daemon_threads = self, True
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    __enter__ = start

    def stop(self):
        super().stop()
        self.socket.unlink(missing_ok=True)

    def __exit__(self, *_):
        self.stop()
        self._directory.cleanup()

    def add_container(
        self,
        name,
        state="running",
        *,
        code=0,
        health=None,
        oom=False,
        service=None,
        log=(),
        tty=False,
        restart="no",
    ):
        container_id = hashlib.sha256(name.encode()).hexdigest()
        health_log = [
            {"End": "2027-01-04T09:59:00Z", "ExitCode": 1, "Output": "curl: (7) Failed to connect\n"}
        ]
        self.containers[container_id] = {
            "Id": container_id,
            "Name": f"/{name}",
            "Args": ["--licence", "in-the-arguments"],
            "RestartCount": 7 if state == "restarting" else 0,
            "State": {"Status": state, "ExitCode": code, "OOMKilled": oom, "Error": ""}
            | {"StartedAt": (self.now - timedelta(hours=2)).isoformat(), "FinishedAt": self.now.isoformat()}
            | ({"Health": {"Status": health, "Log": health_log}} if health else {}),
            "Config": {
                "Image": f"{name}:latest",
                "Tty": tty,
                "Env": ["LICENCE=in-the-environment"],
                "Labels": {"com.docker.compose.service": service} if service else {},
            },
            "HostConfig": {"RestartPolicy": {"Name": restart, "MaximumRetryCount": 0}},
            "log": log,
            "cpu_seconds": 0,
        }
        return self.containers[container_id]

    def crash_container(self, container, code=1):
        """With a restart policy it runs again after 100 ms, so only the count and `StartedAt` change."""
        self.add_event(container, "die", exitCode=str(code))
        container["State"]["FinishedAt"] = self.now.isoformat()
        if container["HostConfig"]["RestartPolicy"]["Name"] == "no":
            container["State"] |= {"Status": "exited", "ExitCode": code}
        else:
            container["RestartCount"] += 1
            container["State"] |= {"Status": "running", "ExitCode": 0, "StartedAt": self.now.isoformat()}

    def stop_container(self, container):
        """Model `docker stop` of a program that ignores SIGTERM."""
        for signal in ("15", "9"):
            self.add_event(container, "kill", signal=signal)
        self.add_event(container, "stop")
        self.add_event(container, "die", exitCode="137")
        container["State"] |= {"Status": "exited", "ExitCode": 137, "FinishedAt": self.now.isoformat()}

    def add_event(self, container, action, **attributes):
        actor = {"ID": container["Id"], "Attributes": attributes}
        self.events.append(
            {"Type": "container", "Action": action, "Actor": actor, "time": self.now.timestamp()}
        )

    def _build_events_response(self, query):
        events = [
            event
            for event in self.events
            if event["Actor"]["ID"] in json.loads(query["filters"])["container"]
            and float(query["since"]) <= event["time"] <= float(query["until"])
        ]
        return Response("".join(json.dumps(event) + "\n" for event in events))

    def _build_stats_response(self, container, query):
        assert _is_set(query, "one-shot") and query["stream"] == "false"
        memory = {"usage": 300_000_000, "limit": 10**9, "stats": {"inactive_file": 100_000_000}}
        cpu = {"cpu_usage": {"total_usage": container["cpu_seconds"] * 10**9}}
        return Response({"read": self.now.isoformat(), "memory_stats": memory, "cpu_stats": cpu})

    def handle_request(self, request):
        address = urlsplit(request.path)
        query = {key: values[0] for key, values in parse_qs(address.query).items()}
        match = re.fullmatch(r"/containers/(\w+)/(json|logs|stats)", address.path)
        if self.outage:
            return self.outage
        if address.path != "/containers/json" and (handler := self.overrides.get(Path(address.path).name)):
            return handler(request)
        if (request.method, address.path) == ("GET", "/events"):
            return self._build_events_response(query)
        if request.method != "GET" or not (match or address.path == "/containers/json"):
            return Response({"message": "page not found"}, 404)
        if not match:
            entries = [_build_list_entry(container, self.is_podman) for container in self.containers.values()]
            running_states = ("running", "paused", "restarting")
            return Response(
                [entry for entry in entries if _is_set(query, "all") or entry["State"] in running_states]
            )
        if not (container := self.containers.get(match[1])):
            return Response({"message": f"No such container: {match[1]}"}, 404)
        if match[2] == "json":
            return Response({key: value for key, value in container.items() if key[0].isupper()})
        if match[2] == "stats":
            return self._build_stats_response(container, query)
        return _build_logs_response(container, query)


def _is_set(query, key):
    return query.get(key, "").lower() not in ("", "0", "no", "false", "none")


def _build_list_entry(container, is_podman):
    state = container["State"]
    health = {"healthy": " (healthy)", "unhealthy": " (unhealthy)", "starting": " (health: starting)"}
    status = {
        "running": "Up 2 hours"
        + ("" if is_podman else health.get(state.get("Health", {}).get("Status"), "")),
        "paused": "Up 2 hours (Paused)",
        "restarting": f"Restarting ({state['ExitCode']}) 5 seconds ago",
        "exited": f"Exited ({state['ExitCode']}) 3 minutes ago",
        "created": "Created",
        "dead": "Dead",
    }
    return {
        "Id": container["Id"],
        "Names": [f"/proxy{container['Name']}", container["Name"]],
        "Labels": container["Config"]["Labels"],
        "State": state["Status"],
        "Status": status.get(state["Status"], ""),
    }


def _build_logs_response(container, query):
    if not _is_set(query, "stdout") and not _is_set(query, "stderr"):
        return Response({"message": "Bad parameters: you must choose at least one stream"}, 400)
    if container["log"] is None:
        return Response({"message": "configured logging driver does not support reading"}, 501)
    lines = [f"{line}\n".encode() for line in container["log"][-int(query.get("tail", 0)) :]]
    if not container["Config"]["Tty"]:
        lines = [b"\2\0\0\0" + len(line).to_bytes(4) + line for line in lines]
    return Response(b"".join(lines))
