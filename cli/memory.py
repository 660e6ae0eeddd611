"""`pulse memory`"""

from typing import Annotated

from cyclopts import App, Parameter

from ..models.common.base import PulseError
from ..models.common.text import truncate_text
from ..tasks.signals.memory import delete_memory, get_memory, list_memories, set_memory
from .common import JsonFlag, console, format_local_time, open_runtime, print_json, print_table, sanitize_text

app = App(name="memory", help="Store key-value notes whose changes are signals.", help_format="plaintext")
_Text = Annotated[str, Parameter(allow_leading_hyphen=True)]


@app.command(name="set")
def set_value(namespace: str, key: str, value: _Text, /) -> None:
    """Store a value. A change is a signal for the modules that subscribe to the namespace.

    Parameters
    ----------
    namespace
        A name such as /mem/homework.
    key
        The value's name within the namespace.
    value
        Text. Secrets in it are masked.
    """
    runtime = open_runtime()
    modules = runtime.resolved.modules
    if not (signal := set_memory(runtime, namespace, key, value)):
        console.print("The value is unchanged.")
    elif names := [name for name, module in modules.items() if module.matches_signal(signal)]:
        console.print(f"Stored, and signalled to {', '.join(names)}.")
    else:
        console.print("Stored. No module has this namespace in its memory_namespaces.")


@app.command(name="get")
def print_value(namespace: str, key: str, /, *, json: JsonFlag = False) -> None:
    """Print a value."""
    if (value := get_memory(open_runtime(), namespace, key)) is None:
        raise _build_not_found_error(namespace, key)
    if json:
        print_json([{"namespace": namespace, "key": key, "value": value}])
    else:
        console.print(sanitize_text(value), soft_wrap=True)


@app.command(name="list")
def list_values(namespace: str | None = None, /, *, json: JsonFlag = False) -> None:
    """List the memories of a namespace and of those below it, or all."""
    runtime = open_runtime()
    memories, zone = list_memories(runtime, namespace), runtime.config.timezone
    if json:
        print_json(memories)
    elif memories:
        rows: list[list[str]] = []
        for memory in memories:
            changed_at = format_local_time(memory.changed_at, zone)
            rows.append([memory.namespace, memory.key, truncate_text(memory.value, 80), changed_at])
        print_table(("Namespace", "Key", "Value", "Changed"), rows)
    else:
        console.print("No memories. Store one with `pulse memory set NAMESPACE KEY VALUE`.")


@app.command(name="delete")
def delete_value(namespace: str, key: str, /) -> None:
    """Delete a value. The deletion is a signal too."""
    if not delete_memory(open_runtime(), namespace, key):
        raise _build_not_found_error(namespace, key)
    console.print("Deleted.")


def _build_not_found_error(namespace: str, key: str) -> PulseError:
    return PulseError(f"there is no memory {key!r} in {namespace!r}; `pulse memory list` shows them all")
