"""The `Brain` Block, and the LLM client for each API."""

from typing import Any

from prefect.blocks.core import Block, schema_extra
from pydantic import ConfigDict

from ...models.brain.errors import ModelCallError, ModelErrorReason, merge_failures
from ...models.brain.model_settings import NamedModel
from ...models.brain.settings import BrainSettings
lazy from .anthropic_api import AnthropicClient
lazy from .client import ModelClient
lazy from .openai_api import OpenAiClient


def build_client(model: NamedModel) -> ModelClient:
    return OpenAiClient(model) if model.settings.api == "openai" else AnthropicClient(model)


def _extend_schema(schema: dict[str, Any], block_class: type[Block]) -> None:
    """Mark all of `models` as secret: Prefect's own path, `models.api_key`, matches no key of a dict."""
    schema_extra(schema, block_class)
    schema["secret_fields"] = [path.replace("models.api_key", "models.*") for path in schema["secret_fields"]]


class Brain(Block, BrainSettings):  # pyright: ignore[reportIncompatibleMethodOverride] (Block's own)
    """The LLM that Pulse calls, and its budget."""

    model_config = ConfigDict(json_schema_extra=_extend_schema, defer_build=False)

    _block_type_name = "Pulse Brain"
    _block_type_slug = "pulse-brain"

    def verify_connection(self, purpose: str = "") -> str:
        """Verify, at no cost, that a model for `purpose` is available. Raise `ModelCallError` if none is."""
        failures: dict[str, ModelCallError] = {}
        for model in self.select_models(purpose):
            try:
                return build_client(model).verify_connection()
            except ModelCallError as error:
                failures[model.name] = error
        if failures:
            raise merge_failures(failures)
        message = f"no LLM is configured; set {self.api_key_variable} or brain.base_url"
        raise ModelCallError(ModelErrorReason.NO_MODEL, message)
