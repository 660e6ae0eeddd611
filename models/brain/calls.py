"""The record of an LLM call, and totals of such records."""

from datetime import date, datetime
from enum import StrEnum

from pydantic import NonNegativeInt

from ..common.base import Model
from ..common.text import format_count


class TokenUsage(Model):
    input: NonNegativeInt
    """Includes cached tokens."""
    output: NonNegativeInt
    cache_read: NonNegativeInt = 0
    cache_write: NonNegativeInt = 0


class CallState(StrEnum):
    RESERVED = "reserved"
    """The call is in progress, or its usage was never reported. It counts at its maximum cost."""
    SETTLED = "settled"
    REJECTED = "rejected"
    """The call never reached the LLM, and costs nothing."""


class ModelCall(Model):
    started_at: datetime
    purpose: str
    routine: bool
    model: str
    usd: float | None
    """None when the model's price is not known."""
    wake_id: int | None = None

    id: int = 0
    state: CallState = CallState.RESERVED
    input_tokens: int = 0
    output_tokens: int = 0


class Reservation(Model):
    """The maximum cost of a call that is in flight."""

    call_id: int
    usd: float
    routine: bool
    started_at: datetime
    expires_at: datetime


class Spend(Model):
    """Totals of LLM calls, excluding rejected calls."""

    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    usd: float = 0
    reserved_usd: float = 0
    """The part of `usd` that is a reserved maximum, not an actual cost."""
    unpriced_calls: int = 0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def add_call(self, call: ModelCall) -> Spend:
        return Spend(
            calls=self.calls + 1,
            input_tokens=self.input_tokens + call.input_tokens,
            output_tokens=self.output_tokens + call.output_tokens,
            usd=self.usd + (call.usd or 0),
            reserved_usd=self.reserved_usd + (call.usd or 0) * (call.state is CallState.RESERVED),
            unpriced_calls=self.unpriced_calls + (call.usd is None),
        )

    def __add__(self, other: Spend) -> Spend:
        return Spend(**{name: getattr(self, name) + getattr(other, name) for name in Spend.model_fields})

    def __str__(self) -> str:
        price = "price unknown" if self.calls and self.unpriced_calls == self.calls else format_usd(self.usd)
        return f"{format_count(self.calls, 'call')}, {format_count(self.tokens, 'token')}, {price}"


class DaySpend(Spend):
    day: date


def format_usd(usd: float) -> str:
    """Format `usd` with enough digits for a diagnosis that costs $0.0005."""
    return f"${usd:,.2f}" if usd >= 1 or round(usd, 2) == usd else f"${usd:.4f}"
