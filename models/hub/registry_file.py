"""Loads the registry, with defaults from `PULSE_*` environment variables, and the API token."""

import json
import os
from pathlib import Path
from typing import Any, cast

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ..common.config_errors import ConfigError
from ..common.home import Home
from ..common.paths import is_file
from ..common.token_files import ensure_token
from .registry import AgentRegistry
from .validation_errors import describe_error

TOKEN_FILE = "hub-token"
MAX_REGISTRY_BYTES = 1 << 20

_ENV_VARIABLES = {
    "agent": "PULSE_AGENT_NAME",
    "port": "PULSE_WS_PORT",
    "apiPort": "PULSE_API_PORT",
    "auditLogPath": "PULSE_AUDIT_LOG",
    "conversationsDir": "PULSE_CONV_DIR",
}
_PATH_KEYS = ("auditLogPath", "conversationsDir")


def load_registry(home: Home) -> AgentRegistry:
    """Load the registry: file keys override variables, which override defaults. No file means no peers."""
    file = home.registry
    try:
        data = read_json_object(file, MAX_REGISTRY_BYTES) if file else {}
    except ValueError as error:
        raise ConfigError(str(error), file=str(file)) from None
    from_env = {key: name for key, name in _ENV_VARIABLES.items() if data.get(key) is None and _get_env(name)}
    for key, name in from_env.items():
        # A relative path in an environment variable is relative to the working directory.
        data[key] = Home(Path.cwd()).resolve_path(_get_env(name)) if key in _PATH_KEYS else _get_env(name)
    try:
        return _resolve_paths(AgentRegistry.model_validate(data), home)
    except ValidationError as error:
        problems = (_format_error(detail, from_env) for detail in error.errors())
        raise ConfigError(*problems, file=file.name if file else "the hub's settings") from None


def get_api_token(home: Home, registry: AgentRegistry) -> str:
    """Return `apiToken`, or else a token generated on first use and stored in an owner-only file."""
    if registry.api_token:
        return registry.api_token.get_secret_value()
    return ensure_token(home, TOKEN_FILE)


def read_json_object(file: Path, max_bytes: int) -> dict[str, Any]:
    """Return the JSON object in `file`. Raise `ValueError` with a message that quotes no file content."""
    try:
        if file.stat().st_size > max_bytes:
            raise ValueError(f"larger than {max_bytes >> 20} MiB")
        if not is_file(file):
            raise ValueError("not a file")
        value = json.loads(file.read_bytes())
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON: {error.msg} (line {error.lineno}, column {error.colno})") from None
    except UnicodeDecodeError:
        raise ValueError("not UTF-8 text") from None
    except RecursionError:
        raise ValueError("nested too deeply") from None
    if not isinstance(value, dict):
        raise ValueError("this should be a JSON object, in braces")
    return cast(dict[str, Any], value)


def _get_env(name: str) -> str:
    return os.environ.get(name, "").strip()


def _resolve_paths(registry: AgentRegistry, home: Home) -> AgentRegistry:
    def resolve_fields(entry: Any) -> dict[str, Path]:
        return {name: home.resolve_path(value) for name, value in entry if isinstance(value, Path)}

    peers = {name: peer.model_copy(update=resolve_fields(peer)) for name, peer in registry.peers.items()}
    tls = registry.tls.model_copy(update=resolve_fields(registry.tls))
    return registry.model_copy(update={**resolve_fields(registry), "peers": peers, "tls": tls})


def _format_error(error: ErrorDetails, from_env: dict[str, str]) -> str:
    key, reason = describe_error(error)
    if key in from_env:
        return f"{key}, from {from_env[key]}: {reason}"
    # Secret masking would treat the text after `token:` as a secret.
    return f"{key}{' -' if key.lower().endswith('token') else ':'} {reason}" if key else reason
