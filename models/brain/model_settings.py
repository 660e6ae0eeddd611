"""The settings of one model: its API, server, API key, prices and limits."""

import os
from hashlib import sha256
from typing import Annotated, Literal, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    StringConstraints,
    ValidationInfo,
    field_validator,
    model_validator,
)

from ..common.base import normalize_case
from ..common.masking import register_secret
from ..common.secret_variables import DEFAULT_SECRET_VARIABLES
from ..common.times import MINUTE, Duration

DEFAULT_MODEL_NAME = "default"
"""Refers to the model of `[brain]` itself in `fallbacks` and `purposes`."""
MIN_CONTEXT_TOKENS = 2048

Usd = Annotated[float, Field(ge=0, allow_inf_nan=False)]
ModelId = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Vendor(NamedTuple):
    """The company that defines an API."""

    host: str
    key_variable: str
    key_prefixes: tuple[str, ...]
    """Prefixes that only this vendor's API keys have."""


VENDORS = {
    "anthropic": Vendor("api.anthropic.com", DEFAULT_SECRET_VARIABLES["anthropic"]["api_key"], ("sk-ant-",)),
    "openai": Vendor(
        "api.openai.com", DEFAULT_SECRET_VARIABLES["openai"]["api_key"], ("sk-proj-", "sk-svcacct-")
    ),
}


class ModelSettings(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, hide_input_in_errors=True, defer_build=True)

    api: Annotated[Literal["anthropic", "openai"], BeforeValidator(normalize_case)] = "anthropic"
    """The protocol: Anthropic's Messages API or OpenAI's Chat Completions API."""
    model: ModelId
    """The model's name at its provider."""
    api_key: SecretStr | None = None
    """Default: ANTHROPIC_API_KEY or OPENAI_API_KEY, for the vendor's own server."""
    base_url: str | None = None
    """The URL of a compatible server, such as LiteLLM, Ollama or llama.cpp. No API key is required."""
    input_usd_per_mtok: Usd | None = None
    """The price of a million input tokens. Overrides the list price."""
    output_usd_per_mtok: Usd | None = None
    """The price of a million output tokens. Overrides the list price."""
    max_tokens: Annotated[int, Field(ge=1, le=64_000)] = 8000
    """The maximum output tokens of one call, including thinking."""
    context_tokens: Annotated[int, Field(ge=MIN_CONTEXT_TOKENS, le=10_000_000)] | None = None
    """The context size on the server, to which requests are fitted. Default: what Ollama reports."""
    tools: bool = True
    """Whether the model is offered tools."""
    effort: Annotated[Effort | None, BeforeValidator(normalize_case)] = None
    """The reasoning effort. Default: the model's own."""
    timeout: Duration = 2 * MINUTE
    """The timeout of one call. Alerts do not wait that long."""

    @field_validator("base_url")
    @classmethod
    def _normalize_base_url(cls, url: str | None, info: ValidationInfo) -> str | None:
        if url is None:
            return None
        parts = urlsplit(url.strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("expected a URL such as http://127.0.0.1:11434")
        if info.data.get("api") == "openai":
            # This SDK appends no version, and some providers use another path, such as /v1beta/openai.
            path = parts.path.rstrip("/").removesuffix("/chat/completions")
            return parts._replace(path=path or "/v1").geturl()
        # Most servers document their URL with /v1, which this SDK appends itself.
        return parts.geturl().rstrip("/").removesuffix("/v1/messages").removesuffix("/v1")

    @model_validator(mode="after")
    def _validate_model_and_mask_key(self) -> Self:
        if (self.input_usd_per_mtok is None) != (self.output_usd_per_mtok is None):
            raise ValueError("set both input_usd_per_mtok and output_usd_per_mtok, or neither")
        if self.api == "anthropic" and self.effort in ("none", "minimal"):
            raise ValueError(f'effort = "{self.effort}" requires api = "openai"')
        register_secret(self.resolved_api_key)
        key = self.api_key.get_secret_value().strip() if self.api_key else ""
        if self.api == "anthropic" and self.host == VENDORS["openai"].host:
            raise ValueError(f'{self.host} has no Messages API; set api = "openai"')
        for vendor in VENDORS.values():
            if self.host_vendor not in (None, vendor) and key.startswith(vendor.key_prefixes):
                raise ValueError(f"api_key is a key for {vendor.host}, and would be sent to {self.host}")
        return self

    @property
    def host(self) -> str:
        return urlsplit(self.base_url or "").hostname or VENDORS[self.api].host

    @property
    def host_vendor(self) -> Vendor | None:
        """The vendor that runs the server. Anthropic's also has OpenAI's API."""
        return next((vendor for vendor in VENDORS.values() if vendor.host == self.host), None)

    @property
    def is_vendor_hosted(self) -> bool:
        return self.host == VENDORS[self.api].host

    @property
    def api_key_variable(self) -> str | None:
        """The variable that supplies an omitted `api_key`, or None if this server must not get it."""
        return self.host_vendor.key_variable if self.host_vendor else None

    @property
    def resolved_api_key(self) -> str:
        """The API key. It is no field default, or saving the Block would copy the variable into Prefect."""
        configured_key = self.api_key.get_secret_value() if self.api_key else ""
        return (configured_key or os.environ.get(self.api_key_variable or "", "")).strip()

    @property
    def is_anthropic_proxy(self) -> bool:
        """Whether a server other than Anthropic's gets ANTHROPIC_API_KEY, by default or through `api_key`."""
        variable = VENDORS["anthropic"].key_variable
        key = os.environ.get(variable, "").strip()
        gets_key = self.api_key_variable == variable or (bool(key) and key == self.resolved_api_key)
        return gets_key and self.host_vendor is None

    @property
    def missing_key_hint(self) -> str:
        """Names the setting that sends the vendor's key, if its variable is set and this server lacks it."""
        variable = VENDORS[self.api].key_variable
        if self.resolved_api_key or not os.environ.get(variable, "").strip():
            return ""
        return f'if {self.host} is a proxy that needs {variable}, set api_key = {{ env = "{variable}" }}'

    @property
    def has_key_or_url(self) -> bool:
        return bool(self.resolved_api_key or self.base_url)

    @property
    def is_free(self) -> bool:
        return self.input_usd_per_mtok == self.output_usd_per_mtok == 0

    @property
    def fingerprint(self) -> str:
        """A hash of all settings, so that a corrected setting ends the backoff immediately."""
        fields = [getattr(self, name) for name in type(self).model_fields]
        return sha256(repr((self.resolved_api_key, fields)).encode()).hexdigest()[:12]


class AdditionalModelSettings(ModelSettings):
    """A table `[brain.models.NAME]`. It inherits nothing from `[brain]`."""

    model_config = ConfigDict(extra="forbid")


class NamedModel(NamedTuple):
    name: str
    settings: ModelSettings

    @property
    def key_path(self) -> str:
        """The model's table in `pulse.toml`."""
        return "brain" if self.name == DEFAULT_MODEL_NAME else f"brain.models.{self.name}"
