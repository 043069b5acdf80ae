"""What a reply cost: as billed, or by the list prices that ship inside `genai-prices`. Nothing is fetched."""

from typing import Any

from .responses import at, number


def given_price(price: tuple[float, float], read: int, written: int) -> float:
    """`price` is in dollars for a million input and a million output tokens."""
    return (read * price[0] + written * price[1]) / 1e6


def billed(usage: Any) -> float | None:
    """Dollars, where the reply's `usage` says.

    With the user's own key for a provider (`is_byok`), OpenRouter's `cost` is only its fee, and the provider
    bills the upstream cost. Otherwise `cost` includes the upstream cost, or repeats it.
    """
    cost, upstream = number(at(usage, "cost")), number(at(usage, "cost_details", "upstream_inference_cost"))
    own_key = at(usage, "is_byok")
    if upstream and (own_key or cost is None or (own_key is None and upstream > cost)):
        return (cost or 0) + upstream
    return cost


def list_price(model: str, input_tokens: int, output_tokens: int, cached_tokens: int = 0) -> float | None:
    """In dollars. The cached tokens are among the input tokens."""
    if model.count(":") == 1 and "/" not in model:  # An Ollama tag, which is no hosted model of that name.
        return None
    from genai_prices import Usage, calc_price

    usage = Usage(
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        cache_read_tokens=min(cached_tokens, input_tokens),
    )
    name = model.removeprefix("models/")  # As Gemini lists them.
    try:
        return float(calc_price(usage, name, provider_id="openrouter" if "/" in name else None).total_price)
    except (LookupError, ValueError):
        return None
