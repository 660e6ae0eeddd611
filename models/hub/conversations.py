"""Conversations in agent-pulse's format, and their state transitions."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, PlainSerializer, ValidationError
from pydantic_core import PydanticSerializationError, to_json

from ..common.base import Model, normalize_case
from ..common.masking import Masked, mask_secrets
from .api_responses import CamelCaseModel
from .envelope import BROADCAST_ADDRESS, InvalidMessageError, encode_json, format_wire_time, validate_id
from .validation_errors import describe_error, find_typo

MAX_PAGE_SIZE = 1000
MAX_METADATA_BYTES = 1 << 16


class ConversationState(StrEnum):
    ACTIVE = "active"
    PARKED = "parked"
    COMPLETE = "complete"
    TIMEOUT = "timeout"


def parse_model[M: BaseModel](model: type[M], data: Mapping[str, Any]) -> M:
    """Validate `data` as `model`, treating null as missing. Raise `InvalidMessageError` naming the key."""
    try:
        return model.model_validate({key: value for key, value in data.items() if value is not None})
    except ValidationError as error:
        raise InvalidMessageError(": ".join(describe_error(error.errors()[0]))) from None


def parse_request[M: BaseModel](model: type[M], body: Mapping[str, Any]) -> M:
    """Validate `body` as `model`. Reject misspelled keys, which would go unnoticed since all are optional."""
    keys = [field.alias or name for name, field in model.model_fields.items()]
    if typo_error := find_typo((key for key in body if key not in model.model_fields), keys):
        raise InvalidMessageError(typo_error)
    return parse_model(model, body)


def _validate_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    try:
        size = len(to_json(metadata))
        encode_json(metadata)
    except PydanticSerializationError, ValueError:
        raise ValueError("is nested too deeply, or contains NaN or invalid Unicode") from None
    if size > MAX_METADATA_BYTES:
        raise ValueError(f"has {size:,} bytes; the limit is {MAX_METADATA_BYTES:,}")
    return metadata


def _to_utc(timestamp: datetime) -> datetime:
    """Convert `timestamp` to UTC. A naive value is local time, as in JavaScript."""
    try:
        return timestamp.astimezone(UTC)
    except OverflowError, OSError:
        raise ValueError("the timestamp is out of range") from None


_WIRE_TIME_SERIALIZER = PlainSerializer(format_wire_time, when_used="json")
WireTimestamp = Annotated[datetime, AfterValidator(_to_utc), _WIRE_TIME_SERIALIZER]
WireId = Annotated[str, AfterValidator(validate_id)]
Metadata = Annotated[dict[str, Any], AfterValidator(_validate_metadata)]
CaseInsensitiveState = Annotated[ConversationState, BeforeValidator(normalize_case)]


class ConversationRound(CamelCaseModel):
    """One message of a conversation."""

    round: int = 0
    id: WireId | None = None
    sender: WireId = Field(alias="from")
    to: WireId = BROADCAST_ADDRESS
    type: WireId = "message"
    timestamp: Any = None
    """The sender's value, unparsed."""
    payload: Any = None

    @property
    def text(self) -> str:
        return format_payload(self.payload)


def format_payload(payload: Any) -> str:
    """Return the subject and body of `payload` as text, or its JSON if it has no body."""
    match payload:
        case {"subject": str(subject), "body": str(body)} if not body.startswith(subject):
            return f"{subject}\n{body}"
        case {"body": str(body)} | str(body):
            return body
        case _:
            return encode_json(payload)


class Conversation(CamelCaseModel):
    """Each state transition returns an updated copy."""

    conversation_id: WireId
    type: WireId = "request"
    participants: list[WireId] = []
    status: CaseInsensitiveState = ConversationState.ACTIVE
    created_at: WireTimestamp
    updated_at: WireTimestamp | None = None
    parked_at: WireTimestamp | None = None
    resume_at: WireTimestamp | None = None
    resume_reason: Masked | None = None
    resumed_at: WireTimestamp | None = None
    metadata: Metadata | None = None
    round_count: int = 0
    """The total number of rounds. `rounds` may contain only one page."""
    rounds: list[ConversationRound] = []

    @property
    def last_changed_at(self) -> datetime:
        return self.updated_at or self.created_at

    def mark_parked(self, now: datetime, until: datetime | None = None, reason: str | None = None) -> Self:
        """Return a parked copy, which still accepts rounds and never times out."""
        since = self.parked_at if self.status is ConversationState.PARKED else now
        parking = {"parked_at": since, "resume_at": until, "resume_reason": reason}
        return self._with_status(ConversationState.PARKED, now, **parking)

    def mark_active(self, now: datetime) -> Self:
        is_active = self.status is ConversationState.ACTIVE
        return self if is_active else self._with_status(ConversationState.ACTIVE, now, resumed_at=now)

    def mark_complete(self, now: datetime) -> Self:
        is_complete = self.status is ConversationState.COMPLETE
        return self if is_complete else self._with_status(ConversationState.COMPLETE, now)

    def apply_timeouts(self, now: datetime, timeout: timedelta) -> Self:
        """Resume a parked conversation at `resume_at`, and time out an active one idle for `timeout`."""
        if self.status is ConversationState.PARKED and self.resume_at and self.resume_at <= now:
            return self.mark_active(now)
        if self.status is ConversationState.ACTIVE and self.last_changed_at <= now - timeout:
            # Keep the change time, so that a timeout affects neither the list order nor retention.
            return self._with_status(ConversationState.TIMEOUT, self.last_changed_at)
        return self

    def _with_status(self, status: ConversationState, now: datetime, **changes: object) -> Self:
        cleared = {"parked_at": None, "resume_at": None, "resume_reason": None}
        return self.model_copy(update={"status": status, "updated_at": now, **cleared, **changes})

    def with_rounds(self, rounds: list[ConversationRound]) -> Self:
        return self.model_copy(update={"rounds": rounds})

    def as_json(self) -> dict[str, Any]:
        """Return a dict for the `json` module. Pydantic's serializer rejects some text in payloads."""
        rounds = [entry.model_dump(exclude_none=True) for entry in self.rounds]
        return self.model_dump(mode="json", exclude={"rounds"}, exclude_none=True) | {"rounds": rounds}


class ConversationImportState(Model):
    folder: str
    at: float = 0
    """The Unix time of the import."""
    problems: dict[str, str] = {}
    """The error by file name."""


class ConversationList(CamelCaseModel):
    conversations: list[Conversation]
    total: int = 0
    """The number of matches, regardless of `limit`."""


class CreateConversationRequest(CamelCaseModel):
    """The body of `POST /conversations`."""

    conversation_id: WireId | None = None
    type: WireId = "request"
    participants: list[WireId] = Field(default=[], max_length=1000)
    metadata: Metadata = {}

    def build_conversation(self, conversation_id: str, agent: str, now: datetime) -> Conversation:
        return Conversation(
            conversation_id=conversation_id,
            type=self.type,
            participants=self.participants or [agent],
            metadata=self.metadata,
            created_at=now,
        )


class ParkRequest(CamelCaseModel):
    """The body of `POST /conversations/ID/park`."""

    resume_at: WireTimestamp | None = None
    resume_reason: Annotated[str, Field(max_length=2000), AfterValidator(mask_secrets)] | None = None


class ConversationListQuery(CamelCaseModel):
    """The query of `GET /conversations`."""

    status: CaseInsensitiveState | None = None
    limit: int = Field(default=100, ge=1, le=MAX_PAGE_SIZE)
    offset: int = Field(default=0, ge=0, lt=1 << 31)
    rounds: bool = True


class RoundsQuery(CamelCaseModel):
    """The query of `GET /conversations/ID`."""

    after: int = Field(default=0, ge=0, lt=1 << 31)
    """The number of the last round that the caller already has."""
