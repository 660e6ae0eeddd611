"""The `[brain]` table."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Self, cast, override

from pydantic import BeforeValidator, Field, StringConstraints, model_validator

from ..common.addresses import is_loopback
from ..common.base import ConfigSection, Model, coerce_to_list
from ..common.config_errors import format_unknown_name, validate_table
from .model_settings import (
    DEFAULT_MODEL_NAME,
    VENDORS,
    AdditionalModelSettings,
    ModelId,
    ModelSettings,
    NamedModel,
    Usd,
)

DEFAULT_MODEL_ID = "claude-haiku-5-5"
FALLBACK_MAX_TOKENS = 2000
"""The lowest value to which `max_tokens` is reduced to fit the budget or a server's limit."""
MAX_MODELS = 10

ModelNames = Annotated[tuple[str, ...], BeforeValidator(coerce_to_list)]


class PurposeModels(ConfigSection):
    """The models to try for each purpose, in order. A list replaces the default model and `fallbacks`."""

    diagnosis: ModelNames = ()
    """Diagnoses of alerts and checks."""
    heartbeat: ModelNames = ()
    """The heartbeat."""
    chat: ModelNames = ()
    """Questions in chat."""
    task: ModelNames = ()
    """Scheduled tasks."""
    digest: ModelNames = ()
    """Digests."""
    briefing: ModelNames = ()
    """The briefing."""
    module: ModelNames = ()
    """The questions of modules."""
    curate: ModelNames = ()
    """Session notes."""
    peer: ModelNames = ()
    """Requests from peers."""


class BrainSettings(ModelSettings):
    """The fields of the `Brain` Block, in a separate class so that short commands need not import Prefect."""

    model: ModelId = DEFAULT_MODEL_ID
    """The model's name at its provider."""
    monthly_budget_usd: Usd = 5
    """A call starts only if its maximum cost fits in the remaining budget."""
    max_calls_per_day: Annotated[int, Field(ge=0)] = 100
    """The daily call limit for models with no known price."""
    max_turns: Annotated[int, Field(ge=1, le=20)] = 4
    """The maximum number of replies in one conversation. With 1, the LLM gets no tools."""
    models: Annotated[
        dict[Annotated[str, StringConstraints(min_length=1, max_length=64)], AdditionalModelSettings],
        Field(max_length=MAX_MODELS),
    ] = {}
    """More models, by the name that `fallbacks` and `purposes` use."""
    fallbacks: ModelNames = ()
    """The models to try, in order, when the default model fails or exceeds the budget."""
    purposes: PurposeModels = PurposeModels()
    """The models to try for a purpose, in place of the default model and `fallbacks`."""

    @model_validator(mode="after")
    def _validate_model_names(self) -> Self:
        if self.api == "openai" and self.is_vendor_hosted and self.model == DEFAULT_MODEL_ID:
            raise ValueError('set model, since api = "openai" has no default model')
        if DEFAULT_MODEL_NAME in self.models:
            raise ValueError(f"models.{DEFAULT_MODEL_NAME}: this name is reserved for the model of [brain]")
        known = [DEFAULT_MODEL_NAME, *self.models]
        lists = {"fallbacks": self.fallbacks} | {f"purposes.{key}": names for key, names in self.purposes}
        for key, names in lists.items():
            if unknown := [name for name in names if name not in known]:
                problem = format_unknown_name("model", unknown[0], known)
                raise ValueError(f"{key}: {problem} (each name needs a table [brain.models.NAME])")
        return self

    @property
    @override
    def api_key_variable(self) -> str | None:
        """`ANTHROPIC_API_KEY` also serves a loopback Messages API proxy, unless a model is at Anthropic."""
        vendor = VENDORS["anthropic"]
        is_local_proxy = self.api == "anthropic" and is_loopback(self.host)
        if is_local_proxy and all(other.host != vendor.host for other in self.models.values()):
            return vendor.key_variable
        return super().api_key_variable

    @property
    def is_configured(self) -> bool:
        return bool(self.list_used_models())

    def select_models(self, purpose: str = "") -> list[NamedModel]:
        """Return the models to try, in order, for a `purpose` as in `pulse cost`, such as `task NAME`."""
        key = "diagnosis" if purpose == "request" else purpose.partition(" ")[0]
        names: tuple[str, ...] = dict(self.purposes).get(key) or (DEFAULT_MODEL_NAME, *self.fallbacks)
        # Any other model without an API key is kept, so that its failure is reported.
        return [
            NamedModel(name, self.models.get(name, self))
            for name in dict.fromkeys(names)
            if name != DEFAULT_MODEL_NAME or self.has_key_or_url
        ]

    def list_used_models(self) -> list[NamedModel]:
        purposes = ["", *PurposeModels.model_fields]
        return list({model.name: model for key in purposes for model in self.select_models(key)}.values())


class RecordedSettings(Model):
    """The settings of the running service, for commands that can't load its Block or environment."""

    model: str
    monthly_budget_usd: float
    max_calls_per_day: int
    used_models: tuple[str, ...] = (DEFAULT_MODEL_NAME,)
    diagnosis_models: tuple[str, ...] = (DEFAULT_MODEL_NAME,)
    diagnosis_model_id: str = ""

    @classmethod
    def from_settings(cls, settings: BrainSettings) -> RecordedSettings:
        diagnosis_models = settings.select_models("diagnosis")
        return cls(
            model=settings.model,
            monthly_budget_usd=settings.monthly_budget_usd,
            max_calls_per_day=settings.max_calls_per_day,
            used_models=tuple(model.name for model in settings.list_used_models()),
            diagnosis_models=tuple(model.name for model in diagnosis_models),
            diagnosis_model_id=diagnosis_models[0].settings.model if diagnosis_models else "",
        )


def parse_brain_settings(table: Mapping[str, Any]) -> BrainSettings:
    """Parse `[brain]` without Prefect. An `{ env = "NAME" }` whose variable is unset counts as omitted."""
    values = _resolve_variables({key: value for key, value in table.items() if key != "block"})
    return validate_table(BrainSettings, values, "brain")


def _resolve_variables(table: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in table.items():
        match value:
            case {"env": str(name)} if os.environ.get(name):
                values[key] = os.environ[name]
            case {"env": str(name)} if key == "model":  # a required key
                values[key] = f"${name}"
            case {"env": str()}:
                pass
            case dict():
                values[key] = _resolve_variables(cast(dict[str, Any], value))
            case list():
                items = {str(index): item for index, item in enumerate(cast(list[object], value))}
                values[key] = list(_resolve_variables(items).values())
            case _:
                values[key] = value
    return values
