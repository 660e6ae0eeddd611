"""Commands that the LLM derived from free text. One runs only after an allowed user has confirmed it."""

import re
from datetime import datetime
from enum import StrEnum

from ..common.base import Model, PulseError
from ..common.masking import mask_secrets
from ..common.times import MINUTE
from .commands import ChatCommand, Verb

PROPOSAL_TTL = 15 * MINUTE
MAX_PROPOSAL_LENGTH = 600

_NAMED_VERBS = (
    *(Verb.ACK, Verb.SNOOZE, Verb.MUTE, Verb.UNMUTE, Verb.USEFUL, Verb.NOISE),
    *(Verb.PAUSE, Verb.RESUME, Verb.RUN),
)
_ARGUMENT_PATTERNS = {
    Verb.NAG_ADD: r".+",
    Verb.NAG_DONE: r"#?[0-9]+",
    Verb.NAG_SNOOZE: r"#?[0-9]+(?: (?!(?:min(?:ute)?|hour|day|week)s?\b|[ap]m\b).+)?",
    Verb.RESET: r".+",
}


class ProposalState(StrEnum):
    PENDING = "pending"
    CONFIRMED = "confirmed"
    CANCELLED = "cancelled"


class Proposal(Model):
    command: ChatCommand
    conversation: str
    """The only conversation in which it can be confirmed."""
    created_at: datetime
    state: ProposalState = ProposalState.PENDING
    decided_by: str = ""

    def require_pending(self, now: datetime) -> None:
        if self.state is not ProposalState.PENDING:
            raise PulseError(f'"{self.command.to_text()}" was already {self.state} by {self.decided_by}.')
        if not -MINUTE < now - self.created_at < PROPOSAL_TTL:
            raise PulseError(f'"{self.command.to_text()}" has expired; send it as a message to run it.')


def validate_proposed_command(command: ChatCommand) -> None:
    """Raise `PulseError` unless `command` is allowed, and its text alone determines its effect."""
    if pattern := _ARGUMENT_PATTERNS.get(command.verb):
        if not re.fullmatch(pattern, command.arguments, re.IGNORECASE):
            raise PulseError(f"`{command.verb}` lacks its argument. A commitment is given by its number.")
    elif command.verb not in _NAMED_VERBS:
        raise PulseError(f"`{command.verb}` cannot be proposed. Use the other tools to read data.")
    elif not (command.name and command.is_exact):
        raise PulseError(f"`{command.verb}` needs a known name, followed by valid arguments.")
    text = command.to_text()
    if not text.isprintable() or mask_secrets(text) != text:
        raise PulseError("The command contains a secret or an unprintable character, so it cannot be shown.")
