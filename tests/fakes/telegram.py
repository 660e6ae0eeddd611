"""Fake of the parts of Telegram's Bot API that Pulse uses, with their limits and errors."""

import itertools
import re
import time
from xml.etree import ElementTree

from fakes.chat import FakeChatServer, count_utf16_units, format_channel_table
from fakes.server import Response

TAGS = {"b", "i", "u", "s", "a", "code", "pre", "blockquote"}


class FakeTelegram(FakeChatServer):
    token = "123456789:AAE-stand-in-token"
    bot = {"id": 123456789, "is_bot": True, "first_name": "Pulse", "username": "pulse_bot"}
    user = direct_conversation = 4242
    """The default author. The id of a direct conversation equals its user's id."""
    chat_name = "@homelab"

    def __init__(self, chat_id=4242, **options):
        super().__init__(**options)
        self.chat_id = chat_id
        self._old_chat_id = None
        self.conversations = set()
        """Additional chats in which the bot may post. `send_message` adds to them."""
        self.unacknowledged, self.acknowledged = [], []
        self.unanswered = set()
        """The ids of the callback queries that have not been answered."""
        self.webhook = False
        self.connected = False
        """Whether the bot has called getUpdates."""
        self._user_messages = []
        self._message_ids, self._update_ids = itertools.count(1), itertools.count(700_000)
        self._poll = None

    def stop(self):
        super().stop()
        with self._lock:
            self._lock.notify_all()

    @property
    def base_url(self):
        return self.url

    def to_toml(self, name="phone", allowed_users=None):
        """Return the channel's table for pulse.toml."""
        keys = {"type": "telegram", "chat_id": self.chat_id, "token": self.token, "base_url": self.base_url}
        return format_channel_table(name, **keys, allowed_users=allowed_users)

    def send_message(
        self, text, user=None, conversation=None, thread=None, bot=False, kind="message", **fields
    ):
        """Simulate a user's message, in which `@pulse` mentions the bot, and return its post id.

        `thread` is an item of `messages`, a post id or a message id. `fields` are merged into the message.
        """
        parent = self._resolve_post(thread) if thread else {}
        chat = int(conversation or parent.get("chat_id", self.chat_id))
        self.conversations.add(chat)
        self._user_messages.append(post := {"chat_id": chat, "message_id": next(self._message_ids)})
        post["from"] = _build_user(user or self.user) | {"is_bot": bot}
        message = self._build_message(post) | {"text": re.sub(r"@pulse\b", f"@{self.bot['username']}", text)}
        if parent:
            message["reply_to_message"] = self._build_message(parent)
        self._deliver_update({kind: message | fields})
        return self.get_post_id(post)

    def simulate_press(self, label, post, user=None):
        """Press the button `label` of `post`, which is an item of `messages`, a post id or a message id."""
        post = self._resolve_post(post)
        [button] = [button for button in _list_buttons(post) if button["text"] == label]
        query = {"id": f"q{next(self._message_ids)}", "from": _build_user(user or self.user)}
        self.unanswered.add(query["id"])
        query |= {"message": self._build_message(post), "data": button["callback_data"]}
        self._deliver_update({"callback_query": query})

    def replay_events(self):
        """Redeliver every acknowledged update."""
        for update in list(self.acknowledged):
            self._deliver_update(update)

    def get_button_labels(self, post):
        return [button["text"] for button in _list_buttons(self._resolve_post(post))]

    def get_post_id(self, post):
        return f"{post['chat_id']}/{post['message_id']}"

    def migrate_chat(self, chat_id):
        """Simulate the upgrade of the group to the supergroup `chat_id`."""
        self._old_chat_id, self.chat_id = self.chat_id, chat_id

    def get_texts(self):
        """Return the rendered text of each message."""
        return ["".join(_parse_message(message).itertext()) for message in list(self.messages)]

    def list_mentions(self):
        """Return the mentions that would have notified a user."""
        outside_code = (
            re.sub(r"<pre>.*?</pre>", "", message["text"], flags=re.S) for message in self.messages
        )
        return re.findall(r"(?<!\w)@\w+", "\n".join(outside_code))

    def build_error(self, description, **parameters):
        status = {"Unauthorized": 401, "Forbidden": 403, "Not Found": 404, "Too Many Requests": 429}
        status["Conflict"] = 409
        code = status.get(description.partition(":")[0], 400)
        body = {"ok": False, "error_code": code, "description": description}
        return Response(body | ({"parameters": parameters} if parameters else {}), code)

    def build_rate_limit_error(self, seconds):
        return self.build_error(f"Too Many Requests: retry after {seconds}", retry_after=seconds)

    def handle_api_request(self, request):
        bot, _, method = request.path[1:].partition("/")
        if bot != f"bot{self.token}":
            return self.build_error("Unauthorized")
        body = request.json()
        match method:
            case "getMe":
                return _build_result(self.bot)
            case "getUpdates":
                return self._get_updates(body)
            case "answerCallbackQuery" if body["callback_query_id"] in self.unanswered:
                self.unanswered.remove(body["callback_query_id"])
                return _build_result(True)
            case "answerCallbackQuery":
                return self.build_error("Bad Request: query is too old and response timeout expired")
        if body["chat_id"] == self.chat_name:
            body["chat_id"] = str(self.chat_id)
        if str(body["chat_id"]) == str(self._old_chat_id):
            upgraded = "Bad Request: group chat was upgraded to a supergroup chat"
            return self.build_error(upgraded, migrate_to_chat_id=self.chat_id)
        if str(body["chat_id"]) not in map(
            str, (self.chat_id, self.direct_conversation, *self.conversations)
        ):
            return self.build_error("Bad Request: chat not found")
        match method:
            case "getChat":
                return _build_result({"id": int(body["chat_id"]), "title": "Home lab"})
            case "sendMessage":
                return self._post_message(body)
            case "editMessageText":
                return self._edit_message(body)
        return self.build_error("Not Found")

    def _get_updates(self, body):
        if self.webhook:
            return self.build_error("Conflict: can't use getUpdates method while webhook is active")
        while self.unacknowledged and self.unacknowledged[0]["update_id"] < body.get("offset", 0):
            self.acknowledged.append(self.unacknowledged.pop(0))
        self._poll, self.connected = body, True
        self._lock.notify_all()
        self._lock.wait_for(
            lambda: self.unacknowledged or self._poll is not body or self.stopping.is_set(),
            min(body.get("timeout", 0), 50),
        )
        if self._poll is not body:
            return self.build_error("Conflict: terminated by other getUpdates request")
        return None if self.stopping.is_set() else _build_result(self.unacknowledged[:100])

    def _deliver_update(self, update):
        with self._lock:
            self.unacknowledged.append(update | {"update_id": next(self._update_ids)})
            self._lock.notify_all()

    def _build_message(self, post):
        chat = int(post["chat_id"])
        return {
            "message_id": post["message_id"],
            "from": post.get("from", self.bot),
            "chat": {"id": chat, "type": "private" if chat > 0 else "supergroup"},
            "date": int(time.time()),
        }

    def _resolve_post(self, post):
        message_id = post["message_id"] if isinstance(post, dict) else int(str(post).rpartition("/")[2])
        return next(
            candidate
            for candidate in (*self.messages, *self._user_messages)
            if candidate["message_id"] == message_id
        )

    def _post_message(self, body):
        chat = int(body["chat_id"])
        if error_text := _get_validation_error(body):
            return self.build_error(f"Bad Request: {error_text}")
        if body.get("message_thread_id") == 1:  # the General topic
            return self.build_error("Bad Request: message thread not found")
        reply = body.get("reply_parameters", {})
        parent = self._find_post(chat, reply.get("message_id"), self._user_messages)
        if reply and not parent and not reply.get("allow_sending_without_reply"):
            return self.build_error("Bad Request: message to be replied not found")
        if error_response := self.check_rate_limit(chat, 1 if chat > 0 else 3):
            return error_response
        message_id = next(self._message_ids)
        reply_to = parent and parent["message_id"]
        self.messages.append({**body, "message_id": message_id, "reply_to": reply_to, "edits": 0})
        return _build_result({"message_id": message_id, "chat": {"id": chat}})

    def _edit_message(self, body):
        if not (message := self._find_post(int(body["chat_id"]), body["message_id"])):
            return self.build_error("Bad Request: message to edit not found")
        if error_text := _get_validation_error(body) or (
            body["text"] == message["text"] and "message is not modified"
        ):
            return self.build_error(f"Bad Request: {error_text}")
        message.pop("reply_markup", None)  # an edit without reply_markup removes the buttons
        message.update(body, edits=message["edits"] + 1)
        return _build_result({"message_id": message["message_id"]})

    def _find_post(self, chat, message_id, others=()):
        posts = (post for post in (*self.messages, *others) if int(post["chat_id"]) == chat)
        return next((post for post in posts if post["message_id"] == message_id), None)


def _build_user(user):
    name = "Alice" if int(user) == FakeTelegram.user else f"User {user}"
    return {"id": int(user), "is_bot": False, "first_name": name}


def _list_keyboard_rows(message):
    return message.get("reply_markup", {}).get("inline_keyboard", [])


def _list_buttons(message):
    return [button for row in _list_keyboard_rows(message) for button in row]


def _build_result(result):
    return Response({"ok": True, "result": result})


def _parse_message(message):
    if message.get("parse_mode") == "HTML":
        # Telegram replaces control characters with spaces; the XML parser would reject them.
        text = re.sub(r"[\x01-\x08\x0b-\x1f]", " ", message["text"])
        return ElementTree.fromstring(f"<m>{text}</m>")
    root = ElementTree.Element("m")
    root.text = message["text"]
    return root


def _get_validation_error(message):
    if not all(
        button["text"] and 0 < len(button["callback_data"].encode()) <= 64
        for button in _list_buttons(message)
    ):
        return "BUTTON_DATA_INVALID"
    if len(_list_buttons(message)) > 100 or any(len(row) > 8 for row in _list_keyboard_rows(message)):
        return "REPLY_MARKUP_TOO_LONG"
    try:
        root = _parse_message(message)
    except ElementTree.ParseError:
        return "can't parse entities"
    text, entities = "".join(root.itertext()), list(root.iter())[1:]
    if any(entity.tag not in TAGS for entity in entities):
        return "can't parse entities: Unsupported start tag"
    if not text.strip():
        return "message text is empty"
    if count_utf16_units(text) > 4096:
        return "message is too long"
    return "ENTITIES_TOO_LONG" if len(entities) > 100 else None
