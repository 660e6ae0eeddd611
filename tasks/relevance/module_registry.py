"""Makes the modules that a program has registered visible to the `pulse` command."""

from dataclasses import replace

from ...models.relevance.module import RegisteredModules
from ...store.relevance.state import REGISTERED_MODULES
from ..runtime.context import Runtime


def save_registered_modules(runtime: Runtime) -> None:
    """Store the registered modules. They stay until Pulse starts without them."""
    values = {name: getattr(runtime.resolved.extensions, name) for name in RegisteredModules.model_fields}
    with runtime.store.write_transaction() as db:
        REGISTERED_MODULES.put(db, RegisteredModules(**values))


def load_registered_modules(runtime: Runtime) -> Runtime:
    with runtime.store.read_transaction() as db:
        values = dict(REGISTERED_MODULES.get(db) or ())
    if any(values.values()):
        runtime.resolved = runtime.resolved.with_extensions(replace(runtime.resolved.extensions, **values))
    return runtime
