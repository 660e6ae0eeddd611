"""An offer of an action, and the token with which a button or a form refers to it."""

import json
import re
from dataclasses import dataclass
from hashlib import sha256
from typing import NamedTuple

from ..common.base import PulseError
from ..incidents.incident import Incident
from .settings import Action

_TOKEN = re.compile(r"([0-9]{1,18})\.([0-9]{1,6})\.([0-9a-f]{10})\.([0-9a-f]{16})")


class OfferToken(NamedTuple):
    """Fits a button's 64 bytes whatever the action's name. It is not a credential."""

    incident_id: int
    attempt: int
    name_digest: str
    fingerprint: str

    def __str__(self) -> str:
        return ".".join(map(str, self))

    @classmethod
    def parse_text(cls, text: str) -> OfferToken:
        if not (match := _TOKEN.fullmatch(text)):
            raise PulseError("the offer's token is malformed")
        return cls(int(match[1]), int(match[2]), match[3], match[4])


@dataclass(frozen=True)
class ActionOffer:
    """One attempt of an action for one incident. It can be approved once."""

    name: str
    action: Action
    incident: Incident
    host: str
    """The check's host under `[hosts]`."""
    attempt: int

    @property
    def fingerprint(self) -> str:
        """A hash of all that determines what runs. `opened_at` distinguishes the ids of two databases."""
        action, incident = self.action, self.incident
        process = [action.command, str(action.directory), action.pass_environment, str(action.timeout)]
        return _compute_digest([self.name, self.host, incident.check, str(incident.opened_at), *process], 16)

    @property
    def token(self) -> OfferToken:
        return OfferToken(self.incident.id, self.attempt, compute_name_digest(self.name), self.fingerprint)


def compute_name_digest(name: str) -> str:
    return _compute_digest(name, 10)


def _compute_digest(value: object, length: int) -> str:
    return sha256(json.dumps(value).encode()).hexdigest()[:length]
