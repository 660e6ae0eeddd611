"""Reads a model's context size from Ollama, which truncates a longer prompt without an error."""

from typing import Any
from urllib.parse import urlsplit

lazy import httpx2

from ...models.brain.model_settings import ModelSettings
from ...models.common.times import MINUTE
from ...utils.threads import run_with_timeout

OLLAMA_PORT = 11434
MAX_LOAD_TIME = MINUTE
DEFAULT_CONTEXT_TOKENS = 4096
"""Ollama's default below 24 GiB of VRAM."""


def is_ollama_url(settings: ModelSettings) -> bool:
    """Return whether the URL suggests a self-hosted Ollama that runs the model itself."""
    has_ollama_address = urlsplit(settings.base_url or "").port == OLLAMA_PORT or settings.host == "ollama"
    return has_ollama_address and not settings.model.endswith("cloud")


def fetch_context_tokens(settings: ModelSettings) -> int | None:
    """Return the context size of the model, which is loaded if necessary, or None if it is not reported."""
    if settings.is_vendor_hosted or not settings.base_url:
        return None
    timeout, key = min(settings.timeout, MAX_LOAD_TIME), settings.resolved_api_key
    try:
        with httpx2.Client(
            base_url=settings.base_url.removesuffix("/v1"),
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=timeout.total_seconds(),
        ) as client:
            return run_with_timeout(timeout, lambda: _read_context_tokens(client, settings.model))
    except Exception:  # another server can respond with anything, and the call itself reports an outage
        return None


def _read_context_tokens(client: httpx2.Client, model: str) -> int | None:
    if (size := _find_loaded_model(client, model)) is None:
        client.post("/api/generate", json={"model": model})  # without a prompt, this only loads the model
        size = _find_loaded_model(client, model)
    return size or None


def _find_loaded_model(client: httpx2.Client, model: str) -> int | None:
    """Return the context size of `model`, which is 0 if Ollama is too old to report it, or None."""
    loaded: list[dict[str, Any]] = client.get("/api/ps").raise_for_status().json()["models"]
    names = (model.lower(), f"{model.lower()}:latest")
    return next(
        (int(entry.get("context_length", 0)) for entry in loaded if entry["name"].lower() in names), None
    )
