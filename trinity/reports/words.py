"""Figures in words, the same on a terminal and on a page."""

from trinity.core.text import counted
from trinity.harness.module import BARE
from trinity.reports.scores import Score, TaskScore
from trinity.reports.usage import Totals

CLAIMS = {
    "better": "The trained agent is better",
    "worse": "The trained agent is worse",
    "unclear": "No gain is claimed",
}


def points(share: float) -> str:
    return f"{whole:+d}" if (whole := round(100 * share)) else "0"


def percent(share: float) -> str:
    return f"{share:.0%}"


def span(score: Score) -> str:
    return " to ".join(map(points, score.interval))


def lead(score: Score) -> str:
    return f"{points(score.gain)} ({span(score)})"


def dollars(usd: float | None) -> str:
    return "unknown" if usd is None else f"${usd:,.2f}" if usd >= 1 or usd == 0 else f"${usd:.4f}"


def spend_so_far(calls: int, usd: float | None, *, at_least: bool = False) -> str:
    return f"{counted(calls, 'call')}, " + ("price unknown" if usd is None else dollars(usd) + " or more" * at_least)


def cost(spent: Totals) -> str:
    open_ended = spent.monetary_cost is not None and spent.unknown_cost_bound
    return dollars(spent.monetary_cost) + (" or more" if open_ended else "")


def helpers(score: TaskScore) -> str:
    return ", ".join(score.modules_heard) or ("none (routed bare)" if score.harness == BARE else "none")
