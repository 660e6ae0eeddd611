"""A fake of the parts of ClickUp's API v2 that Pulse uses, with pagination, rate limits and errors."""

import time
from datetime import datetime

from fakes.accounts import FakeApi
from fakes.server import Response

CURRENT_USER = {"id": 183, "username": "Ada Lovelace", "email": "ada@example.com"}
OTHER_USER = {"id": 184, "username": "Grace Hopper", "email": "grace@example.com"}


class FakeClickUp(FakeApi):
    token = "pk_183_FAKEFAKEFAKEFAKEFAKE"

    def __init__(self):
        super().__init__()
        self.workspaces = {"9001": []}
        self.quota = 100
        """The number of requests remaining this minute."""
        self.sends_last_page = False

    @property
    def settings(self):
        return {"token": self.token, "base_url": f"{self.url}/api/v2"}

    def add_task(self, name, due=None, workspace="9001", status=("to do", "open"), **fields):
        tasks = self.workspaces.setdefault(workspace, [])
        key = f"{workspace}x{len(tasks)}"
        task = {"id": key, "name": name, "url": f"https://app.clickup.example/t/{key}", "parent": None}
        task["due_date"] = due and str(int(datetime.fromisoformat(due).timestamp() * 1000))
        task |= {"status": {"status": status[0], "type": status[1]}, "priority": None, "text_content": None}
        tasks.append(task | {"assignees": [CURRENT_USER], "list": {"id": "15", "name": "Sprint"}} | fields)

    def build_error(self, status, text, code, **headers):
        return Response({"err": text, "ECODE": code}, status, headers)

    def handle_api_request(self, request):
        if request.headers.get("Authorization") != self.token:
            return self.build_error(401, "Token invalid", "OAUTH_025")
        self.quota -= 1
        if self.quota < 0:
            limits = {"X-RateLimit-Remaining": 0, "X-RateLimit-Reset": int(time.time()) + 42}
            return self.build_error(429, "Rate limit reached", "APP_002", **limits)
        match request.method, request.route.removeprefix("/api/v2/").split("/"):
            case "GET", ["user"]:
                return Response({"user": CURRENT_USER})
            case "GET", ["team"]:
                return Response({"teams": [{"id": key, "name": f"Team {key}"} for key in self.workspaces]})
            case "GET", ["team", key, "task"] if key in self.workspaces:
                return self._list_tasks(request, self.workspaces[key])
            case "GET", ["team", _, "task"]:
                return self.build_error(401, "Team not authorized", "OAUTH_027")
        return self.build_error(404, "Route not found", "APP_001")

    def _list_tasks(self, request, tasks):
        query = request.query

        def matches_filter(name, *values):
            return name not in request.lists or bool({*map(str, values)} & {*request.lists[name]})

        matching = [
            task
            for task in tasks
            if (query.get("include_closed") == "true" or task["status"]["type"] != "closed")
            and (query.get("subtasks") == "true" or not task["parent"])
            and matches_filter("assignees[]", *(user["id"] for user in task["assignees"]))
            and matches_filter("list_ids[]", task["list"]["id"])
            and matches_filter("statuses[]", task["status"]["status"])
            and ("due_date_lt" not in query or 0 < int(task["due_date"] or 0) < int(query["due_date_lt"]))
        ]
        start = 100 * int(query.get("page", 0))
        last = {"last_page": start + 100 >= len(matching)} if self.sends_last_page else {}
        return Response({"tasks": matching[start : start + 100]} | last)
