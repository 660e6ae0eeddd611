"""`pulse ask`"""

import sys
from json import detect_encoding

from ..deployments.catalogue import build_deployments
from ..models.brain.errors import ModelCallError
from ..models.common.base import PulseError
from ..tasks.chat.ingest import MAX_MESSAGE_LENGTH
from ..tasks.chat.questions import answer_question
from .common import JsonFlag, open_runtime, print_json, print_line


def ask(*text: str, json: JsonFlag = False) -> int:
    """Ask the LLM a question, with the data and the read-only tools that it has in chat. It changes nothing.

    Exits with 0 if the LLM answered, 1 if it did not, and 2 for a usage or configuration error.

    Parameters
    ----------
    text
        The question. Without it, the question is read from a pipe.
    """
    question = " ".join(text)
    if not text and not sys.stdin.isatty():
        # A character has at most 4 bytes, so a longer input is still rejected.
        content = sys.stdin.buffer.read(4 * MAX_MESSAGE_LENGTH + 4)
        question = content.decode(detect_encoding(content), errors="replace")
    if not (text or question.strip()):
        raise PulseError("TEXT is required, as in `pulse ask why is nas failing?`")
    runtime = open_runtime()
    try:
        response = answer_question(runtime, question, build_deployments(runtime.resolved))
    except ModelCallError as error:
        print(f"LLM unavailable: {error}.", file=sys.stderr)
        return 1
    if json:
        print_json([{"answer": response.text} | response.event_data])
    else:
        print_line(response.text)
    return 0
