"""Formats offers, results and command output for notifications."""

import shlex

from ..chat.commands import Verb
from ..common.masking import mask_secrets
from ..common.text import remove_control_characters
from ..notifications.notification import Button, MessageSection
from .offers import ActionOffer
from .runs import ActionRun

MAX_OUTPUT_LENGTH = 2000


def format_offer_command(offer: ActionOffer) -> str:
    """Return the `pulse action` command that approves `offer`."""
    check = offer.incident.check
    check_option = ["--check", check] if offer.action.checks != (check,) else []
    attempt_option = ["--attempt", str(offer.attempt)] if offer.attempt > 1 else []
    return shlex.join(["pulse", "action", offer.name, *check_option, *attempt_option])


def build_offer_section(offer: ActionOffer) -> MessageSection:
    lines = (offer.action.description, f"Runs only after approval: {format_offer_command(offer)}")
    return MessageSection(
        heading=f"Action: {offer.name}",
        text="\n".join(filter(None, lines)),
        quote=offer.action.masked_command,
        is_about_action=True,
    )


def build_approval_button(offer: ActionOffer) -> Button:
    label = f"Run {offer.name}" + (" again" if offer.attempt > 1 else "")
    return Button(label=label, action=f"{Verb.APPROVE}:{offer.token}")


def build_result_section(run: ActionRun, heading: str = "") -> MessageSection:
    return MessageSection(heading=heading, text=run.explanation, quote=run.output, is_about_action=True)


def format_output(stdout: str, stderr: str) -> str:
    """Return both streams, masked, with at most `MAX_OUTPUT_LENGTH` characters from their two ends."""
    masked = mask_secrets("\n".join(filter(None, (stdout.strip(), stderr.strip()))))
    text, half_length = remove_control_characters(masked), (MAX_OUTPUT_LENGTH - 3) // 2
    return text if len(text) <= MAX_OUTPUT_LENGTH else f"{text[:half_length]}\n…\n{text[-half_length:]}"
