"""Token prices. List prices are bundled with genai-prices, and never fetched."""

import json
from contextlib import suppress
from itertools import product
from typing import Any

lazy from genai_prices import Usage, calc_price

from ...models.brain.calls import TokenUsage
from ...models.brain.model_settings import ModelSettings
from ...models.brain.settings import parse_brain_settings
from ...models.config.settings import Table

TYPICAL_DIAGNOSIS_USAGE = TokenUsage(input=2000, output=300)
"""An estimate for one call with evidence, tool definitions and a short answer."""
PROMPT_OVERHEAD_TOKENS = 1000
"""The tokens that the API adds to a request, such as its tool use instructions."""
WORST_CASE_PRICES = {"input_usd_per_mtok": 15, "output_usd_per_mtok": 75}
"""The highest list price of a Claude model. It is assumed for a proxy until it names its model."""


def compute_cost(settings: ModelSettings, tokens: TokenUsage, actual_model: str = "") -> float | None:
    """Return the cost of `tokens` in USD, or None if neither `settings` nor the price list has a price."""
    if settings.input_usd_per_mtok is not None and settings.output_usd_per_mtok is not None:
        micro_usd = tokens.input * settings.input_usd_per_mtok + tokens.output * settings.output_usd_per_mtok
        return micro_usd / 1e6

    usage = Usage(
        input_tokens=tokens.input,
        output_tokens=tokens.output,
        cache_read_tokens=tokens.cache_read,
        cache_write_tokens=tokens.cache_write,
    )
    # A reseller in the price list has its own prices. With "litellm", the provider is inferred from the
    # model's name, with or without a prefix like `openai/`.
    providers: list[dict[str, Any]] = [{"provider_id": "litellm"}]
    if settings.base_url:
        providers.insert(0, {"provider_api_url": settings.base_url})
    for model, provider in product(filter(None, (actual_model, settings.model)), providers):
        with suppress(LookupError):
            # The list also has 0 for a paid model whose token price it lacks.
            if usd := calc_price(usage, model, **provider).total_price:
                return float(usd)
    return None


def estimate_max_cost(
    settings: ModelSettings, request: dict[str, Any], actual_model: str = ""
) -> float | None:
    """Return an upper bound on the cost of `request`, given that no token is shorter than a byte."""
    byte_count = len(json.dumps(request, ensure_ascii=False).encode(errors="replace"))
    tokens = TokenUsage(input=byte_count + PROMPT_OVERHEAD_TOKENS, output=request["max_tokens"])
    return compute_cost(settings, tokens, actual_model)


def estimate_diagnosis_usd(table: Table) -> float | None:
    """Return a typical diagnosis's cost, or None if the price is unknown or `table` names a saved Block."""
    if "block" in table:
        return None
    settings = parse_brain_settings(table)
    name = next(iter(settings.purposes.diagnosis), "")
    return compute_cost(settings.models.get(name, settings), TYPICAL_DIAGNOSIS_USAGE)
