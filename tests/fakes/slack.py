"""Fake of the parts of Slack's Web API and events that Pulse uses, with their limits and errors."""

import html
import itertools
import re
import time
from urllib.parse import parse_qsl

from fakes.chat import FakeChatServer, count_utf16_units, format_channel_table
from fakes.server import Response
from fakes.socket_mode import FakeSocketMode

MAX_TEXT_LENGTHS = {"header": 150, "section": 3000, "context": 3000}


class FakeSlack(FakeChatServer):
    token = "xoxb-stand-in-0123456789"
    channel = "C0123456"
    channel_name = "#ops"
    app_token = "xapp-1-stand-in-0123456789"
    bot_user = "U0PULSE"
    user = "U0ALICE"
    """The default author of messages and button presses."""
    direct_conversation = "D0ALICE"
    """The bot's direct conversation with `user`."""

    def __init__(self, **options):
        super().__init__(**options)
        self.socket = FakeSocketMode()
        self.conversations = {self.channel, self.direct_conversation}
        """The conversations in which the bot may post. `send_message` adds to them."""
        self._user_messages = []
        self._sequence = itertools.count(1)

    def stop(self):
        super().stop()
        self.socket.stop()

    @property
    def connected(self):
        return bool(self.socket.connections)

    @property
    def unacknowledged(self):
        return list(self.socket.unacknowledged.values())

    @property
    def base_url(self):
        return f"{self.url}/api/"

    def to_toml(self, name="ops", allowed_users=None):
        """Return the channel's table for pulse.toml. It has `app_token` unless `allowed_users` is None."""
        keys = {"type": "slack", "channel": self.channel, "token": self.token, "base_url": self.base_url}
        app_token = None if allowed_users is None else self.app_token
        return format_channel_table(name, **keys, app_token=app_token, allowed_users=allowed_users)

    def send_message(self, text, user=None, conversation=None, thread=None, bot=False, **fields):
        """Simulate a user's message, in which `@pulse` mentions the bot, and return its post id.

        `thread` is an item of `messages`, a post id or a ts. `fields` are merged into the event.
        """
        parent = self._resolve_post(thread) if thread else {}
        conversation = conversation or parent.get("channel", self.channel)
        self.conversations.add(conversation)
        event = {"user": user or self.user, "channel": conversation, "ts": self._generate_ts()}
        event["text"] = _encode_text(text.replace("@pulse", f"<@{self.bot_user}>"))
        if parent:
            event["thread_ts"] = parent.get("thread_ts") or parent["ts"]
        event |= ({"bot_id": "B0OTHER"} if bot else {}) | fields
        self._user_messages.append(event)
        self._emit_message(event)
        if f"<@{self.bot_user}>" in event["text"] and not conversation.startswith("D"):
            self._emit_event(event | {"type": "app_mention"})
        return self.get_post_id(event)

    def simulate_press(self, label, post, user=None):
        """Press the button `label` of `post`, which is an item of `messages`, a post id or a ts."""
        post, user = self._resolve_post(post), user or self.user
        [button] = [
            button for button in _list_buttons(post) if html.unescape(button["text"]["text"]) == label
        ]
        payload = {
            "type": "block_actions",
            "user": {"id": user, "username": _get_user_name(user), "name": _get_user_name(user)},
            "channel": {"id": post["channel"]},
            "container": {"type": "message", "channel_id": post["channel"], "message_ts": post["ts"]},
            "message": post,
            "actions": [button | {"action_ts": self._generate_ts()}],
        }
        self.socket.deliver_envelope("interactive", payload)

    def replay_events(self):
        """Redeliver every event, including the acknowledged ones."""
        self.socket.replay_events(include_acknowledged=True)

    def get_button_labels(self, post):
        return [html.unescape(button["text"]["text"]) for button in _list_buttons(self._resolve_post(post))]

    def get_post_id(self, post):
        return f"{post['channel']}/{post['ts']}"

    def get_texts(self):
        """Return the rendered text of each post."""
        return [
            html.unescape("\n".join(map(_get_visible_text, _list_text_fields(post))) or post["text"])
            for post in list(self.messages)
        ]

    def list_mentions(self):
        """Return the mentions that would have notified a user."""
        mentions = []
        for post in self.messages:
            for field in [{"text": post.get("text", "")}, *_list_text_fields(post)]:
                mentions += re.findall(r"<[!@][^>]*>", field["text"])
                if field.get("type") == "mrkdwn" and not field.get("verbatim"):
                    mentions += re.findall(r"@\w+", field["text"])
        return mentions

    def build_error(self, code):
        return Response({"ok": False, "error": code})

    def build_rate_limit_error(self, seconds):
        return Response({"ok": False, "error": "ratelimited"}, 429, {"Retry-After": seconds})

    def handle_api_request(self, request):
        if "Authorization" not in request.headers:
            return self.build_error("not_authed")
        token = request.headers["Authorization"].removeprefix("Bearer ")
        if token not in (self.token, self.app_token):
            return self.build_error("invalid_auth")
        if (token == self.app_token) != (request.path == "/api/apps.connections.open"):
            return self.build_error("not_allowed_token_type")
        form = dict(parse_qsl(request.body.decode()))  # read-only methods do not accept JSON
        match request.path:
            case "/api/apps.connections.open":
                return Response({"ok": True, "url": self.socket.create_url()})
            case "/api/users.info" if "user" in form:
                return Response(
                    {"ok": True, "user": {"id": form["user"], "name": _get_user_name(form["user"])}}
                )
            case "/api/conversations.info" if "channel" in form:
                name = self.channel_name[1:] if form["channel"] == self.channel else "elsewhere"
                return Response({"ok": True, "channel": {"id": form["channel"], "name": name}})
            case "/api/auth.test":
                return Response({"ok": True, "team": "Stand-in", "user": "pulse", "user_id": self.bot_user})
            case "/api/chat.postMessage":
                return self._post_message(request.json())
            case "/api/chat.update":
                return self._update_message(request.json())
        return self.build_error("unknown_method")

    def _post_message(self, post):
        channel = self.channel if post.get("channel") == self.channel_name else post.get("channel")
        if channel not in self.conversations:
            return self.build_error("channel_not_found")
        if error_code := _get_validation_error(post):
            return self.build_error(error_code)
        if "thread_ts" in post and not self._find_post(channel, post["thread_ts"], self._user_messages):
            return self.build_error("thread_not_found")
        if error_response := self.check_rate_limit(channel):
            return error_response
        ts = self._generate_ts()
        self.messages.append({"thread_ts": None, **post, "channel": channel, "ts": ts, "edits": 0})
        if self.connected:
            self._emit_message(
                post | {"channel": channel, "ts": ts, "user": self.bot_user, "bot_id": "B0PULSE"}
            )
        return Response({"ok": True, "channel": channel, "ts": ts})

    def _update_message(self, change):
        if change.get("channel") not in self.conversations:  # chat.update accepts no channel name
            return self.build_error("channel_not_found")
        if not (post := self._find_post(change["channel"], change.get("ts"))):
            return self.build_error("message_not_found")
        if error_code := _get_validation_error(change):
            return self.build_error(error_code)
        post.update(change, edits=post["edits"] + 1)
        if self.connected:
            edit = {"subtype": "message_changed", "message": post}
            self._emit_message(edit | {"channel": post["channel"], "ts": self._generate_ts()})
        return Response({"ok": True, "channel": post["channel"], "ts": post["ts"]})

    def _find_post(self, channel, ts, others=()):
        posts = (*self.messages, *others)
        return next((post for post in posts if (post["channel"], post["ts"]) == (channel, ts)), None)

    def _resolve_post(self, post):
        ts = post["ts"] if isinstance(post, dict) else post.rpartition("/")[2]
        return next(
            candidate for candidate in (*self.messages, *self._user_messages) if candidate["ts"] == ts
        )

    def _generate_ts(self):
        return f"{int(time.time())}.{next(self._sequence):05}0"  # ends in a zero, which a float would lose

    def _emit_message(self, message):
        channel_type = "im" if message["channel"].startswith("D") else "channel"
        self._emit_event({"type": "message", "channel_type": channel_type} | message)

    def _emit_event(self, event):
        payload = {"type": "event_callback", "event_id": f"Ev{next(self._sequence)}", "event": event}
        self.socket.deliver_envelope("events_api", payload)


def _get_user_name(user):
    return user.removeprefix("U0").lower()


def _encode_text(raw_text):
    """Escape `raw_text` and wrap links in it, as Slack does."""
    text = re.sub(r"&lt;(@\w+)&gt;", r"<\1>", html.escape(raw_text, quote=False))
    return re.sub(
        r"(https?://\S+)|\b[\w.-]+\.(?:com|org|net)\b",
        lambda link: f"<{link[0]}>" if link[1] else f"<http://{link[0]}|{link[0]}>",
        text,
    )


def _list_buttons(post):
    blocks = post.get("blocks", [])
    return [button for block in blocks if block["type"] == "actions" for button in block["elements"]]


def _list_text_fields(post):
    blocks = [block for block in post.get("blocks", []) if block["type"] != "actions"]
    return [field for block in blocks for field in block.get("elements") or [block["text"]]]


def _get_visible_text(field):
    if field["type"] == "mrkdwn" and (match := re.fullmatch(r"```\n(.*)\n```|\*(.*)\*", field["text"], re.S)):
        return match[1] or match[2]
    return field["text"]


def _get_validation_error(post):
    blocks = post.get("blocks", [])
    if not blocks and not post.get("text"):
        return "no_text"
    if len(post.get("text", "")) > (4000 if blocks else 40_000):
        return "msg_too_long"
    if sum(count_utf16_units(field["text"]) for field in _list_text_fields(post)) > 12_000:
        return "msg_blocks_too_long"
    if len(blocks) > 50 or not all(map(_is_valid_block, blocks)):
        return "invalid_blocks"
    return None


def _is_valid_button(button):
    return (
        button["text"]["type"] == "plain_text"
        and 0 < count_utf16_units(button["text"]["text"]) <= 75
        and 0 < len(button["value"]) <= 2000
        and len(button["action_id"]) <= 255
    )


def _is_valid_block(block):
    if block["type"] == "actions":
        buttons = block["elements"]
        distinct = {button["action_id"] for button in buttons}
        return 0 < len(buttons) == len(distinct) <= 25 and all(map(_is_valid_button, buttons))
    text_types = ["plain_text"] if block["type"] == "header" else ["plain_text", "mrkdwn"]
    return all(
        field["type"] in text_types
        and 0 < count_utf16_units(field["text"]) <= MAX_TEXT_LENGTHS.get(block["type"], 0)
        for field in _list_text_fields({"blocks": [block]})
    )
