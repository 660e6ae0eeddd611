"""Imports and exports agent-pulse's conversation directory, which has one JSON file per conversation."""

import json
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from time import time

from ..models.common.base import PulseError
from ..models.common.home import write_atomically
from ..models.common.paths import is_existing_path
from ..models.common.text import format_count
from ..models.hub.conversations import Conversation, parse_model
from ..models.hub.envelope import PROTOCOL, Envelope, InvalidMessageError
from ..models.hub.registry_file import read_json_object
from ..store import Db, Store
from ..store.hub import conversations

MAX_FILE_BYTES = 256 << 20

_BATCH_SIZE = 200
_BATCH_BYTES = 1 << 20
_SAFE_FILE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,199}")
_ParsedFile = tuple[Path, Conversation, list[Envelope]]


@dataclass
class ConversationImportResult:
    files: int = 0
    conversations: int = 0
    """Counts only new conversations, as `rounds` counts only new rounds."""
    rounds: int = 0
    problems: dict[str, str] = field(default_factory=dict[str, str])
    """The error by file name. A file with an error is skipped entirely."""

    @property
    def summary(self) -> str:
        conversation_count = format_count(self.conversations, "new conversation")
        return f"Imported {conversation_count} and {format_count(self.rounds, 'new round')}"


def import_directory(
    store: Store, directory: Path, agent: str, include: Callable[[Path], bool] = lambda _: True
) -> ConversationImportResult:
    """Add the conversations and rounds that the database lacks. It is idempotent, and modifies no file."""
    with _translate_os_errors(directory):
        files = sorted((file for file in directory.iterdir() if file.suffix.lower() == ".json"), reverse=True)
    files = [file for file in files if include(file)]
    result = ConversationImportResult(files=len(files))
    while files:
        batch = list(_read_batch(files, result))
        with store.write_transaction() as db:
            _merge_batch(db, batch, agent, result)
    return result


def import_changes(store: Store, directory: Path, agent: str) -> ConversationImportResult:
    """Import only files that changed or failed since the last import, so purged conversations stay purged."""
    if not is_existing_path(directory):
        return ConversationImportResult()
    with store.read_transaction() as db:
        state = conversations.load_import_state(db, directory)
    started_at = time() - 2  # some file systems round timestamps to two seconds

    def is_changed(file: Path) -> bool:
        try:
            return file.name in state.problems or file.stat().st_ctime >= state.at
        except OSError:
            return True

    result = import_directory(store, directory, agent, is_changed)
    problems = {name.encode(errors="replace").decode(): reason for name, reason in result.problems.items()}
    with store.write_transaction() as db:
        conversations.IMPORT_STATE.put(db, state.model_copy(update={"at": started_at, "problems": problems}))
    return result


def export_directory(store: Store, directory: Path, agent: str) -> int:
    """Write every conversation to `directory`, overwriting existing files, and return their number."""
    last_id, used_names = "", set[str]()
    with _translate_os_errors(directory):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        while True:
            with store.read_transaction() as db:
                if not (ids := conversations.list_ids_after(db, last_id, _BATCH_SIZE)):
                    return len(used_names)
                for item in conversations.load_conversations(db, ids, agent):
                    rounds, _ = conversations.load_rounds(db, item.conversation_id)
                    document = item.with_rounds(rounds).as_json()
                    del document["roundCount"]
                    file = directory / _allocate_file_name(item.conversation_id, used_names)
                    write_atomically(file, json.dumps(document, indent=2) + "\n")
            last_id = ids[-1]


def _allocate_file_name(conversation_id: str, used_names: set[str]) -> str:
    """Return `ID.json`, as agent-pulse expects. An unsafe or colliding id is replaced by its hash."""
    is_safe = _SAFE_FILE_NAME.fullmatch(conversation_id) and conversation_id.lower() not in used_names
    name = conversation_id if is_safe else f"_{_hash_parts(conversation_id)}"
    used_names.add(name.lower())  # some file systems are case-insensitive
    return f"{name}.json"


def _hash_parts(*parts: object) -> str:
    return sha256(json.dumps(parts).encode()).hexdigest()[:32]


def _read_batch(files: list[Path], result: ConversationImportResult) -> Iterator[_ParsedFile]:
    """Pop and parse files from `files`, up to the size limits of one short transaction."""
    size = file_count = 0
    while files and size < _BATCH_BYTES and file_count < _BATCH_SIZE:
        file = files.pop()
        try:
            conversation = parse_model(Conversation, read_json_object(file, MAX_FILE_BYTES))
            envelopes = list(_build_envelopes(conversation))
        except (ValueError, InvalidMessageError) as error:
            result.problems[file.name] = str(error)
            continue
        size, file_count = size + sum(len(envelope.text) for envelope in envelopes), file_count + 1
        yield file, conversation, envelopes


def _build_envelopes(conversation: Conversation) -> Iterator[Envelope]:
    conversation_id = conversation.conversation_id
    for number, entry in enumerate(conversation.rounds, 1):
        fields = {
            "protocol": PROTOCOL,
            "id": entry.id or f"msg_{_hash_parts(conversation_id, number, entry.sender, entry.timestamp)}",
            "conversationId": conversation_id,
        }
        try:
            yield Envelope.from_fields(fields | entry.model_dump(exclude={"round", "id"}, exclude_none=True))
        except InvalidMessageError as error:
            raise InvalidMessageError(f"round {number}: {error}") from None


def _merge_batch(db: Db, batch: list[_ParsedFile], agent: str, result: ConversationImportResult) -> None:
    """Merge `batch` into the database. The newer version determines a conversation's state."""
    ids = [imported.conversation_id for _, imported, _ in batch]
    current = {stored.conversation_id: stored for stored in conversations.load_conversations(db, ids, agent)}
    message_ids = [item.id for _, _, envelopes in batch for item in envelopes]
    rounds = conversations.RoundImporter(db, message_ids, agent)
    for file, imported, envelopes in batch:
        try:
            rounds.add_rounds(imported, envelopes)
        except InvalidMessageError as error:
            result.problems[file.name] = str(error)
            continue
        result.conversations += imported.conversation_id not in current
        existing = current.get(imported.conversation_id, imported)
        senders = [envelope.sender for envelope in envelopes]
        names = dict.fromkeys([*existing.participants, *imported.participants, *senders])
        newer = existing if existing.last_changed_at >= imported.last_changed_at else imported
        current[imported.conversation_id] = newer.model_copy(update={"participants": list(names)})
    result.rounds += rounds.insert_rounds()
    conversations.save_conversations(db, list(current.values()))


@contextmanager
def _translate_os_errors(directory: Path) -> Generator[None]:
    try:
        yield
    except OSError as error:
        raise PulseError(f"Cannot access the directory {directory}: {error.strerror}") from None
