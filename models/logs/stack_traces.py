"""Recognizes the stack traces of common runtimes and finds their root cause."""

import re
from collections.abc import Iterable

TRACEBACK = "Traceback (most recent call last)"
CRASH = re.compile(
    r"panic: |fatal error: |Exception in thread |Unhandled exception\. "  # Go, Java, Python, .NET
    r"|thread '.{0,200}' (?:\(\d+\) )?panicked"  # Rust
    r"|\S{1,400}\.rb:\d+:in [`'].{1,200}?': .* \([A-Z][\w:]*+\)$"  # Ruby
    r"|terminate called |libc\+\+abi: terminating "  # C++
    r"| *\+ Exception Group Traceback"
)
"""The start of a trace that the runtime printed without a logger."""
CRASH_STEMS = (r"\brb\b", r"\bterminat(?:e|ing)\b")
"""With `ERROR_STEMS`, every line that `CRASH` matches contains one of these within a word."""
ENTRY_FRAME = re.compile(
    r'\s*File "[^"]*", line \d+(?:, in (?:<module>|_run_module_as_main|_bootstrap\w*))?$'
)
"""The outermost frame of an uncaught Python exception. A logged trace starts at the frame that caught it."""
EXCEPTION_CONTEXT = re.compile(
    r"fail|error|except|unable|cannot|could ?n|can't|retry|retri|attempt|ignor|skip|fall(?:ing )?back"
    r"|time(?:d )?out|invalid|unexpected|unavailable|unreachable|refus|denied|lost|problem|\bwhile\b|:\s*$",
    re.I,
)
"""The wording of a warning that was logged for an exception."""
CHAINED = re.compile(r"During handling of the above exception|The above exception was the direct cause")
_CODE_AND_COLON = r"(?: \[\w+\]| \(\w+\)(?=:))?(?::|$)"  # Node's error code, or .NET's HRESULT
EXCEPTION = re.compile(rf"(?:[\w$]+[.\\])*+[\w$]*?(?:Error|Exception|Throwable|Warning){_CODE_AND_COLON}")
LOGGED_EXCEPTION = re.compile(
    rf"(?:(?:[a-z]\w*\.){{2,}}[A-Z][\w$]*|(?:[A-Z]\w*\.)+\w*Exception){_CODE_AND_COLON}"
)
"""Java and .NET loggers print this under a record of any level. A crash has other words before it."""
_DETAIL_LABEL = (
    "(?:DETAIL|HINT|STATEMENT|CONTEXT|QUERY|TIPP|ANWEISUNG|ZUSAMMENHANG|ANFRAGE|DÉTAIL|ASTUCE|INSTRUCTION"
    "|CONTEXTE|REQUÊTE|DETALLE|SENTENCIA|CONTEXTO|CONSULTA|DETTAGLI|SUGGERIMENTO|ISTRUZIONE|CONTESTO"
    "|ПОДРОБНОСТИ|ПОДСКАЗКА|ОПЕРАТОР|КОНТЕКСТ|ЗАПРОС) ?:  "  # noqa: RUF001
)
DETAIL = re.compile(f" {_DETAIL_LABEL}")
"""PostgreSQL's detail lines for the preceding record."""
FRAME = re.compile(
    r'\s*(?:at [\w$<].*[)\d]$|File ".*", line \d|Caused by:(?: |$)|Suppressed: '
    r"|\.\.\. \d+ (?:more|common frames)|stack (?:backtrace|traceback):$"
    r"|note: (?:run with `RUST_|Some details)|\d+[.:] (?:\S{1,200}::|.{1,2000} @ 0x)"
    r"|---> |--- End of |#\d+ [/{\[A-Z]|thrown in |Stack trace:|\[stacktrace\]|\[previous exception\]"
    r"|Next [\w\\]+: |goroutine \d+ \[|created by \S+|\[signal SIG|exit status \d+$|from \S+:\d+:in "
    r"|(?:panic|[\w./-]{1,200}\.[\w.()*\[\]]{1,200})\([^()]*\)$)"
)
"""A line that occurs only inside a trace."""
PREFIXED_FRAME = re.compile(
    r'(?<!\S)(?:Traceback \(most recent call last\):$|File "[^"]*", line \d|at [\w$.<>/]+\([^()]*\)$'
    rf"|Caused by: [\w$]+\.|\.\.\. \d+ more$|PHP Stack trace:|PHP +\d+\. |{_DETAIL_LABEL})"
)
"""A trace line that follows a logger header, as in OpenStack, logcat and PostgreSQL."""

_PYTHON_FRAME = re.compile(r'File "[^"]*", line \d+(?:, in (\S+))?')
_OTHER_FRAME = re.compile(
    r"at (?:async |new )?([\w$.<>]+) ?\(|(?!runtime[./])([\w./-]{1,200}\.[\w.()*]{1,200})\([^()]*\)$"
)
_CAUSE = re.compile(r"(?:Caused by: |---> |what\(\): +|(?=panic: |fatal error: ))(.+)")
_RUST_PANIC_LOCATION = re.compile(r" panicked at \S{1,400}:\d+:\d+:$")


def is_cause_deferred(first_line: str) -> bool:
    """Return whether `first_line` starts a trace whose root cause is the next line without indentation."""
    return first_line.endswith(f"{TRACEBACK}:") or bool(_RUST_PANIC_LOCATION.search(first_line))


class RootCause:
    """The root error of a trace and the function that raised it, updated line by line."""

    __slots__ = ("awaits_exception", "cause", "function")

    def __init__(self, lines: Iterable[str] = ()) -> None:
        self.cause = ""
        self.function = ""
        self.awaits_exception = False
        """Python names the exception after the frames, in the first line that is not indented."""
        for line in lines:
            self.process_line(line)

    def process_line(self, line: str) -> None:
        text = line.strip()
        if frame := _PYTHON_FRAME.match(text):
            self.awaits_exception, self.function = True, frame[1] or ""
        elif text.startswith(TRACEBACK):
            self.awaits_exception = True
        elif self.awaits_exception:
            if text and not line[0].isspace():
                self.awaits_exception, self.cause = False, text
        elif cause := _CAUSE.match(text):
            self.cause, self.function = cause[1], ""
        elif not self.cause and (EXCEPTION.match(text) or LOGGED_EXCEPTION.match(text)):
            self.cause = text
        elif not self.function and (frame := _OTHER_FRAME.match(text)):
            self.function = (frame[1] or frame[2]).rpartition(".")[2]
