"""`pulse cost`."""

from ..models.brain.budget import ROUTINE_FRACTION
from ..models.brain.calls import Spend, format_usd
from ..models.common.text import format_count
from ..models.common.times import get_utc_now
from ..tasks.operations.cost import get_cost_report
from .common import JsonFlag, console, open_runtime, print_json, print_table, sanitize_text


def cost(*, json: JsonFlag = False) -> None:
    """Show this month's LLM cost by day and by purpose, and the remaining budget."""
    report = get_cost_report(open_runtime(), get_utc_now())
    health, ledger, days, purposes = report.health, report.ledger, report.days, report.purposes
    month, budget = ledger.month, health.budget_usd
    remaining, daily_budget = report.remaining_usd, ledger.get_daily_budget(budget)

    if json:
        summary = {"month": f"{ledger.now:%Y-%m}", "model": health.model, **month.model_dump()}
        forecast = {"budget_usd": budget, "left_usd": remaining, "projected_usd": ledger.projected_usd}
        details = {"share_today_usd": daily_budget, "out": health.error, "days": days, "purposes": purposes}
        print_json([summary | forecast | details])
        return

    console.print(sanitize_text(f"{ledger.now:%B %Y}: {health.summary}", "bold"))
    if not month.calls:
        console.print("No calls this month.")
        return
    _print_spend("Day", {str(day_spend.day): day_spend for day_spend in days})
    _print_spend("Purpose", purposes | {"total": month})
    lines = [
        f"\n{format_usd(remaining)} remains. The projected monthly cost is {format_usd(ledger.projected_usd)}"
        + (", but calls stop at the budget." if ledger.projected_usd > budget else "."),
        f"Today's budget is {format_usd(daily_budget)}; "
        f"routine calls may use {format_usd(daily_budget * ROUTINE_FRACTION)}.",
    ]
    if month.reserved_usd:
        lines.append(f"{format_usd(month.reserved_usd)} is reserved for running or interrupted calls.")
    if month.unpriced_calls:
        lines.append(f"Not included: {format_count(month.unpriced_calls, 'call')} to an unpriced model.")
    console.print("\n".join(lines))


def _print_spend(heading: str, spends: dict[str, Spend]) -> None:
    rows = (
        (
            name,
            f"{spend.calls:,}",
            f"{spend.input_tokens:,}",
            f"{spend.output_tokens:,}",
            format_usd(spend.usd),
        )
        for name, spend in spends.items()
    )
    console.print()
    print_table((heading, "Calls", "Tokens in", "Tokens out", "Cost"), rows)
